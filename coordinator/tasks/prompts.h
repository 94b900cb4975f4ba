// Which rows an RL step takes, and which it samples ahead under generation.max_staleness.
//
// The lookahead holds a group for each of the rows that follow the job's place in the data, in
// their order. A step trains on the rows that it would take without one, and finds their samples
// begun or finished. So no batch favours short samples, and none is older than the limit.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

// The number of groups that the next step trains on.
int64_t prompts_in_step(const struct run *run);

// Moves the job's place in the data on by `count` rows, and gives `batch` their groups. Then fills
// `lookahead` with the rows of the next generation.max_staleness steps. `round` counts the step's
// earlier calls.
bool prompts_take(struct run *run, int64_t count, int round, struct trajectories *batch,
                  struct trajectories *lookahead, struct error *error);
