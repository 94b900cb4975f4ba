// What a fork takes over from its parent, the checkpoint of another job, when its keys, models or
// rows are not that job's. With none changed, it takes over everything.
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "coordinator/job/resume.h"

// Adds to a manifest the keys on which its position and lookahead depend.
void fork_record_keys(const struct config *config, json_t *manifest);

// Refuses, by the key to blame, a job that cannot go on from the parent's weights and optimizer.
bool fork_check(const struct resumption *resumption, const struct checkpoint *parent,
                struct error *error);

// Starts afresh each part of the parent's position that has no meaning in this job, with a warning
// where that is not plain from the keys.
void fork_adapt(struct resumption *resumption, const struct checkpoint *parent);
