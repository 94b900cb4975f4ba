// Workers that die or fall silent, with and without restarts.
#include "tests/recovery/trial.h"

static void ends_the_job(const char *name, int signal_number, const char *cause) {
    struct job *job =
        job_start(job_set(trial_job("job", 100000), "cluster.restarts=0 %s",
                          signal_number == SIGSTOP ? "cluster.timeout_seconds=2" : ""));
    job_await_step(job, 1);
    job_signal(job, name, signal_number);
    cr_assert_eq(job_wait(job), 1, "%s", job_stderr(job));
    assert_said(job, formatted("error: %s %s", name, cause));
    cr_assert_eq(count_events(job, "death"), 1);
}

TEST_WITH(ends_the_job, dead_shardd, "shardd.1", SIGKILL, "died of signal 9")
TEST_WITH(ends_the_job, dead_gend, "gend.0", SIGKILL, "died of signal 9")
TEST_WITH(ends_the_job, dead_traind, "traind.1", SIGKILL, "died of signal 9")
// Rank 0 waits for rank 1 in a collective all that time.
TEST_WITH(ends_the_job, silent_shardd, "shardd.1", SIGSTOP, "was silent for 2 seconds")
TEST_WITH(ends_the_job, silent_gend, "gend.1", SIGSTOP, "was silent for 2 seconds")
TEST_WITH(ends_the_job, silent_traind, "traind.1", SIGSTOP, "was silent for 2 seconds")

// Four ranks make two groups. The victim's peer waits for it in a collective, and is replaced too.
static void a_group_of_gends_starts_again_together(const char *victim, int signal_number) {
    const char *settings =
        "ranks_per_node=4 generation.max_new_tokens=40 cluster.timeout_seconds=4";
    struct job *whole = job_run(job_set(trial_job("whole", 4), "%s", settings));
    struct job *job = job_set(trial_job("job", 4), "%s generation.tensor_parallel=2", settings);
    arm("turn-5.grant", SIGKILL); // gend.0, in step 2
    job_await_step(job_start(job), 1);
    job_signal(job, victim, signal_number);
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    cr_assert(!is_armed("turn-5.grant") && count_events(job, "death") >= 2);
    assert_same_result(whole, job);
}

TEST_WITH(a_group_of_gends_starts_again_together, after_a_death, "gend.3", SIGKILL)
TEST_WITH(a_group_of_gends_starts_again_together, after_silence, "gend.3", SIGSTOP)

static void a_lost_shardd_restarts_the_job(int signal_number, int every, const char *text) {
    struct job *whole = job_run(trial_job("whole", 4));
    arm("turn-14.open", signal_number); // a step has four cycles
    struct job *job = job_run(
        job_set(trial_job("job", 4), "checkpoint.every=%d cluster.timeout_seconds=2", every));
    assert_said(job, text);
    assert_same_result(whole, job);
}

TEST_WITH(a_lost_shardd_restarts_the_job, from_its_checkpoint, SIGKILL, 2, "again from step 2")
TEST_WITH(a_lost_shardd_restarts_the_job, from_the_start, SIGKILL, 0, "again from step 0")
TEST_WITH(a_lost_shardd_restarts_the_job, after_silence, SIGSTOP, 2, "again from step 2")

// A supervised step is one cycle. An aborted cycle is followed by another, and a new start counts
// its cycles from 1.
Test(deaths, only_repeated_failure_at_one_place_ends_the_job) {
    arm("turn-2.grant", SIGKILL);
    arm("turn-5.grant", SIGKILL);
    arm("step-5.policy.write", SIGKILL);
    arm("step-7.policy.write", SIGKILL);
    const char *settings = "cluster.restarts=1 checkpoint.every=1";
    struct job *job = job_run(job_set(quick_job("apart", 8), "%s", settings));
    cr_assert_eq(count_events(job, "death"), 4);

    arm("step-2.policy.write", SIGKILL);
    arm("step-2.policy.written", SIGKILL);
    job_fails(job_set(quick_job("shardd", 8), "%s", settings), 1, "error: shardd.0 died");

    arm("turn-2.grant", SIGKILL);
    arm("turn-3.grant", SIGKILL);
    job_fails(job_set(quick_job("traind", 8), "%s", settings), 1, "error: traind.0 died");
}
