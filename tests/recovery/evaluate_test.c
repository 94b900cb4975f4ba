// --evaluate gives the lines that the job itself gives, and leaves the job alone.
#include "tests/recovery/trial.h"

#define EACH_STEP "eval.every=1 checkpoint.every=1 checkpoint.keep=all"
#define PAIRS "data.train=data/pairs.jsonl data.eval=data/pairs.jsonl"

// The job's own command with --evaluate. `model` may be NULL.
static struct job *evaluation_of(const struct job *job, const char *model) {
    struct job *evaluation = kept(memory_copy(job, sizeof *job));
    evaluation->name = "evaluation";
    job_argument(evaluation, "--evaluate");
    return model ? job_argument(evaluation, model) : evaluation;
}

static const char *lines_of_step(const struct job *job, int step) {
    const char *lines = "", *start = formatted("{\"step\": %d,", step);
    for (const char *at = file_text(job_path(job, "eval.jsonl")); (at = strstr(at, start)); at++)
        lines = formatted("%s%.*s", lines, (int)strcspn(at, "\n") + 1, at);
    cr_assert(lines[0]);
    return lines;
}

static void assert_evaluates_as(const struct job *job, const char *model, int step) {
    cr_assert_str_eq(job_stdout(job_run(evaluation_of(job, model))), lines_of_step(job, step));
}

static void it_repeats_a_supervised_job(const char *settings) {
    struct job *job = job_run(job_set(quick_job("job", 2), EACH_STEP " %s", settings));
    assert_evaluates_as(job, NULL, 2);
    assert_evaluates_as(job, "job/checkpoints/step-1", 1);
}

TEST_WITH(it_repeats_a_supervised_job, of_sets,
          "data.eval={'a':'data/texts.jsonl','b':'data/answers.jsonl'}")
TEST_WITH(it_repeats_a_supervised_job, of_held_out_rows, "data.eval_fraction=0.3 dtype=bf16")
TEST_WITH(it_repeats_a_supervised_job, of_dpo, "task=dpo " PAIRS)
TEST_WITH(it_repeats_a_supervised_job, of_dpo_with_adapters, "task=dpo model.lora.rank=2 " PAIRS)
TEST_WITH(it_repeats_a_supervised_job, of_a_reward_model, "task=reward " PAIRS)
TEST_WITH(it_repeats_a_supervised_job, of_a_reward_model_with_adapters,
          "task=reward model.lora.rank=2 model.init=random " PAIRS)

static void it_repeats_an_rl_job(const char *settings) {
    struct job *job = job_run(
        job_set(trial_job("job", 1), EACH_STEP " data.eval=data/prompts.jsonl %s", settings));
    assert_evaluates_as(job, NULL, 1);
    assert_evaluates_as(job, "models/qwen2", 0);
}

TEST_WITH(it_repeats_an_rl_job, with_a_reward_model, "eval.pass_at=[1,2]")
TEST_WITH(it_repeats_an_rl_job, with_a_teacher,
          "teacher=models/llama rewards=[{'builtin':'length'}]")
TEST_WITH(it_repeats_an_rl_job, with_no_passes,
          "rewards=[{'builtin':'regex','pattern':'[a-d]'}] sharding.offload_optimizer=true")

Test(evaluate, it_takes_a_result_or_an_adapter) {
    struct job *job = job_run(job_set(
        quick_job("job", 2), "data.eval=data/texts.jsonl model.lora.rank=2 checkpoint.every=0"));
    assert_evaluates_as(job, "job/final-adapter", 2);
    json_t *merged = kept_json(json_loads(job_stdout(job_run(evaluation_of(job, NULL))), 0, NULL));
    cr_assert_eq(number_at(merged, "step"), 2);
    cr_assert_float_eq(number_at(merged, "loss"), number_at(job_line(job, "eval", 1), "loss"),
                       1e-4);
}

static const char *listing_of(const char *folder) {
    FILE *find = popen(formatted("find %s -printf '%%p %%s %%T@\\n' | sort", folder), "r");
    const char *listing = "";
    for (char line[4096]; fgets(line, sizeof line, find);)
        listing = formatted("%s%s", listing, line);
    cr_assert(pclose(find) == 0 && listing[0]);
    return listing;
}

// The reward starts after the checkpoint is held and before any worker has read it.
Test(evaluate, it_outlasts_the_checkpoint_of_a_running_job_and_changes_nothing) {
    struct job *job = job_set(trial_job("job", 3), "data.eval=data/prompts.jsonl eval.every=1 "
                                                   "checkpoint.every=1 "
                                                   "rewards=[{'python':'gate.py:score'}]");
    scratch_file("gate.py", "import os, pathlib, time\n"
                            "if os.path.exists('closed'):\n"
                            "    pathlib.Path('waiting').touch()\n"
                            "while os.path.exists('closed'):\n"
                            "    time.sleep(0.01)\n"
                            "def score(completion_ids, trainer_state, **_):\n"
                            "    bonus = trainer_state.global_step + trainer_state.epoch\n"
                            "    return [sum(ids) + 1000 * bonus for ids in completion_ids]\n");
    arm("step-3.begin", SIGSTOP);
    await_sigstop(job_start(job_set(job, "checkpoint.keep=1")));
    const char *before = formatted("%s%s", file_text(job_path(job, "events.jsonl")),
                                   file_text(job_path(job, "status.json")));
    const char *lines = job_stdout(job_run(evaluation_of(job, NULL)));
    int step = (int)number_at(kept_json(json_loads(lines, 0, NULL)), "step");
    cr_assert_str_eq(lines, lines_of_step(job, step));
    cr_assert_str_eq(before, formatted("%s%s", file_text(job_path(job, "events.jsonl")),
                                       file_text(job_path(job, "status.json"))));

    scratch_file("closed", "");
    struct job *evaluation = job_start(evaluation_of(job, NULL));
    await(path_exists(scratch_path("waiting")));
    cr_assert(kill(job->pid, SIGCONT) == 0 && job_wait(job) == 0, "%s", job_stderr(job));
    assert_checkpoints(job, "step-3");
    const char *listing = listing_of(job_path(job, "."));
    cr_assert(unlink(scratch_path("closed")) == 0 && job_wait(evaluation) == 0, "%s",
              job_stderr(evaluation));
    cr_assert_str_eq(job_stdout(evaluation), lines);
    cr_assert_str_eq(listing_of(job_path(job, ".")), listing);
}

Test(evaluate, mistakes_are_named) {
    struct job *job = quick_job("job", 1);
    job_fails(evaluation_of(job, NULL), EXIT_BAD_INPUT, "the job has no held-out rows");
    job_set(job, "data.eval=data/texts.jsonl");
    job_fails(evaluation_of(job, NULL), EXIT_BAD_INPUT, "has no checkpoint or result yet");
    job_run(evaluation_of(job, "models/llama"));
    cr_assert(!path_exists(scratch_path("job")));
    job_run(job);
    job_fails(evaluation_of(job, "job"), EXIT_BAD_INPUT, "job is a job's folder");
    job_fails(evaluation_of(job, "job/checkpoints/step-7"), EXIT_BAD_INPUT, "there is no job/");
    job_fails(evaluation_of(job, "--plan"), EXIT_BAD_INPUT, "give one of");
    job_fails(job_set(evaluation_of(job, NULL), "task=score"), EXIT_BAD_INPUT, "has no evaluation");
    job_fails(job_set(evaluation_of(job, NULL), "pipeline=[{'name':'a'}]"), EXIT_BAD_INPUT,
              "job/a/run.json");
    cr_assert(truncate(job_path(job, "checkpoints/step-1/policy.0.shard"), 9) == 0);
    job_fails(evaluation_of(job, NULL), EXIT_BAD_INPUT, "job/checkpoints/step-1: ");
}
