// Checks eval.pass_by and algorithm.filter_by against what the rewards really give.
#pragma once

#include "coordinator/rewards/rewards.h"

// A misspelt key would fail every sample, or make every group flat, in silence. `keys` has, for the
// name of each reward that has given a value, an object of all the keys that have come beside one.
bool selectors_check(const struct config *config, const json_t *keys, struct error *error);
