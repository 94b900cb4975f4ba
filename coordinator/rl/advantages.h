// From rewards to advantages: pure functions of a step's trajectories. docs/algorithms.md has the
// formulas.
#pragma once

#include "coordinator/rl/trajectory.h"

// Fills in each trajectory's `in_loss`, `advantages` and, for GAE, `returns`. It reads `reward`,
// `logprobs`, and `reference`, `teacher` and `values` where they are there.
void advantages_compute(struct trajectories *batch, const struct config *config, double kl_coef);

// Whether the group that starts at `first` has nothing to teach: its rewards, or those that
// algorithm.filter_by names, are all equal. The penalty on length has no say.
bool advantages_group_is_flat(const struct trajectories *batch, size_t first,
                              const struct config *config);
