// Operations on flat arrays of weights.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/dtype.h"

// One step of AdamW on g = gradient_scale * gradient:
//   first = beta1 * first + (1 - beta1) * g;  second = beta2 * second + (1 - beta2) * g * g
//   master = master * (1 - learning_rate * weight_decay)
//            - learning_rate * (first / correction1) / (sqrt(second / correction2) + epsilon)
// and weights = master, rounded.
struct adamw {
    int64_t count;
    const float *gradient;
    float *master, *first, *second;
    void *weights; // may be `master` when the dtype is fp32
    float gradient_scale, learning_rate, beta1, beta2, epsilon, weight_decay;
    float correction1, correction2; // 1 - beta^step
};

// to[i] = scale * noise(key, first + i), where noise is random_bell, or 2 * random_uniform - 1.
struct fill_random {
    int64_t count;
    void *to;
    enum dtype dtype;
    uint64_t key;
    int64_t first;
    float scale;
    bool uniform;
};
