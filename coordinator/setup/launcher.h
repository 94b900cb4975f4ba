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
