// How many samples a KV cache holds when each is as long as it may be. The whole pages of a prompt
// are shared by its group.
#pragma once

#include "coordinator/plan/planner.h"

int64_t cache_pages_for(const struct demand *demand, int64_t samples);

// The inverse, with a fraction for a sample that fits in part.
double cache_samples_in(const struct demand *demand, int64_t pages);
