// The variables of the launchers.
#include "coordinator/setup/launcher.h"

#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/control/status.h"
#include "common/job/job.h"

enum { USUAL_PORT = 29400, SLURM_FIRST_PORT = 20000, SLURM_PORTS = 9000 };

// The first row whose first two variables are set counts. torchrun's come before Slurm's, since it
// may itself run under srun.
static const struct launcher {
    const char *nodes, *node, *local_task;
} launchers[] = {
    {"GROUP_WORLD_SIZE", "GROUP_RANK", "LOCAL_RANK"},
    {"NNODES", "NODE_RANK", "LOCAL_RANK"},
    {"WORLD_SIZE", "RANK", "LOCAL_RANK"},
    {"SLURM_STEP_NUM_NODES", "SLURM_NODEID", "SLURM_LOCALID"},
    {"SLURM_NNODES", "SLURM_NODEID", "SLURM_LOCALID"},
    {"SLURM_JOB_NUM_NODES", "SLURM_NODEID", "SLURM_LOCALID"},
};

static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

// Leaves `number` alone if the variable is not set.
static bool read_number(const char *name, long low, long high, int32_t *number,
                        struct error *error) {
    const char *text = variable(name);
    if (!text)
        return true;
    char *end;
    long value = strtol(text, &end, 10);
    *number = (int32_t)value;
    if (!*end && value >= low && value <= high)
        return true;
    error_set(error, "the variable %s is \"%s\", and not a number from %ld to %ld", name, text, low,
              high);
    return error_hint(error, "correct it, or unset it");
}

// The first of a Slurm list: "rack[03-05,9]n[1-4],other" gives "rack03n1".
static void first_host(const char *list, char *host, size_t room) {
    size_t length = 0;
    while (*list && *list != ',' && length + 1 < room) {
        bool range = *list == '[';
        list += range;
        int part = (int)strcspn(list, range ? "-,]" : "[,");
        snprintf(host + length, room - length, "%.*s", part, list);
        length = strlen(host);
        list += range ? strcspn(list, "]") : (size_t)part;
        list += range && *list;
    }
}

// Jobs that share a host get different ports. torchrun keeps MASTER_PORT for a server of its own.
static bool read_port(int *port, struct error *error) {
    int32_t slurm_job = NONE, master = NONE;
    if (!read_number("SLURM_JOB_ID", 0, INT32_MAX, &slurm_job, error) ||
        !read_number("MASTER_PORT", 1, UINT16_MAX - 1, &master, error))
        return false;
    const char *agent = variable("TORCHELASTIC_USE_AGENT_STORE");
    if (master != NONE)
        *port = master + (agent && strcmp(agent, "True") == 0);
    else if (slurm_job != NONE)
        *port = SLURM_FIRST_PORT + slurm_job % SLURM_PORTS;
    return true;
}

bool launcher_read(struct launch *launch, struct error *error) {
    *launch = (struct launch){.nodes = 1, .node = NONE, .leader.port = USUAL_PORT};
    const struct launcher *launcher = launchers;
    while (launcher < launchers + COUNT_OF(launchers) &&
           !(variable(launcher->nodes) && variable(launcher->node)))
        launcher++;
    if (launcher < launchers + COUNT_OF(launchers) &&
        !(read_number(launcher->nodes, 1, MAX_RANKS, &launch->nodes, error) &&
          read_number(launcher->node, 0, MAX_RANKS - 1, &launch->node, error) &&
          read_number(launcher->local_task, 0, INT32_MAX, &launch->local_task, error)))
        return false;
    const char *step = variable("SLURM_STEP_NODELIST"),
               *hosts = step ? step : variable("SLURM_JOB_NODELIST");
    if (hosts)
        first_host(hosts, launch->leader.host, sizeof launch->leader.host);
    if (variable("MASTER_ADDR"))
        snprintf(launch->leader.host, sizeof launch->leader.host, "%s", variable("MASTER_ADDR"));
    return read_port(&launch->leader.port, error);
}

bool launcher_refuse_tasks(struct error *error) {
    error_set(error, "several coordinators were started on this host");
    return error_hint(error, "start one on each, which takes all of its GPUs: srun "
                             "--ntasks-per-node=1, or torchrun --nproc-per-node=1");
}

static long count_in(const char *name) {
    return variable(name) ? strtol(variable(name), NULL, 10) : 1;
}

// Several tasks are no mistake by themselves: each may run a job of its own.
bool launcher_explain_busy(const char *output_dir, struct error *error) {
    bool several = count_in("LOCAL_WORLD_SIZE") > 1 ||
                   count_in("SLURM_STEP_NUM_TASKS") > count_in("SLURM_STEP_NUM_NODES");
    return several && status_is_running(output_dir) && launcher_refuse_tasks(error);
}
