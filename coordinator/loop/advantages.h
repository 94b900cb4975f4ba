// From rewards to advantages: pure functions of a step's episodes. docs/algorithms.md has the
// formulas.
#pragma once

#include "coordinator/loop/episode.h"

// Fills in each episode's `trained`, `advantages` and, for GAE, `returns`. It reads `reward`,
// `logprobs`, and `reference` and `values` where they are there.
void advantages_compute(struct episodes *episodes, const struct config *config, double kl_coef);

// Whether the group that starts at `first` has nothing to teach: its rewards are all equal.
bool advantages_group_is_flat(const struct episodes *episodes, size_t first,
                              const struct config *config);

// What each token of an episode weighs in the loss of an update with this many tokens and samples.
double advantages_token_weight(const struct config *config, const struct episode *episode,
                               int64_t tokens, int64_t samples);
