// The floating-point types of weights and activations, and conversion between them on the host.
#pragma once

#include <stdint.h>

enum dtype { DTYPE_FP32, DTYPE_BF16, DTYPE_FP16, DTYPE_COUNT };

static inline int64_t dtype_bytes(enum dtype dtype) {
    return dtype == DTYPE_FP32 ? 4 : 2;
}

const char *dtype_name(enum dtype dtype); // as run.json spells it

// Rounds to nearest, ties to even. The arrays do not overlap.
void dtype_convert(void *to, enum dtype to_dtype, const void *from, enum dtype from_dtype,
                   int64_t count);
