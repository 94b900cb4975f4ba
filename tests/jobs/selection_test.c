// Which reward decides that a sample passes or a group is flat, and what a step then trains on.
#include "tests/jobs/oracle.h"

// No answer is ever right. The format's reward differs from sample to sample.
#define WRONG_BUT_TIDY                                              \
    "[{'name':'right','builtin':'regex','pattern':'^never-said$'}," \
    "{'name':'format','builtin':'regex','pattern':'[a-m]','weight':0.1}]"

enum { ROWS = 7, BATCH = 3, GROUP = 8, ROUNDS = 10 };

static struct job *job_of(const char *name, const char *task, const char *rewards) {
    struct buffer rows = {0};
    for (int row = 0; row < ROWS; row++)
        buffer_printf(&rows, "{\"prompt\": \"%d:\"}\n", row);
    scratch_file("rows.jsonl", kept(rows.data));
    return job_new(name,
                   "{'task': '%s', 'model': 'models/gpt2', 'rewards': %s,"
                   " 'data': {'train': 'rows.jsonl'}, 'training': {'batch_size': %d, 'steps': 1, "
                   "'minibatches': 1},"
                   " 'generation': {'max_new_tokens': 12, 'samples_per_prompt': %d},"
                   " 'log': {'samples': 'all'}}",
                   task, rewards, BATCH, GROUP);
}

static double pass_at_8(const struct job *job) {
    return number_at(json_object_get(job_line(job, "eval", 0), "pass_at"), "8");
}

Test(selection, pass_by_names_the_reward_that_a_sample_must_earn) {
    const char *settings = "data.eval=rows.jsonl eval.pass_at=[8]";
    struct job *job = job_run(job_set(job_of("sum", "grpo", WRONG_BUT_TIDY), "%s", settings));
    cr_assert_gt(pass_at_8(job), 0.5);
    cr_assert(strstr(job_stderr(job), "eval.pass_by"), "%s", job_stderr(job));

    job = job_run(
        job_set(job_of("right", "grpo", WRONG_BUT_TIDY), "%s eval.pass_by=right", settings));
    cr_assert_eq(pass_at_8(job), 0);
}

static void assert_every_group_was_flat(const struct job *job) {
    const json_t *line = job_line(job, "metrics", 0);
    cr_assert_eq(number_at(line, "flat_fraction"), 1);
    cr_assert_eq(number_at(line, "samples"), ROUNDS * BATCH * GROUP);
}

Test(selection, filter_by_names_the_reward_that_must_vary) {
    struct job *job = job_run(job_of("sum", "dapo", WRONG_BUT_TIDY));
    cr_assert_lt(number_at(job_line(job, "metrics", 0), "flat_fraction"), 1);
    assert_every_group_was_flat(
        job_run(job_set(job_of("right", "dapo", WRONG_BUT_TIDY), "algorithm.filter_by=right")));
}

Test(selection, the_penalty_on_length_does_not_keep_a_group_of_wrong_answers) {
    struct job *job = job_of("job", "dapo", "[{'builtin':'regex','pattern':'^never-said$'}]");
    job_run(job_set(job, "algorithm.overlong_tokens=12 generation.stop=['a','b','c','d','e','f']"));
    double truncated = number_at(job_line(job, "metrics", 0), "truncated_fraction");
    cr_assert(truncated > 0.1 && truncated < 0.9, "the lengths do not vary");
    assert_every_group_was_flat(job);
}

Test(selection, dapo_takes_a_full_step_at_the_end_of_an_epoch) {
    struct job *job = job_run(job_set(job_of("job", "dapo", WRONG_BUT_TIDY), "training.steps=5"));
    cr_assert_eq(json_array_size(job_lines(job, "samples")), (size_t)5 * BATCH * GROUP);
}
