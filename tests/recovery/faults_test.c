// The named fault points, failed one after another, and a disk that really refuses a write.
#include <sys/resource.h>
#include <sys/stat.h>

#include "tests/recovery/trial.h"

// Each is in the checkpoint of step 2, which replaces that of step 1. Only one is kept, so losing
// the earlier too soon would show. `critic.write` is RLinf 1469.
static const struct {
    const char *point;
    bool in_coordinator;
    const char *left;
} writing[] = {
    {"step-2.manifest", true, "step-1"},      {"step-2.policy.write", false, "step-1"},
    {"step-2.critic.write", false, "step-1"}, {"step-2.critic.written", false, "step-1"},
    {"step-2.commit", true, "step-1"},        {"step-1.remove", true, "step-2"},
};

static struct job *saving_job(const char *name) {
    return job_set(trial_job(name, 3), "checkpoint={'every':1,'keep':1} cluster.restarts=0");
}

static void fail_each_write(int signal_number) {
    struct job *whole = job_run(saving_job("whole"));
    for (size_t i = 0; i < COUNT_OF(writing); i++) {
        struct job *job = saving_job(formatted("job%zu", i));
        arm(writing[i].point, signal_number);
        if (signal_number == FULL_DISK)
            job_fails(job, 1, "No space left on device");
        else
            job_fails(job, writing[i].in_coordinator ? 128 + SIGKILL : 1, "");
        if (job->status == 1)
            assert_checkpoints(job, writing[i].left);
        assert_said(job_run(job), formatted("checkpoints/%s\n", writing[i].left));
        assert_checkpoints(job, "step-3");
        assert_same_result(whole, job);
    }
}

TEST_WITH(fail_each_write, by_a_kill, SIGKILL)
TEST_WITH(fail_each_write, by_a_full_disk, FULL_DISK)

// In step 2, cycle 5 generates and cycle 7 is the first to update.
static void kill_at_each_hand_over(int cycle) {
    static const char *const messages[] = {"open",     "opened", "grant", "recall",
                                           "returned", "close",  "closed"};
    struct job *whole = job_run(trial_job("whole", 3));
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        const char *point = formatted("turn-%d.%s", cycle, messages[i]);
        arm(point, SIGKILL);
        struct job *job = job_run(job_set(trial_job(messages[i], 3), "checkpoint.every=1"));
        cr_assert(!is_armed(point) && count_events(job, "death") > 0, "%s killed no one", point);
        assert_same_result(whole, job);
    }
}

TEST_WITH(kill_at_each_hand_over, of_generation, 5)
TEST_WITH(kill_at_each_hand_over, of_training, 7)

// The first of the step's two updates is then in the weights, and must not be in what resumes.
Test(faults, a_coordinator_that_is_killed_between_two_updates_repeats_the_step) {
    struct job *job = saving_job("job");
    arm("version-5.applied", SIGKILL);
    job_fails(job, 128 + SIGKILL, "");
    assert_same_result(job_run(saving_job("whole")), job_run(job));
}

static bool waits_for_the_disk(const struct job *job) {
    return strstr(kept(json_dumps(job_inspect(job), 0)), "the disk");
}

// The shard is a pipe that no one reads.
Test(faults, only_the_next_update_waits_for_a_slow_disk) {
    arm("step-1.manifest", SIGSTOP);
    struct job *job = job_start(saving_job("job"));
    await_sigstop(job);
    cr_assert(mkfifo(job_path(job, "checkpoints/step-1.partial/policy.0.shard"), 0600) == 0);
    cr_assert(kill(job->pid, SIGCONT) == 0);
    await(waits_for_the_disk(job));
    cr_assert_str_eq(text_at(job_inspect(job), "phase"), "train"); // step 2 has its samples
    assert_checkpoints(job, "step-1.partial");
    cr_assert(kill(job->pid, SIGKILL) == 0);
    job_wait(job);
    assert_same_result(job_run(saving_job("whole")), job_run(job));
}

static void a_refused_write_is_a_clear_error(int every, const char *text, const char *left) {
    arm("step-4.begin", SIGSTOP);
    struct job *job = job_start(job_set(quick_job("job", 4), "checkpoint.every=%d", every));
    await_sigstop(job);
    struct rlimit limit = {4096, 4096};
    cr_assert(prlimit(job_process(job, "shardd.0"), RLIMIT_FSIZE, &limit, NULL) == 0);
    cr_assert(kill(job->pid, SIGCONT) == 0);
    cr_assert_eq(job_wait(job), 1);
    assert_said(job, text);
    cr_assert_eq(count_events(job, "restart"), 0);
    assert_checkpoints(job, left);
    cr_assert(!path_exists(job_path(job, "final.partial")));
    job_run(job);
}

TEST_WITH(a_refused_write_is_a_clear_error, of_a_shard, 2, "policy.0.shard: File too large",
          "step-2")
TEST_WITH(a_refused_write_is_a_clear_error, of_the_result, 0, "safetensors: File too large", "")
