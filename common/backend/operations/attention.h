// Attention, and the paged cache that it reads.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    PAGE_TOKENS = 64,   // in a page of the KV cache; a shared prefix is a multiple of it too
    MAX_HEAD_SIZE = 256 // head sizes are multiples of 8
};

// Consecutive rows that belong to one sequence, at positions past, past + 1, ...
struct segment {
    int32_t start, length;
    int32_t past;
    // Where the first `past` keys are. With a cache, this is the sequence's row of the page table.
    // Without, they are the rows from `source` on, which is the start of the nearest earlier
    // segment that has no past; `past` is then a multiple of PAGE_TOKENS, at most that one's
    // length.
    int32_t source;
};

// One layer's view of the paged cache. A page holds 2 * kv_heads * PAGE_TOKENS * head_size
// elements for the layer, arranged as the back end likes. Sequences that share a page have the same
// keys and values in all the pages before it.
struct kv_pages {
    void *data;           // page p is at data + p * page_stride
    int64_t page_stride;  // in elements
    int32_t page_count;   // in the whole cache
    const int32_t *table; // [sequences, table_stride]: the page of each PAGE_TOKENS positions
    int32_t table_stride;
};

// Causal attention with scores scale * q.k. First q and k are prepared, as far as the model asks:
// RMS-normed, rotated, and q multiplied by its growth, with one rounding after all three. With a
// cache, the rows' keys and values are then stored in it, all before any is read.
//
// `attention` takes segments that tile the rows in order, and leaves the prepared q and k in `qkv`.
// `attention_decode` takes a cache and no segments: row r is the newest token of the sequence in
// row r of the page table. It gives zeros for a row with a negative position, and may spoil `qkv`.
// Its host-side arguments do not change as positions advance, so it can be replayed in a graph.
struct attention {
    int64_t rows;
    int32_t heads, kv_heads, head_size;
    int32_t window;      // a query sees this many keys, its own included; 0 for all
    float scale;         // 0 for 1 / sqrt(head_size)
    const float *slopes; // [heads]: ALiBi adds slope * (key position - query position); or NULL
    bool gated; // each query head is followed by a head of gates, and y is multiplied by their
                // sigmoid

    const void *q_norm, *k_norm; // [head_size], or both NULL
    bool norm_across_heads;      // all of a row's q is one vector, as is its k, and the weights too
    float norm_offset;           // added to each weight
    float epsilon;

    const float *rotations; // [positions, rotary_size / 2, 2]: cos, sin; or NULL
    int32_t rotary_size;    // a multiple of 8; below it, element i pairs with i + rotary_size / 2

    float query_growth; // q is multiplied by 1 + growth * log(1 + floor(position / period))
    int32_t query_growth_period;

    const int32_t *positions;                       // [rows]
    const struct segment *segments, *host_segments; // the same list, on the device and on the host
    int32_t segment_count;
    struct kv_pages cache; // `data` is NULL when there is none

    void *qkv;       // [rows, heads (twice if gated) + 2 * kv_heads, head_size]
    void *y;         // [rows, heads, head_size]
    float *log_sums; // [rows * heads], in the back end's own form, for backward; may be NULL
    void *unnormed;  // [rows, heads + kv_heads, head_size]: q and k as they came; may be NULL
};

struct attention_backward {
    struct attention forward; // as it was called, with no cache; `unnormed` is set if `q_norm` is
    void *dy;                 // gates may spoil it
    void *d_qkv;              // with respect to `qkv` as it came
    float *d_q_norm, *d_k_norm;
    float *scratch; // `attention_scratch_floats` for each row
};
enum { ATTENTION_SCRATCH_EXTRA = 4 };

// Room to sum the gradient of each query in fp32, with a few numbers more. For heads of 128, a GPU
// may sum those of the keys and values there too.
static inline int64_t attention_scratch_floats(int32_t heads, int32_t kv_heads, int32_t head_size) {
    int64_t summed = heads + (head_size == 128 ? 2 * kv_heads : 0);
    return summed * (head_size + ATTENTION_SCRATCH_EXTRA);
}
