// --plan for a job whose rows or tokenizer are not at hand.
#include "tests/jobs/job.h"

static struct job *limited_job(const char *settings) {
    struct job *job =
        job_new("job", "{'task': 'grpo', 'model': 'models/llama',"
                       " 'rewards': [{'builtin': 'length'}], 'training': {'steps': 7},"
                       " 'data': {'max_prompt_tokens': 40, 'max_tokens': 90},"
                       " 'generation': {'max_new_tokens': 10}}");
    return job_set(job, "%s", settings);
}

static void it_plans_for_the_limits(const char *settings, int tokens, const char *cause) {
    scratch_file("bare/config.json",
                 file_text(source_path("tests/fixtures/models/llama/config.json")));
    cr_assert(setenv("HF_HUB_OFFLINE", "1", 1) == 0 &&
              setenv("HF_HOME", scratch_path("hf"), 1) == 0);
    struct job *job = limited_job(settings);
    const char *plan = job_plan(job);
    cr_assert_eq(number_after(plan, "sequences of up to "), tokens, "%s", plan);
    cr_assert(strstr(plan, "7 steps") && strstr(plan, "samples of full length"), "%s", plan);
    cr_assert(strstr(job_stderr(job), cause) && strstr(job_stderr(job), "for the token limits"),
              "%s", job_stderr(job));
    job_fails(job, EXIT_BAD_INPUT, "");
}

TEST_WITH(it_plans_for_the_limits, with_no_data, "", 50, "data.train is missing")
TEST_WITH(it_plans_for_the_limits, with_no_file, "data.train=gone.jsonl", 50, "gone.jsonl")
TEST_WITH(it_plans_for_the_limits, with_no_hub, "data.train=hf://datasets/no/rows", 50, "no/rows")
TEST_WITH(it_plans_for_the_limits, with_no_pretraining_text,
          "data.train=data/prompts.jsonl data.pretrain=gone.txt algorithm.pretrain_coef=1", 90,
          "data.pretrain")
TEST_WITH(it_plans_for_the_limits, with_no_tokenizer,
          "data.train=data/prompts.jsonl task=ppo model=bare teacher=bare ranks_per_node=1 "
          "memory_gb=4 rewards=[{'model':'bare'}]",
          256, "bare has no tokenizer")

Test(plan, rows_that_are_at_hand_are_still_checked) {
    scratch_file("rows.jsonl", "{\"prompt\": \"Hi\"}\n{\"prompt\": \n");
    job_fails(job_argument(limited_job("data.train=rows.jsonl"), "--plan"), EXIT_BAD_INPUT,
              "rows.jsonl, line");
}
