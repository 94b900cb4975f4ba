// A coordinator that is killed outright takes its job with it (vLLM 55510).
#include <signal.h>

#include "tests/jobs/oracle.h"

static struct job *sharded_job(int steps) {
    return job_set(oracle_job("steps-ppo", "ppo"),
                   "ranks_per_node=2 sharding.stage=3 training.learning_rate=1e6 training.steps=%d",
                   steps);
}

Test(orphans, a_killed_coordinator_leaves_nothing_and_the_job_starts_again) {
    struct job *job = job_start(sharded_job(100000));
    job_await_step(job, 2);
    job_signal(job, "traind.1", 0); // it is there
    cr_assert(kill(job->pid, SIGKILL) == 0);
    cr_assert_eq(job_wait(job), 128 + SIGKILL);
    cr_assert(json_is_false(json_object_get(job_inspect(job), "running")));
    assert_on_policy(job_run(sharded_job(3)), 3);
}
