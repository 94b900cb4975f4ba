// Signals to the coordinator, at chosen moments.
#include "tests/recovery/trial.h"

static void stop_saves_and_resumes(const char *point, int signal_number, int saved_step) {
    const char *settings = "data.eval=data/prompts.jsonl checkpoint.keep=1";
    struct job *whole = job_run(job_set(trial_job("whole", 4), "%s", settings));
    struct job *job = job_set(trial_job("job", 4), "%s", settings);
    arm(point, signal_number);
    job_fails(job, 128 + signal_number, saved_step ? "resumes from" : "starts again");
    assert_checkpoints(job, saved_step ? formatted("step-%d", saved_step) : "");
    cr_assert_eq(json_array_size(job_lines(job, "metrics")), saved_step);
    assert_same_result(whole, job_run(job));
}

TEST_WITH(stop_saves_and_resumes, in_the_first_step, "step-1.begin", SIGINT, 0)
TEST_WITH(stop_saves_and_resumes, abandoning_a_step, "step-3.begin", SIGTERM, 2)
TEST_WITH(stop_saves_and_resumes, when_the_terminal_closes, "step-3.begin", SIGHUP, 2)
TEST_WITH(stop_saves_and_resumes, between_two_updates, "version-5.applied", SIGINT, 3)
TEST_WITH(stop_saves_and_resumes, before_the_last_evaluation, "step-4.manifest", SIGTERM, 4)

// The reward never comes in step 2, so only abandoning that step can end the job. The signal goes
// to the whole group, as a terminal's and Slurm's do.
Test(signals, a_step_that_waits_is_not_waited_for) {
    scratch_file("reward.sh", "n=0; while read -r line; do n=$((n + 1))\n"
                              "if [ $n -gt 8 ]; then touch waiting; else echo 1; fi; done\n");
    struct job *job = job_start(
        job_set(trial_job("job", 3), "rewards=[{'command':['sh','reward.sh'],'concurrency':1}]"));
    await(path_exists(scratch_path("waiting")));
    cr_assert(kill(-job->pid, SIGUSR1) == 0);
    await(path_exists(job_path(job, "checkpoints/step-1")));
    cr_assert(!job_ended(job) && kill(-job->pid, SIGTERM) == 0);
    cr_assert_eq(job_wait(job), 128 + SIGTERM);
    assert_checkpoints(job, "step-1");
}

Test(signals, usr1_saves_and_goes_on) {
    struct job *whole = job_run(trial_job("whole", 5));
    arm("step-2.begin", SIGUSR1);
    arm("version-5.applied", SIGUSR1);
    struct job *job = job_run(job_set(trial_job("job", 5), "checkpoint.keep=all"));
    assert_checkpoints(job, "step-1 step-3 step-5");
    assert_same_result(whole, job);
}

Test(signals, a_flood_of_usr1_harms_nothing) {
    struct job *whole = job_run(trial_job("whole", 5)), *job = job_start(trial_job("job", 5));
    await(job_ended(job) || path_exists(job_path(job, "lock")));
    await(job_ended(job) || kill(job->pid, SIGUSR1) != 0);
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    assert_same_result(whole, job);
}

Test(signals, usr1_says_when_checkpoints_are_off) {
    arm("step-2.begin", SIGUSR1);
    struct job *job = job_run(job_set(quick_job("job", 3), "checkpoint.every=0"));
    assert_said(job, "SIGUSR1 is ignored");
    assert_checkpoints(job, "");
}
