// Addresses, and the launchers' variables.
#include "coordinator/setup/launcher.h"

#include "common/base/memory.h"
#include "common/control/status.h"
#include "common/job/job.h"
#include "tests/cluster/hosts.h"
#include "tests/support/support.h"

Test(address, is_read_as_people_write_it) {
    static const struct {
        const char *text, *host;
        int port;
    } cases[] = {{"tcp://10.0.0.1:29400", "10.0.0.1", 29400},
                 {"TCP://gpu-3.lab:80", "gpu-3.lab", 80},
                 {"gpu3:80", "gpu3", 80},
                 {"gpu3", "gpu3", NONE},
                 {"tcp://*:0", "*", 0},
                 {"tcp://[fd00::1]:65535", "fd00::1", 65535}};
    struct error error;
    struct address address;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(address_parse(cases[i].text, &address, &error));
        cr_assert(strcmp(address.host, cases[i].host) == 0 && address.port == cases[i].port, "%s",
                  cases[i].text);
    }
    const char *wrong[] = {"",     "tcp://", ":80",    "a:",      "a:65536", "a:123456",
                           "a:-1", "a:80/",  "a b:80", "ipc://a", "[::1:80", "fd00::1"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_refused(address_parse(wrong[i], &address, &error), "is not an address");
}

Test(address, loopback_stays_loopback) {
    const char *cases[][3] = {{"localhost:7", "tcp://127.0.0.1:7", "loopback"},
                              {"[::1]:7", "tcp://[::1]:7", "loopback"},
                              {"*:7", "tcp://0.0.0.0:7"},
                              {"10.77.0.1:7", "tcp://10.77.0.1:7"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct address address;
        struct endpoint endpoint;
        bool loopback;
        assert_ok(address_parse(cases[i][0], &address, &error) &&
                  address_to_listen(&address, &endpoint, &loopback, &error));
        cr_assert_str_eq(endpoint.text, cases[i][1]);
        cr_assert_eq(loopback, cases[i][2] != NULL);
    }
}

Test(launcher, gives_the_nodes_and_the_leader) {
    const char *cases[][2] = {
        {"TERM=dumb", "-1 of 1 at :29400"},
        {"SLURM_NNODES=4 SLURM_NODEID=3 SLURM_JOB_NODELIST=gpu[07-09],big SLURM_JOB_ID=9001",
         "3 of 4 at gpu07:20001"},
        {"SLURM_NNODES=4 SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 SLURM_JOB_NODELIST=a,b,c,d "
         "SLURM_STEP_NODELIST=c,d",
         "1 of 2 at c:29400"},
        {"SLURM_NNODES=8 SLURM_NODEID=0 SLURM_JOB_NODELIST=r[2,5]n[1-4].lab",
         "0 of 8 at r2n1.lab:29400"},
        {"SLURM_NNODES=2 SLURM_NODEID=1 SLURM_JOB_NODELIST=a[1 WORLD_SIZE=16",
         "1 of 2 at a1:29400"},
        {"SLURM_NNODES=2 SLURM_NODEID=1 SLURM_JOB_NODELIST=a,b MASTER_ADDR=a-ib MASTER_PORT=7",
         "1 of 2 at a-ib:7"},
        {"NNODES=2 NODE_RANK=1 SLURM_JOB_NODELIST=a,b", "1 of 2 at a:29400"},
        {"WORLD_SIZE=3 RANK=2 MASTER_ADDR=m MASTER_PORT=7", "2 of 3 at m:7"},
        {"GROUP_WORLD_SIZE=2 GROUP_RANK=1 MASTER_ADDR=m MASTER_PORT=7 "
         "TORCHELASTIC_USE_AGENT_STORE=True",
         "1 of 2 at m:8"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct launch launch;
        clearenv();
        set_variables(cases[i][0]);
        assert_ok(launcher_read(&launch, &error));
        cr_assert_str_eq(formatted("%d of %d at %s:%d", launch.node, launch.nodes,
                                   launch.leader.host, launch.leader.port),
                         cases[i][1]);
    }
}

Test(launcher, is_blamed_for_a_busy_folder_only_if_it_started_several_tasks) {
    const char *cases[][2] = {{"LOCAL_WORLD_SIZE=1", "another job"},
                              {"LOCAL_WORLD_SIZE=8", "several coordinators"},
                              {"SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", "another job"},
                              {"SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1", "several"}};
    struct error error;
    const char *folder = scratch_path("out");
    cr_assert_geq(status_lock(folder, &error), 0);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        clearenv();
        set_variables(cases[i][0]);
        assert_refused(status_check_free(folder, &error) || launcher_explain_busy(folder, &error),
                       cases[i][1]);
    }
}
