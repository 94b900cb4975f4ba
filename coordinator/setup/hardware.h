// Settles the device, the ranks, the dtype and the memory of a job.
#pragma once

#include "coordinator/config/config.h"
#include "coordinator/plan/planner.h"

// Whether the configuration describes its hardware fully, so that a plan needs none to be there.
bool hardware_is_described(const struct config *config);

// The GPUs that a node's ranks use, in turn if there are fewer.
struct device_range hardware_devices(const struct config *config);

// Fills in those keys of `config` that are auto, the same fields of `job`, and the sizes of
// `request`. With `hypothetical`, it looks for no GPU, and supposes that those described lack
// nothing.
bool hardware_choose(struct config *config, bool hypothetical, struct device_info *gpus,
                     struct job *job, struct plan_request *request, struct error *error);
