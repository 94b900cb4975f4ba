// Trajectories as lines of samples.jsonl.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

// Writes the first `count` of the batch: a line for each, or for each of its branches.
void sample_log_write(const struct run *run, const struct trajectories *batch, int64_t step,
                      int64_t count);
