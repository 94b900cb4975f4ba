// A coordinator's place among several: which node it is, and where the leader listens.
#pragma once

#include "common/remote/address.h"
#include "coordinator/config/config.h"
#include "coordinator/engine/remotes.h"

struct cluster {
    int32_t nodes, node;
    struct address leader; // for the other nodes to call
    struct address listen; // for node 0; its host is empty if the job is not to listen
    char key_file[PATH_MAX];
    double timeout_seconds;
    struct device_range devices; // that the jobs use on each node
};

// Takes what the `cluster` keys leave open from Slurm's or torchrun's variables, and writes the
// number of nodes into every job. `--plan` needs no more than that number.
bool cluster_settle(struct cluster *cluster, struct config_jobs *jobs, bool only_plan,
                    struct error *error);

// For node 0: opens its TCP port, if the job listens.
bool cluster_lead(const struct cluster *cluster, const struct config_jobs *jobs,
                  struct remotes *remotes, struct error *error);

// For any other node: runs its ranks for the leader. Returns the exit status.
int cluster_follow(const struct cluster *cluster, struct error *error);
