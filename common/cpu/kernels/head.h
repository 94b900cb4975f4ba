// What is done to the heads of q and k before attention: an RMS norm, a rotation by position, and
// the growth of the queries. Heads are numbered through q, then k, then v.
#pragma once

#include "common/cpu/kernels/kernels.h"

// Where a head starts in `qkv`. A query's gates follow it.
INLINE int64_t qkv_offset(const struct attention *op, int64_t row, int head) {
    int gates = op->gated ? op->heads : 0;
    return (row * (op->heads + gates + 2 * op->kv_heads) + head + smaller(head, gates)) *
           op->head_size;
}

// Prepares one row of `qkv` in place, and fills its row of `unnormed`.
#define heads_prepare AT_LEVEL(heads_prepare)
void heads_prepare(const struct attention *op, enum dtype dtype, int64_t row);

// Turns the gradient of a prepared head into that of the head as it came, and adds to `d_weight`.
// It stops short of a norm across heads.
#define head_prepare_backward AT_LEVEL(head_prepare_backward)
void head_prepare_backward(const struct attention *op, enum dtype dtype, int64_t row, int head,
                           float *dx, float *d_weight);

// Takes all of `d_qkv` back through the norms across heads.
#define heads_norm_backward AT_LEVEL(heads_norm_backward)
void heads_norm_backward(const struct attention_backward *op, enum dtype dtype);
