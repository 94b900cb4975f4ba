// Sizes a plan's generation: its rows of prefill and of decoding, and its cache. The job must have
// a generator, and its stores must have been placed.
#pragma once

#include "coordinator/plan/search.h"

void generation_set_least(const struct search *search);

// The plan must fit with the least.
void generation_grow(const struct search *search);

// For the plan that has been chosen. It changes nothing of training.
void generation_take_spare_memory(const struct search *search);
