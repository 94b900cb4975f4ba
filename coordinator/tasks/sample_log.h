// Trajectories as lines of samples.jsonl and eval-samples.jsonl.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

// Writes the first `count` of the batch: a line for each, or for each of its branches.
void sample_log_write(const struct run *run, const struct trajectories *batch, int64_t step,
                      int64_t count);
// The same for an evaluation at the run's step.
void sample_log_write_evaluated(const struct run *run, const struct trajectories *batch,
                                const struct eval_set *set, int64_t count);
