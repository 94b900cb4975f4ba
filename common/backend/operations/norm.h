// Layer and RMS norms.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum norm_kind { NORM_LAYER, NORM_RMS };

// y = norm(x) * weight + bias. With an addend, sum = x + addend is stored, and normed as stored.
struct norm {
    enum norm_kind kind;
    int64_t rows;
    int32_t width;
    float epsilon;
    const void *x, *addend;    // [rows, width]
    const void *weight, *bias; // [width]; `bias` may be NULL
    void *sum, *y;             // [rows, width]; either may be `x` or `addend`
    float *statistics;         // [rows, 2]: mean (0 for RMS) and 1 / deviation; may be NULL
    bool zero_centered;        // the factor is 1 + weight, added in fp32
};

struct norm_backward {
    enum norm_kind kind;
    int64_t rows;
    int32_t width;
    const void *x; // what was normed
    const void *weight;
    const float *statistics;
    const void *dy;
    const void *bypass; // the residual path's gradient, added to dx; may be NULL
    void *dx;           // may be `dy` or `bypass`
    float *d_weight, *d_bias;
    bool zero_centered;
};
