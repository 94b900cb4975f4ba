// Tensor parallelism, for generation. Each rank of a group computes some of every matrix's outputs,
// from all of its inputs, and the ranks then join their columns. No sum is split, so every degree
// gives the same bits.
//
// A rank's *slice* is a model in its own right, with fewer heads and narrower feed-forwards. What
// the degree does not divide is cut fewer ways, and neighbouring ranks then have the same share.
#pragma once

#include "common/model/model.h"

// The most ways that divide `degree`, and leave shares of `size` that are multiples of `multiple`.
int32_t parallel_ways(int32_t degree, int32_t size, int32_t multiple);
// The same for heads, of which runs have one key head. Below one to a rank, key heads are repeated.
int32_t parallel_head_ways(int32_t degree, int32_t heads, int32_t key_heads);

// Which of `ways` shares is the rank's.
static inline int32_t parallel_share(struct parallel_place place, int32_t ways) {
    return place.rank * ways / place.degree;
}

struct model_shape parallel_slice_shape(const struct model_shape *whole, int32_t degree);

// The bytes that one row adds to a slice's joins. Each rank receives them from each of the others.
struct joined_bytes {
    int64_t layers, logits; // in all
    int64_t largest;        // of the joins in the layers
    int32_t count;
};
struct joined_bytes parallel_joined_bytes(const struct model *slice);

// Queues the copying of a rank's slice out of a whole unit of the base, or of the adapters.
struct slicing {
    struct backend *backend;
    const struct model *whole, *slice;
    int32_t unit;
    const char *from;
    char *to;
};
void parallel_slice_base(const struct slicing *slicing);
void parallel_slice_adapters(const struct slicing *slicing);
