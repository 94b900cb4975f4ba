// Attachments come and go, and the job's result stays the same.
#include <sched.h>
#include <sys/stat.h>

#include "tests/cluster/hosts.h"
#include "tests/cluster/paced.h"

static const json_t *process_named(const struct job *job, const char *name) {
    const json_t *processes = json_object_get(job_inspect(job), "processes"), *process;
    size_t i;
    json_array_foreach(processes, i, process) {
        if (strcmp(text_at(process, "name"), name) == 0)
            return process;
    }
    return NULL;
}

static void draws_each_version(const char *settings, const char *name) {
    struct job *job = paced_start(paced_job("job", settings));
    struct job *attachment = job_start(attachment_new("attachment", "job", NULL));
    await_joins(job, name, 1);
    await(process_named(job, name));
    cr_assert(json_is_true(json_object_get(process_named(job, name), "attached")));
    cr_assert_eq(job_process(job, name), attachment->pid);
    paced_step_on_attachments(job, 2);
    paced_step_on_attachments(job, 3);
    paced_finish(job, settings);
    assert_drawn_by(job, 2, name);
    assert_drawn_by(job, 3, name);
    cr_assert_eq(job_wait(attachment), 0, "%s", job_stderr(attachment));
    cr_assert_eq(count_events(job, "death"), 0);
}

TEST_WITH(draws_each_version, of_whole_weights, "", "gend.1")
TEST_WITH(draws_each_version, of_adapters, "model.lora.rank=4 dtype=bf16", "gend.1")
TEST_WITH(draws_each_version, of_a_wrapped_model, "model.path=models/gemma3", "gend.1")
TEST_WITH(draws_each_version, beside_a_group, "ranks_per_node=2 generation.tensor_parallel=2",
          "gend.2")
TEST_WITH(draws_each_version, of_sharded_and_offloaded_weights,
          "ranks_per_node=3 sharding.stage=3 sharding.offload_parameters=true model.lora.rank=4",
          "gend.3")

Test(attach, draws_from_a_base_in_nf4) {
    model_copy_with("models/qwen2", "wide", "{'hidden_size': 64, 'intermediate_size': 64}");
    draws_each_version("model={'path':'wide','init':'random','quantize':'nf4','lora':{'rank':4}}",
                       "gend.1");
}

Test(attach, is_refused_where_no_rank_has_the_whole_policy) {
    const char *settings = "ranks_per_node=2 sharding.stage=3 generation.tensor_parallel=2";
    struct job *job = paced_start(paced_job("job", settings));
    job_fails(attachment_new("attachment", "job", NULL), 2, "generation.tensor_parallel is 2");
    paced_finish(job, settings);
}

Test(attach, one_that_is_killed_or_stopped_gives_up_its_place) {
    struct job *job = paced_start(paced_job("job", ""));
    const int signals[] = {SIGKILL, SIGTERM, SIGINT};
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        struct job *attachment = job_start(attachment_new("attachment", "job", NULL));
        await_joins(job, "gend.1", i + 1);
        cr_assert(kill(attachment->pid, signals[i]) == 0);
        cr_assert_eq(job_wait(attachment), 128 + signals[i]);
        await(count_events_of(job, "death", "gend.1") == i + 1 && !process_named(job, "shardd.1"));
    }
    paced_finish(job, "");
    assert_said(job, "which has disconnected; the job goes on without gend.1");
}

Test(attach, one_whose_replica_dies_ends_and_says_so) {
    struct job *job = paced_start(paced_job("job", ""));
    struct job *attachment = job_start(attachment_new("attachment", "job", NULL));
    await_joins(job, "gend.1", 1);
    await(job_process(job, "shardd.1"));
    pid_t replica = job_process(job, "shardd.1");
    cr_assert(getpgid(replica) == attachment->pid && kill(replica, SIGKILL) == 0);
    cr_assert_eq(job_wait(attachment), 1);
    assert_said(attachment, "shardd.1 died of signal 9");
    paced_finish(job, "");
}

// The time-out is longer than the test may take, so the job cannot have waited for it.
Test(attach, one_that_is_frozen_delays_nothing) {
    struct job *job = paced_start(paced_job("job", "cluster.timeout_seconds=1000"));
    struct job *attachment = job_start(attachment_new("attachment", "job", NULL));
    await_joins(job, "gend.1", 1);
    paced_step_on_attachments(job, 2);
    cr_assert(kill(-attachment->pid, SIGSTOP) == 0);
    paced_finish(job, "");
    cr_assert(kill(-attachment->pid, SIGCONT) == 0);
    cr_assert_eq(job_wait(attachment), 0, "%s", job_stderr(attachment));
}

Test(attach, follows_the_job_through_a_restart) {
    struct job *job = paced_start(paced_job("job", ""));
    struct job *attachment = job_start(attachment_new("attachment", "job", NULL));
    await_joins(job, "gend.1", 1);
    job_signal(job, "shardd.0", SIGKILL);
    await_joins(job, "gend.1", 2);
    paced_finish(job, "");
    cr_assert_eq(job_wait(attachment), 0, "%s", job_stderr(attachment));
}

Test(attach, ends_with_a_coordinator_that_is_killed) {
    const char *place = formatted("tcp://127.0.0.1:%d", free_port());
    struct job *job = paced_start(paced_job("job", formatted("cluster.listen=%s", place)));
    struct job *attachments[] = {job_start(attachment_new("near", "job", NULL)),
                                 job_start(attachment_new("far", place, "job/job.key"))};
    await_joins(job, "gend.2", 1);
    cr_assert(kill(job->pid, SIGKILL) == 0);
    paced_allow(PACED_STEPS);
    cr_assert_eq(job_wait(job), 128 + SIGKILL);
    for (size_t i = 0; i < COUNT_OF(attachments); i++) {
        cr_assert_eq(job_wait(attachments[i]), 1);
        assert_said(attachments[i], "the job has been gone");
    }
}

Test(attach, from_another_host_through_a_partition_and_its_healing) {
    struct hosts hosts = hosts_make();
    const char *place = "tcp://" LEADER_HOST ":29400";
    struct job *job = paced_start(
        paced_job("job", formatted("cluster.listen=%s cluster.timeout_seconds=4", place)));
    hosts_enter(hosts.other);
    cr_assert(unshare(CLONE_NEWUTS) == 0 && sethostname("spare", strlen("spare")) == 0);
    struct job *attachment = job_start(attachment_new("attachment", place, "job/job.key"));
    await_joins(job, "gend.1", 1);
    await(process_named(job, "gend.1"));
    cr_assert_str_eq(text_at(process_named(job, "gend.1"), "host"), "spare");
    paced_step_on_attachments(job, 2);

    hosts_connect(hosts, false);
    paced_allow(2);
    paced_await(job, 3);
    await(count_events_of(job, "death", "gend.1") == 1 &&
          strstr(job_stderr(attachment), "waiting: "));
    assert_said(job, "was silent for 4 seconds");

    hosts_connect(hosts, true);
    await_joins(job, "gend.1", 2);
    paced_step_on_attachments(job, 4);
    paced_finish(job, "");
    assert_drawn_by(job, 2, "gend.1");
    assert_drawn_by(job, 3, "gend.0");
    assert_drawn_by(job, 4, "gend.1");
    cr_assert_eq(job_wait(attachment), 0, "%s", job_stderr(attachment));
}

Test(attach, waits_through_the_jobs_of_a_pipeline_that_generate_nothing) {
    const char *place = formatted("tcp://127.0.0.1:%d", free_port());
    struct job *job = job_start(
        job_set(paced_job("all", formatted("cluster.listen=%s", place)),
                "pipeline=[{'name':'first'},{'name':'copy','task':'export','model':'@first'},"
                "{'name':'second','model':'@copy'}]"));
    await(path_exists(job_path(job, "job.key")));
    struct job *attachment = job_start(attachment_new("attachment", place, "all/job.key"));
    await(strstr(job_stderr(attachment), "attached as gend.1"));
    paced_allow(PACED_STEPS);
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    cr_assert_eq(job_wait(attachment), 0, "%s", job_stderr(attachment));
    cr_assert(strstr(job_stderr(attachment), "attached as gend.1\nattached as gend.1\n"));
}

Test(attach, mistakes_exit_2_with_the_cause) {
    cr_assert(chmod(scratch_file("text.key", "not a key\n"), 0600) == 0);
    cr_assert(chmod(scratch_file("open.key", ""), 0644) == 0);
    const char *cases[][3] = {{"nowhere", NULL, "no job is running in nowhere"},
                              {"127.0.0.1:1", NULL, "needs a port and --key"},
                              {"tcp://127.0.0.1", "text.key", "needs a port and --key"},
                              {"http://127.0.0.1:1", "text.key", "is not an address"},
                              {"tcp://127.0.0.1:1", "missing.key", "missing.key"},
                              {"tcp://127.0.0.1:1", "text.key", "does not hold a key"},
                              {"tcp://127.0.0.1:1", "open.key", "is open to other users"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        job_fails(attachment_new("attachment", cases[i][0], cases[i][1]), 2, cases[i][2]);
    job_fails(job_argument(attachment_new("attachment", "job", NULL), "--device=first"), 2,
              "is not the number of a GPU");
}
