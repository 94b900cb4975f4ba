// What is done to one head of q or k before attention: an RMS norm, then a rotation by position.
#pragma once

#include "common/cpu/kernels/kernels.h"

// Both work in place on `head_size` floats. `weight` is q_norm or k_norm, and may be NULL.
#define head_prepare AT_LEVEL(head_prepare)
void head_prepare(const struct attention *op, enum dtype dtype, int64_t row, const void *weight,
                  float *x);

// Turns the gradient of a prepared head into that of the head as it came, and adds to `d_weight`.
// `head` counts through the q heads and then the k heads.
#define head_prepare_backward AT_LEVEL(head_prepare_backward)
void head_prepare_backward(const struct attention *op, enum dtype dtype, int64_t row, int head,
                           float *dx, float *d_weight);
