// The arrays of a call of Gated DeltaNet, and its definition in float64.
#pragma once

#include "tests/ops/rig.h"

enum delta_input { PROJECTED, TAPS, LOG_RATES, STEP_BIASES, NORM, DELTA_INPUTS };

int64_t delta_input_count(const struct delta *call, enum delta_input input);
const void *delta_input_of(const struct delta *call, enum delta_input input);

// Random weights, whose heads forget at rates from almost never to within a token or two.
struct delta delta_with_weights(struct rig *rig, struct delta_shape shape);

// Gives the call its segments, which it does not copy, and an empty `y` and scratch for their rows.
void delta_set_segments(struct rig *rig, struct delta *call, const struct segment *segments,
                        int32_t count);

// y by the recurrence, for a call with no states. Each segment runs from its sequence's first
// token, and nothing is rounded. The caller frees it.
double *delta_definition(const struct delta *call, double *const inputs[DELTA_INPUTS]);
