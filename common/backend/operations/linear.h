// Linear maps, with LoRA and an activation fused in.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/backend/operations/activation.h"
#include "common/backend/operations/nf4.h"

enum { MAX_LINEAR_ADAPTERS = 4 };

// LoRA's update to the outputs [first, first + outputs) of a linear map.
struct linear_adapter {
    int32_t first, outputs;
    const void *a, *b; // [rank, inputs] and [outputs, rank]; as settled as the map's own `weight`
    float *d_a, *d_b;
};

// The adapters of one linear map, no two of which share an output. Each has `rank` columns of the
// two arrays, which are [rows, count * rank].
struct linear_adapters {
    int32_t count, rank; // neither is zero
    float scale;
    struct linear_adapter items[MAX_LINEAR_ADAPTERS];
    void *low_rank;   // scale * x * a^T: `linear` writes it, and `linear_backward` reads it
    void *d_low_rank; // dy * b: scratch for `linear_backward`
};

// y = scale * x * weight^T + bias, plus the old y when accumulating. At most one of a scale other
// than 1, `bias`, `accumulate` and `wide` is used in a call.
struct linear {
    int64_t rows;
    int32_t inputs, outputs;
    const void *x;      // [rows, inputs]
    const void *weight; // [outputs, inputs]; no earlier operation still in flight writes it
    const void *bias;   // [outputs]
    float scale;
    void *y; // [rows, outputs]
    int64_t y_stride;
    bool accumulate;
    bool wide; // y is fp32

    // Unless NONE, `activated` gets the bits that `activate` would make of y, which is then dense.
    enum activation activation;
    void *activated;
    bool y_is_scratch; // only `activated` is read afterwards, so y need not be written

    // Unless NULL, each adds low_rank * b^T to its part of y as that would be stored, before the
    // activation. There is then no scale, `accumulate` or `wide`. This is host memory.
    const struct linear_adapters *adapters;

    // Unless it has no codes, this is the matrix, and `inputs` is a multiple of NF4_BLOCK. `weight`
    // is then scratch, into which the back end may dequantise it.
    struct nf4 quantized;
};

// dx = scale * dy * weight, plus the old dx when accumulating; d_weight += scale * dy^T * x;
// d_bias += the column sums of dy.
struct linear_backward {
    int64_t rows;
    int32_t inputs, outputs;
    const void *x, *weight; // `x` is needed for d_weight and d_a only
    float scale;
    const void *dy;
    int64_t dy_stride;
    void *dx; // may be NULL
    bool accumulate;
    float *d_weight, *d_bias;

    // Unless NONE, x was made of `unactivated`, and `d_unactivated` gets what `activate_backward`
    // would make of dx. That is then scratch, and neither NULL nor accumulated.
    enum activation activation;
    const void *unactivated;
    void *d_unactivated;

    // Unless NULL, each adds its share to dx, and d_b += dy^T * low_rank, and
    // d_a += scale * d_low_rank^T * x with the adapters' scale. This is host memory.
    const struct linear_adapters *adapters;
};
