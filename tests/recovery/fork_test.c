// resume_from: a job in a new folder that goes on from another's checkpoint.
#include "tests/recovery/trial.h"

#define EACH_STEP "checkpoint.every=1 checkpoint.keep=all"
#define FROM_STEP_2 "resume_from=parent/checkpoints/step-2"
#define STALE                                                  \
    "generation.max_staleness=2 generation.max_new_tokens=20 " \
    "generation.stop=['a','e','i','1','2']"

static struct job *run_parent(struct job *job, const char *settings) {
    return job_run(job_set(job, EACH_STEP " %s", settings));
}

static struct job *fork_of(struct job *job, const char *settings) {
    return job_set(job, FROM_STEP_2 " %s", settings);
}

static json_t *samples_after(const struct job *job, int step) {
    json_t *lines = job_lines(job, "samples");
    while (number_at(json_array_get(lines, 0), "step") <= step)
        json_array_remove(lines, 0);
    for (size_t i = 0; i < json_array_size(lines); i++)
        json_object_del(json_array_get(lines, i), "worker");
    return lines;
}

static void it_ends_as_its_parent(const char *settings) {
    struct job *parent = run_parent(trial_job("parent", 4), settings);
    struct job *fork = job_run(fork_of(trial_job("fork", 4), settings));
    assert_same_weights("parent/final", "fork/final");
    assert_same_weights("parent/final-critic", "fork/final-critic");
    assert_same_weights("parent/final-ema", "fork/final-ema");
    cr_assert(json_equal(samples_after(fork, 0), samples_after(parent, 2)));
    const char *manifest = "checkpoints/step-4/checkpoint.json";
    cr_assert_str_eq(file_text(job_path(fork, manifest)), file_text(job_path(parent, manifest)));
    cr_assert_eq(count_events(fork, "fork"), 1);
}

TEST_WITH(it_ends_as_its_parent, with_every_kind_of_state, "")
TEST_WITH(it_ends_as_its_parent, with_adapters, "model.lora.rank=2 critic.lora.rank=2")
TEST_WITH(it_ends_as_its_parent, with_begun_samples, STALE)
TEST_WITH(it_ends_as_its_parent, in_fp16, "dtype=fp16 training.loss_scale.window=1")

Test(fork, keys_that_change_no_sample_keep_those_that_were_begun) {
    run_parent(trial_job("parent", 4), STALE);
    job_run(fork_of(trial_job("fork", 4),
                    STALE " generation.tensor_parallel=2 generation.max_total_tokens=200"));
    assert_same_weights("parent/final", "fork/final");
}

Test(fork, it_keeps_its_parents_plan_and_clock_unless_it_asks_for_another_plan) {
    struct job *parent = run_parent(quick_job("parent", 4), "training.recompute=true");
    json_t *record = kept_json(json_load_file(job_path(parent, "resume.json"), 0, NULL));
    json_t *first = json_object_get(json_object_get(record, "resume"), "first_start");
    json_object_set_new(first, "clock", json_integer(1234567));
    json_dump_file(record, job_path(parent, "resume.json"), 0);
    struct job *same = job_run(fork_of(quick_job("same", 4), ""));
    assert_said(same, "recomputing");
    cr_assert(strstr(file_text(job_path(same, "resume.json")), "1234567"));

    struct job *wide = job_run(fork_of(quick_job("wide", 4), "ranks_per_node=2 sharding.stage=3"));
    assert_said(wide, "2 CPU ranks, fp32, stage 3");
    cr_assert_float_eq(number_at(job_line(wide, "metrics", -1), "loss"),
                       number_at(job_line(parent, "metrics", -1), "loss"), 1e-4);
}

// A step's loss is from before its update.
Test(fork, another_learning_rate_acts_from_its_first_update) {
    struct job *parent =
        run_parent(quick_job("parent", 4), "data.eval=data/texts.jsonl eval.every=2");
    struct job *fork = job_run(
        fork_of(quick_job("fork", 4), "training.learning_rate=0.01 data.eval=data/texts.jsonl"));
    const json_t *first = job_line(fork, "metrics", 0);
    cr_assert(number_at(first, "step") == 3 && number_at(first, "learning_rate") == 0.01);
    cr_assert_eq(number_at(first, "loss"), number_at(job_line(parent, "metrics", 2), "loss"));
    cr_assert_neq(number_at(job_line(fork, "metrics", 1), "loss"),
                  number_at(job_line(parent, "metrics", 3), "loss"));
    cr_assert(json_equal(job_line(fork, "eval", 0), job_line(parent, "eval", 1)));
}

Test(fork, other_rows_are_taken_from_their_start) {
    run_parent(trial_job("parent", 2), "data.shuffle=false");
    scratch_file("other.jsonl", "{\"prompt\": \"Hi:\"}\n{\"prompt\": \"Water\"}\n");
    struct job *fork =
        job_run(fork_of(trial_job("fork", 3), "data.shuffle=false data.train=other.jsonl"));
    assert_said(fork, "data.train has other rows");
    cr_assert_eq(number_at(job_line(fork, "samples", 0), "row"), 0);
    cr_assert_str_eq(text_at(job_line(fork, "samples", -1), "prompt"), "Water");
}

Test(fork, another_order_of_the_rows_is_named) {
    run_parent(quick_job("parent", 3), "");
    assert_said(job_run(fork_of(quick_job("fork", 3), "seed=5")), "changed the rows' order");
}

Test(fork, changed_keys_replace_the_state_that_they_began) {
    struct job *parent = run_parent(trial_job("parent", 4), STALE);
    cr_assert(path_exists(job_path(parent, "checkpoints/step-2/lookahead.json")));
    struct job *fork = job_run(fork_of(trial_job("fork", 4), STALE
                                       " generation.samples_per_prompt=3 algorithm.kl_coef=0.5 "
                                       "generation.max_new_tokens=4 dtype=fp16"));
    const json_t *first = job_line(fork, "metrics", 0);
    assert_said(fork, "the samples begun for later steps are drawn again");
    cr_assert(number_at(first, "kl_coef") == 0.5 && number_at(first, "stale_fraction") == 0);
    cr_assert(number_at(first, "loss_scale") > 1 && number_at(first, "completion_tokens") <= 4);
}

Test(fork, it_may_be_of_another_task) {
    run_parent(quick_job("parent", 2), "");
    struct job *fork =
        job_run(fork_of(quick_job("fork", 3), "task=dpo data.train=data/pairs.jsonl"));
    cr_assert_neq(number_at(job_line(fork, "metrics", 0), "margin"), 0, "the reference is `model`");
}

Test(fork, it_recovers_from_its_parent_and_then_needs_it_no_more) {
    run_parent(quick_job("parent", 6), "");
    struct job *fork = fork_of(quick_job("fork", 5), "checkpoint.every=4");
    arm("step-4.begin", SIGKILL);
    job_fails(fork, 128 + SIGKILL, "");
    arm("turn-2.open", SIGKILL);
    assert_said(job_run(fork), "starting the job again from step 2");
    cr_assert(folder_remove(scratch_path("parent/checkpoints"), &(struct error){0}));
    job_run(job_set(fork, "training.steps=6"));
    assert_same_weights("parent/final", "fork/final");
    cr_assert_eq(json_array_size(job_lines(fork, "metrics")), 4);
    assert_refused_unharmed(job_set(fork, "resume_from=elsewhere"), "started with resume_from");
}

Test(fork, what_cannot_go_on_is_refused_by_name) {
    const char *lora = "model.lora={'rank':2,'targets':['q_proj']}";
    run_parent(quick_job("parent", 2), lora);
    run_parent(quick_job("full", 2), "");
    static const char *const cases[][2] = {
        {"model.lora=null", "resume_from: model.lora is off, and was on"},
        {"model.lora.rank=4", "model.lora.rank is 4, and was 2"},
        {"model.lora.targets=['o_proj']", "model.lora.targets is [\"self_attn.o_proj\"]"},
        {"model.lora.alpha=8", "model.lora.alpha is 8"},
        {"model.path=full/final", "model.path is not the base"},
        {"training.ema=0.9", "training.ema is on, and was off"},
        {"training.steps=1", "training.steps ends this job at step 1"},
        {"task=reward data.train=data/pairs.jsonl", "task is reward"},
        {"task=ppo rewards=[{'builtin':'length'}]", "algorithm.advantage is gae"},
        {"model=models/qwen2 resume_from=full/checkpoints/step-2", "model.path has another shape"},
        {"resume_from=parent/final", "parent/final is not a checkpoint"},
        {"resume_from=parent/checkpoints/step-9", "step-9 is not there"},
        {"output_dir=parent", "in this job's own output_dir"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        job_fails(job_set(fork_of(quick_job("fork", 3), lora), "%s", cases[i][0]), EXIT_BAD_INPUT,
                  cases[i][1]);
    cr_assert(truncate(scratch_path("parent/checkpoints/step-2/policy.0.shard"), 9) == 0);
    job_fails(fork_of(quick_job("fork", 3), lora), EXIT_BAD_INPUT, "policy.0.shard");
}
