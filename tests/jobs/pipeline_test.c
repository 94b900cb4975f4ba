// A pipeline is its jobs run in turn, and `--plan` checks all of them without running any.
#include "common/base/file.h"
#include "tests/jobs/oracle.h"

#define SHARED                                                          \
    "'data': {'train': 'data/pairs.jsonl', 'max_prompt_tokens': 96},"   \
    "'training': {'steps': 2, 'batch_size': 4, 'learning_rate': 0.01}," \
    "'generation': {'max_new_tokens': 6}"

static struct job *pipeline_from(const char *model, const char *last_keys) {
    return job_new("all",
                   "{'model': '%s', " SHARED ", 'pipeline': ["
                   " {'name': 'sft', 'task': 'sft'},"
                   " {'name': 'judge', 'task': 'reward', 'model': '@sft'},"
                   " {'name': 'ppo', 'task': 'ppo', 'model': '@sft',"
                   "  'rewards': [{'model': '@judge'}]%s}]}",
                   model, last_keys);
}

Test(pipeline, gives_the_weights_of_its_jobs_run_by_hand) {
    job_run(pipeline_from("models/llama", ""));
    job_run(job_new("sft", "{'task': 'sft', 'model': 'models/llama', " SHARED "}"));
    job_run(job_new("judge", "{'task': 'reward', 'model': 'sft/final', " SHARED "}"));
    job_run(job_new("ppo", "{'task': 'ppo', 'model': 'sft/final', " SHARED ","
                           " 'rewards': [{'model': 'judge/final'}]}"));
    assert_same_weights("judge/final", "all/judge/final");
    assert_same_weights("ppo/final", "all/ppo/final");
    assert_same_weights("ppo/final-critic", "all/ppo/final-critic");
}

Test(pipeline, a_mistake_in_the_last_job_is_found_before_the_first_runs) {
    struct job *job = pipeline_from("models/llama", ", 'generation': {'max_new_tokens': 500}");
    job_fails(job, 2, "job \"ppo\"");
    cr_assert(!path_exists(scratch_path("all")));
}

static void assert_plans_every_job(const struct job *job, const char *hardware) {
    const char *plan = job_plan(job), *names[] = {"sft", "judge", "ppo"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        cr_assert(strstr(plan, formatted("%s: %s", names[i], hardware)), "%s", plan);
    cr_assert(strstr(plan, "critic"), "%s", plan);
    cr_assert(!path_exists(scratch_path("all")));
}

Test(pipeline, is_planned_before_its_models_exist) {
    assert_plans_every_job(pipeline_from("models/llama", ""), "1 CPU rank");
}

Test(pipeline, is_planned_for_absent_gpus_with_no_weight_files) {
    model_copy("models/qwen2", "7b");
    cr_assert(unlink(scratch_path("7b/model.safetensors")) == 0);
    scratch_file("7b/config.json",
                 "{\"model_type\": \"qwen2\", \"hidden_size\": 3584, \"intermediate_size\": 18944,"
                 " \"num_hidden_layers\": 28, \"num_attention_heads\": 28, \"vocab_size\": 152064,"
                 " \"num_key_value_heads\": 4, \"tie_word_embeddings\": false}");
    struct job *job = job_set(pipeline_from("7b", ""), "device=cuda ranks_per_node=8 memory_gb=80");
    assert_plans_every_job(job, "8 CUDA ranks");
    cr_assert_leq(number_after(job_plan(job), "device total"), 80 * 1024);

    job_argument(job_set(job, "ranks_per_node=1 memory_gb=24"), "--plan");
    job_fails(job, 2, "are missing");
    cr_assert(strstr(job_stderr(job), "would fit on"), "%s", job_stderr(job));
}

Test(pipeline, trains_on_what_an_earlier_job_generated) {
    struct job *job = job_new(
        "all", "{'model': 'models/gpt2', 'pipeline': ["
               " {'name': 'teach', 'task': 'generate', 'data': {'train': 'data/prompts.jsonl'},"
               "  'generation': {'max_new_tokens': 4, 'ignore_eos': true}},"
               " {'name': 'learn', 'task': 'sft', 'data': {'train': '@teach/samples.jsonl'}}]}");
    cr_assert(strstr(job_plan(job), "sequences of up to 256 tokens"));
    job_run(job);
    cr_assert_eq(number_at(job_line(job, "learn/metrics", 0), "samples"), 12);
}

#define AFTER_SFT(model)                                                               \
    job_new("all", "{'task': 'sft', 'model': 'models/gpt2', " SHARED ", 'pipeline': [" \
                   " {'name': 'first'}, {'name': 'second', 'model': " model "}]}")

Test(pipeline, a_model_that_an_earlier_job_did_not_write_is_refused) {
    job_fails(AFTER_SFT("'@first/final-ema'"), 2, "final-ema is not a folder");
    job_fails(AFTER_SFT("{'path': '@first', 'adapter': '@first/final-adapter'}"), 2,
              "final-adapter is not a folder");
    cr_assert(!path_exists(scratch_path("all/second")));
}

Test(pipeline, a_bad_first_model_is_blamed_on_the_first_job) {
    job_fails(pipeline_from("data", ""), 2, "job \"sft\"");
}

Test(pipeline, planning_refuses_a_folder_that_the_job_would) {
    scratch_file("all/judge/metrics.jsonl", "{\"mine\": true}\n");
    job_fails(job_argument(pipeline_from("models/llama", ""), "--plan"), 2, "metrics.jsonl");
}

Test(pipeline, an_adapter_that_is_yet_to_be_written_is_planned_as_one) {
    struct job *job = job_new(
        "all",
        "{" SHARED ", 'pipeline': ["
        " {'name': 'sft', 'task': 'sft', 'model': {'path': 'models/llama', 'lora': {'rank': 2}}},"
        " {'name': 'judge', 'task': 'reward',"
        "  'model': {'path': 'models/llama', 'lora': {'rank': 4}}},"
        " {'name': 'grpo', 'task': 'grpo',"
        "  'model': {'path': 'models/llama', 'adapter': '@sft/final-adapter'},"
        "  'rewards': [{'model': {'path': 'models/llama', 'adapter': '@judge/final-adapter'}}]}]}");
    job_set(job, "memory_gb=1");
    const char *before = job_plan(job);
    cr_assert_str_eq(job_plan(job_run(job)), before);
}
