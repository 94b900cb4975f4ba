// The tables by which attention knows positions, as `struct attention` takes them.
#pragma once

#include "common/model/shape.h"

// Both are on the host, and the caller frees them.
float *alibi_slopes(int32_t heads);
float *rotary_table(const struct attention_shape *shape, int32_t positions);

// transformers gives all of a sequence LongRoPE's long factors once it outgrows the original
// context, which changes its earlier tokens. Here the job's limit on `positions` chooses, for every
// sequence.
bool rotary_uses_long_factors(const struct attention_shape *shape, int32_t positions);
