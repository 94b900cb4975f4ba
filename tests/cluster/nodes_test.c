// A job on two nodes is the job on one node with as many ranks, whatever happens to either.
#include "tests/cluster/hosts.h"
#include "tests/cluster/paced.h"

enum { STEPS = 4 };

struct nodes {
    struct job *leader, *follower;
};

// The same command, with a name of its own for what it prints.
static struct job *another(const struct job *job, const char *name) {
    struct job *copy = kept(memory_copy(job, sizeof *job));
    copy->name = name;
    return copy;
}

static struct nodes on_two_nodes(struct job *job, const char *host) {
    job_set(job, "ranks_per_node=1 cluster.nodes=2 cluster.leader=tcp://%s:%d", host, free_port());
    struct job *follower = job_set(another(job, "follower"), "cluster.node=1");
    return (struct nodes){job_set(job, "cluster.node=0"), follower};
}

static struct nodes start(struct nodes nodes) {
    job_start(nodes.follower);
    job_start(nodes.leader);
    return nodes;
}

static void assert_both_end(struct nodes nodes, int status) {
    cr_assert_eq(job_wait(nodes.leader), status, "%s", job_stderr(nodes.leader));
    cr_assert_eq(job_wait(nodes.follower), status, "%s", job_stderr(nodes.follower));
}

static void assert_as_on_one_node(struct nodes nodes) {
    assert_both_end(nodes, 0);
    assert_same_result(job_run(trial_job("calm", STEPS)), nodes.leader);
}

// Returns with the leader stopped before the step.
static struct nodes start_until(int step, const char *settings) {
    arm(formatted("step-%d.begin", step), SIGSTOP);
    struct nodes nodes =
        start(on_two_nodes(job_set(trial_job("job", STEPS), "%s", settings), "127.0.0.1"));
    await_sigstop(nodes.leader);
    return nodes;
}

static void go_on(struct nodes nodes) {
    cr_assert(kill(nodes.leader->pid, SIGCONT) == 0);
}

Test(nodes, on_two_hosts_give_the_weights_of_one) {
    struct hosts hosts = hosts_make();
    struct nodes nodes = on_two_nodes(trial_job("job", STEPS), LEADER_HOST);
    job_start(nodes.leader);
    hosts_enter(hosts.other);
    job_start(nodes.follower);
    assert_as_on_one_node(nodes);
    cr_assert(path_exists(job_path(nodes.leader, "logs/traind.1.log")));
}

static void start_by(const char *variables, const char *node_variable) {
    struct job *job = job_set(trial_job("job", STEPS), "ranks_per_node=1");
    struct nodes nodes = {job, another(job, "follower")};
    set_variables(formatted("%s MASTER_PORT=%d %s=1", variables, free_port(), node_variable));
    job_start(nodes.follower);
    set_variables(formatted("%s=0", node_variable));
    job_start(nodes.leader);
    set_variables("GROUP_WORLD_SIZE= SLURM_NNODES=");
    assert_as_on_one_node(nodes);
}

TEST_WITH(start_by, torchrun, "GROUP_WORLD_SIZE=2 MASTER_ADDR=localhost", "GROUP_RANK")
TEST_WITH(start_by, slurm, "SLURM_NNODES=2 SLURM_JOB_NODELIST=127.0.0.[1-2]", "SLURM_NODEID")

static struct nodes start_paced(const char *settings) {
    struct nodes nodes = start(on_two_nodes(paced_job("job", settings), "127.0.0.1"));
    paced_allow(1);
    paced_await(nodes.leader, 2);
    return nodes;
}

static void survive(const char *name, int signal_number, const char *cause) {
    struct nodes nodes = start_paced("checkpoint.every=1 cluster.timeout_seconds=4");
    await(job_process(nodes.leader, name));
    pid_t pid = job_process(nodes.leader, name);
    cr_assert(getpgid(pid) == nodes.follower->pid && kill(pid, signal_number) == 0);
    paced_finish(nodes.leader, "ranks_per_node=2");
    cr_assert_eq(job_wait(nodes.follower), 0, "%s", job_stderr(nodes.follower));
    assert_said(nodes.leader, formatted("%s %s", name, cause));
}

TEST_WITH(survive, a_dead_gend, "gend.1", SIGKILL, "died of signal 9")
TEST_WITH(survive, a_frozen_traind, "traind.1", SIGSTOP, "was silent for 4 seconds")
TEST_WITH(survive, a_dead_shardd, "shardd.1", SIGKILL, "died of signal 9")

Test(nodes, one_that_is_killed_can_be_started_again) {
    struct nodes nodes = start_until(3, "checkpoint.every=1");
    cr_assert(kill(nodes.follower->pid, SIGKILL) == 0);
    job_wait(nodes.follower);
    go_on(nodes);
    job_start(nodes.follower);
    assert_as_on_one_node(nodes);
    assert_said(nodes.leader, "shardd.1 was lost with node 1");
}

Test(nodes, come_together_again_after_a_partition) {
    struct hosts hosts = hosts_make();
    struct nodes nodes = on_two_nodes(paced_job("job", "cluster.timeout_seconds=4"), LEADER_HOST);
    hosts_enter(hosts.other);
    job_start(nodes.follower);
    hosts_enter(hosts.leader);
    paced_start(nodes.leader);
    hosts_connect(hosts, false);
    await(strstr(job_stderr(nodes.leader), "starting the job again"));
    hosts_connect(hosts, true);
    paced_finish(nodes.leader, "ranks_per_node=2");
    cr_assert_eq(job_wait(nodes.follower), 0, "%s", job_stderr(nodes.follower));
}

Test(nodes, a_signal_to_any_is_a_signal_to_the_job) {
    struct nodes nodes = start_paced("");
    cr_assert(kill(nodes.follower->pid, SIGUSR1) == 0);
    await(count_events(nodes.leader, "checkpoint") == 1);
    paced_allow(2);
    paced_await(nodes.leader, 3);
    cr_assert(kill(-nodes.follower->pid, SIGTERM) == 0);
    assert_both_end(nodes, 128 + SIGTERM);
    assert_checkpoints(nodes.leader, "step-1 step-2");

    paced_finish(start(nodes).leader, "ranks_per_node=2");
    assert_both_end(nodes, 0);
    assert_both_end(start(nodes), 0);
    assert_said(nodes.leader, "is finished already");
}

Test(nodes, end_with_a_leader_that_is_killed) {
    struct nodes nodes = start_until(2, "");
    cr_assert(kill(nodes.leader->pid, SIGKILL) == 0);
    job_wait(nodes.leader);
    cr_assert_eq(job_wait(nodes.follower), 1);
    assert_said(nodes.follower, "the job has been gone");
}

Test(nodes, give_up_a_leader_that_is_frozen) {
    struct nodes nodes = start_until(2, "cluster.timeout_seconds=2");
    cr_assert(kill(nodes.follower->pid, SIGTERM) == 0);
    cr_assert_eq(job_wait(nodes.follower), 128 + SIGTERM);
    cr_assert(kill(nodes.leader->pid, SIGKILL) == 0);
    job_wait(nodes.leader);
}

// The third node never comes, so the second is signalled while it runs no ranks.
Test(nodes, a_signal_reaches_a_leader_that_is_still_waiting) {
    struct nodes nodes = on_two_nodes(trial_job("job", STEPS), "127.0.0.1");
    job_set(nodes.leader, "cluster.nodes=3");
    job_set(nodes.follower, "cluster.nodes=3");
    start(nodes);
    await(strstr(job_stderr(nodes.leader), "waiting for node 2"));
    cr_assert(kill(nodes.follower->pid, SIGTERM) == 0);
    assert_both_end(nodes, 128 + SIGTERM);
}

Test(nodes, all_hear_of_a_mistake_that_only_the_leader_finds) {
    struct job *job = job_set(trial_job("job", STEPS), "data.train=data/texts.jsonl");
    struct nodes nodes = start(on_two_nodes(job, "127.0.0.1"));
    assert_both_end(nodes, 2);
    assert_said(nodes.follower, "texts.jsonl");
}

Test(nodes, neither_waits_for_ever) {
    struct nodes nodes =
        on_two_nodes(job_set(trial_job("job", STEPS), "cluster.timeout_seconds=0.2"), "127.0.0.1");
    job_fails(nodes.follower, 2, "node 1: found no job in 1 seconds");
    job_fails(nodes.leader, 1, "node 1 has not come in 1 seconds");
}

Test(nodes, one_that_does_not_fit_is_refused_and_the_right_one_awaited) {
    struct nodes nodes = on_two_nodes(trial_job("job", STEPS), "127.0.0.1");
    job_start(nodes.leader);
    job_fails(job_set(another(nodes.follower, "third"), "cluster.nodes=3"), 2,
              "node 1 of 3, and the job has 2");
    job_start(nodes.follower);
    assert_as_on_one_node(nodes);
}

Test(nodes, stay_for_a_whole_pipeline) {
    const char *pipeline = "pipeline=[{'name':'first'},{'name':'second','model':'@first'}]";
    assert_both_end(start(on_two_nodes(job_set(quick_job("job", 2), "%s", pipeline), "127.0.0.1")),
                    0);
    job_run(job_set(quick_job("calm", 2), "ranks_per_node=2 %s", pipeline));
    assert_same_weights("calm/second/final", "job/second/final");
}

Test(nodes, mistakes_exit_2_with_the_cause) {
    const char *cases[][2] = {
        {"cluster.nodes=2", "cluster.node is missing"},
        {"cluster.nodes=2 cluster.node=1", "cluster.leader is missing"},
        {"cluster.nodes=2 cluster.node=2", "cluster.node is 2, and cluster.nodes is 2"},
        {"cluster.listen=tcp://127.0.0.1:70000",
         "cluster.listen: \"tcp://127.0.0.1:70000\" is not"},
        {"pipeline=[{'name':'a'},{'name':'b','cluster':{'nodes':2}}]",
         "is not that of the first job"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        job_fails(job_set(quick_job("job", 1), "%s", cases[i][0]), 2, cases[i][1]);
    set_variables("SLURM_NNODES=2 SLURM_NODEID=0 SLURM_LOCALID=1");
    job_fails(quick_job("job", 1), 2, "several coordinators");
    set_variables("SLURM_NNODES=two");
    job_fails(quick_job("job", 1), 2, "the variable SLURM_NNODES is \"two\"");
    cr_assert(!path_exists(scratch_path("job")));
}
