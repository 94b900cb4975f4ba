// The arguments of attention, as several tests set them up.
#pragma once

#include "tests/ops/rig.h"

enum {
    ALIBI = 1,
    ROTARY = 2,
    HEAD_NORM = 4,
    ACROSS_HEADS = 8, // with HEAD_NORM, as is the next
    NORM_OFFSET = 16,
    OWN_SCALE = 32,
    QUERY_GROWTH = 64,
    GATED = 128,
    // With ROTARY, these are taken off the part of a head that rotates.
    LESS_A_QUARTER = 256,
    LESS_A_HALF = 512,
    QWEN3_5 = ROTARY | LESS_A_QUARTER | LESS_A_HALF | HEAD_NORM | NORM_OFFSET | GATED
};

struct attention_shape {
    int heads, kv_heads, head_size, window, options;
};

// All but the rows, their arrays and the cache. Positions are less than `longest`.
struct attention attention_model(struct rig *rig, struct attention_shape shape, int longest);

// Sets the segments, the rows that they tile and their positions, and gives `y` room. The list
// ends with a length of 0, and must outlive `op`; its starts are filled in here, and without a
// cache its sources too.
void attention_set_rows(struct rig *rig, struct attention *op, struct segment *segments);

// A cache full of NaN, for `sequences` of `longest` tokens, with their pages out of order.
struct kv_pages attention_cache(struct rig *rig, const struct attention *op, int sequences,
                                int longest);

// For the backward pass of `op`.
float *attention_scratch(struct rig *rig, const struct attention *op);

static inline int64_t qkv_width(const struct attention *op) {
    return (int64_t)((op->gated ? 2 : 1) * op->heads + 2 * op->kv_heads) * op->head_size;
}

// Of `q_norm` and `k_norm`.
static inline int64_t norm_width(const struct attention *op, int heads) {
    return (int64_t)(op->norm_across_heads ? heads : 1) * op->head_size;
}

static inline int64_t y_width(const struct attention *op) {
    return (int64_t)op->heads * op->head_size;
}
