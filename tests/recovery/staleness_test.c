// generation.max_staleness: samples that are begun for later steps, and cut by a count of tokens.
#include <math.h>

#include "common/base/number.h"
#include "tests/recovery/trial.h"

enum { STEPS = 9, STALENESS = 2, BATCH = 4, VERSIONS_IN_A_STEP = 2, MAX_NEW_TOKENS = 40 };

// The stop texts give the samples very unequal lengths.
static struct job *stale_job(const char *name, int staleness) {
    return job_set(trial_job(name, STEPS),
                   "generation.max_staleness=%d generation.max_new_tokens=%d training.batch_size=2 "
                   "generation.stop=['a','b','c','d','e','f','g','h','1','2','3','4','"
                   "\\ufffd\\ufffd\\ufffd\\ufffd']",
                   staleness, MAX_NEW_TOKENS);
}

static int64_t version_at(const json_t *sample, size_t token) {
    const json_t *versions = json_object_get(sample, "versions");
    return json_integer_value(versions ? json_array_get(versions, token)
                                       : json_object_get(sample, "version"));
}

static size_t length_of(const json_t *sample) {
    return json_array_size(json_object_get(sample, "completion_ids"));
}

static int64_t tokens_drawn_in(const json_t *sample, int64_t step) {
    int64_t count = 0;
    for (size_t token = 0; token < length_of(sample); token++)
        count += version_at(sample, token) == (step - 1) * VERSIONS_IN_A_STEP;
    return count;
}

Test(staleness, a_step_cuts_the_later_samples_at_its_own_longest) {
    struct job *job = job_run(stale_job("job", STALENESS));
    assert_on_policy(job, STEPS);
    const json_t *samples = job_lines(job, "samples"), *sample;
    size_t index, cut_samples = 0;
    int64_t *done = kept(NEW(int64_t, json_array_size(samples)));
    for (int64_t step = 1; step <= STEPS; step++) {
        int64_t longest = 0, tokens = 0, stale = 0;
        json_array_foreach(samples, index, sample) {
            if (number_at(sample, "step") != (double)step)
                continue;
            longest = larger(longest, tokens_drawn_in(sample, step));
            tokens += (int64_t)length_of(sample);
            stale += done[index];
        }
        json_array_foreach(samples, index, sample) {
            int64_t ahead = (int64_t)number_at(sample, "step") - step;
            int64_t rest = (int64_t)length_of(sample) - done[index];
            int64_t expected = ahead <= STALENESS ? smaller(longest, rest) : 0;
            cr_assert_eq(tokens_drawn_in(sample, step), expected, "line %zu", index);
            done[index] += expected;
            cut_samples += expected > 0 && expected < rest;
        }
        double share = number_at(job_line(job, "metrics", (int)step - 1), "stale_fraction");
        cr_assert_lt(fabs(share - (double)stale / (double)tokens), 1e-8);
    }
    cr_assert_gt(cut_samples, 3, "only %zu samples were cut", cut_samples);
}

Test(staleness, each_step_trains_the_rows_that_it_would_without) {
    const json_t *fresh = job_lines(job_run(stale_job("fresh", 0)), "samples");
    const json_t *stale = job_lines(job_run(stale_job("stale", STALENESS)), "samples");
    cr_assert_eq(json_array_size(stale), json_array_size(fresh));
    for (size_t i = 0; i < json_array_size(fresh); i++) {
        const json_t *expected = json_array_get(fresh, i), *actual = json_array_get(stale, i);
        cr_assert(number_at(actual, "step") == number_at(expected, "step") &&
                  number_at(actual, "row") == number_at(expected, "row"));
        if (i < BATCH)
            assert_same_sample(expected, actual);
    }
}

// With a learning rate of 0 a sample must be the same however it was cut: a job whose samples end
// sooner cuts the same ones elsewhere. Every sample that is begun in step 1 has the same key in
// both.
Test(staleness, a_cut_changes_no_token) {
    const char *frozen = "training.learning_rate=0 training.steps=3";
    const json_t *cut = job_lines(job_run(job_set(stale_job("cut", 2), "%s", frozen)), "samples");
    struct job *whole = job_run(job_set(stale_job("whole", 2),
                                        "%s generation.stop=[] "
                                        "generation.ignore_eos=true",
                                        frozen));
    for (size_t i = 0; i < json_array_size(cut); i++) {
        const json_t *sample = json_array_get(cut, i), *longer = job_line(whole, "samples", (int)i);
        for (size_t t = 0; t < length_of(sample); t++)
            cr_assert(json_equal(json_array_get(json_object_get(sample, "logprobs"), t),
                                 json_array_get(json_object_get(longer, "logprobs"), t)));
    }
}

static void the_result_is_the_same(const char *own, const char *point, int signal_number) {
    const char *settings = formatted("checkpoint.every=2 checkpoint.keep=all %s", own);
    struct job *whole = job_run(job_set(stale_job("whole", STALENESS), "%s", settings));
    struct job *job = job_set(stale_job("job", STALENESS), "%s", settings);
    arm(point, signal_number);
    if (signal_number == SIGTERM)
        job_fails(job, 128 + SIGTERM, "resumes from");
    assert_same_result(whole, job_run(job));
    cr_assert(!is_armed(point));
    const char *saved = "checkpoints/step-4/lookahead.json";
    cr_assert(path_exists(job_path(job, saved)));
    cr_assert_str_eq(file_text(job_path(job, saved)), file_text(job_path(whole, saved)));
}

TEST_WITH(the_result_is_the_same, after_a_stop, "", "step-2.begin", SIGTERM)
TEST_WITH(the_result_is_the_same, after_a_stop_within_a_step, "", "version-5.applied", SIGTERM)
TEST_WITH(the_result_is_the_same, after_a_dead_gend, "", "turn-5.grant", SIGKILL)
TEST_WITH(the_result_is_the_same, after_a_dead_shardd, "", "turn-14.open", SIGKILL)
TEST_WITH(the_result_is_the_same, with_recurrent_layers, "model=models/qwen3_5_text",
          "step-2.begin", SIGTERM)
TEST_WITH(the_result_is_the_same, with_flat_groups_dropped,
          "algorithm.drop_flat_groups=true rewards=[{'builtin':'regex','pattern':'[a-d]'}]",
          "step-3.begin", SIGTERM)

Test(staleness, an_attachment_changes_nothing) {
    job_run(stale_job("whole", STALENESS));
    scratch_file("reward.sh",
                 "while read -r line; do until [ -e go ]; do sleep 0.01; done; echo 0; done");
    const char *settings =
        "rewards=[{'model':'models/qwen2-reward'},{'command':['sh','reward.sh']}]";
    struct job *job = job_start(job_set(stale_job("job", STALENESS), "%s", settings));
    await(count_events(job, "state") > 0);
    struct job *attachment = job_start(attachment_new("attachment", "job", NULL));
    await(count_events(job, "join") == 8);
    // From here on, the attachment has to take over what the job's own gends have been given.
    job_signal(job, "gend.1", SIGKILL);
    scratch_file("go", "");
    cr_assert(job_wait(job) == 0 && job_wait(attachment) == 0, "%s", job_stderr(job));
    assert_same_weights("whole/final", "job/final");
}

Test(staleness, a_checkpoint_whose_samples_are_damaged_is_passed_over) {
    struct job *whole = job_run(stale_job("whole", STALENESS));
    struct job *job = job_set(stale_job("job", STALENESS), "checkpoint.every=1");
    arm("step-4.begin", SIGTERM);
    job_fails(job, 128 + SIGTERM, "step 3");
    scratch_file("job/checkpoints/step-3/lookahead.json", "[]");
    assert_said(job_run(job), "lookahead.json has changed");
    assert_same_result(whole, job);
}
