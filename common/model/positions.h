// The tables by which attention knows positions, as `struct attention` takes them.
#pragma once

#include "common/model/shape.h"

// Both are on the host, and the caller frees them.
float *alibi_slopes(int32_t heads);
float *rotary_table(const struct attention_shape *shape, int32_t positions);
