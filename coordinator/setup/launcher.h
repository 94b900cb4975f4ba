// What Slurm or torchrun has told this process through its environment.
#pragma once

#include <stdint.h>

#include "common/remote/address.h"

struct launch {
    int32_t nodes, node;   // 1 and NONE if there is no launcher
    int32_t local_task;    // this process's number among those that it started on this host
    struct address leader; // its host may be empty, but it always has a port
};

bool launcher_read(struct launch *launch, struct error *error);

// Both return false. The first says that a host has several tasks, where it should have one. The
// second says so in place of `error`, if that is why another job has taken `output_dir`.
bool launcher_refuse_tasks(struct error *error);
bool launcher_explain_busy(const char *output_dir, struct error *error);
