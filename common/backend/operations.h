// The arguments of each operation that a back end provides, and with them its definition.
//
// Pointers are device memory. `void *` data has the back end's dtype; arithmetic is fp32, rounded
// once where a result is stored. Matrices are row-major, and dense unless a stride (in elements) is
// given. Widths and strides are multiples of 8, and pointers of 16 bytes. Any count may be zero.
// Memory that is not an input holds garbage, NaN included. `float *d_...` are gradients of
// weights: they are added to, and skipped when NULL.
//
// Two rules make training exact. A forward result for one row has the same bits whatever the other
// rows are, and whichever of `attention` and `attention_decode` computed it. A backward result has
// the same bits every time that the same call is made.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/dtype.h"
#include "common/base/number.h"

// to[r] = from[index[r]], plus the old to[r] when accumulating. A negative index reads as zeros,
// and a NULL `index` as index[r] = r.
struct gather_rows {
    int64_t rows;
    int32_t width;
    const void *from;
    const int32_t *index;
    void *to; // [rows, width]
    bool accumulate;
};

// to[index[r]] += from[r]. Rows with one index are summed in fp32, in the order given.
struct scatter_rows {
    int64_t rows;
    int32_t width;
    const void *from;     // [rows, width]
    const int32_t *index; // [rows]
    const int32_t *order; // [rows]: the row numbers, sorted stably by index
    void *to;
    bool wide; // `to` is fp32
};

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
};

enum activation {
    ACTIVATION_NONE,
    ACTIVATION_RELU,
    ACTIVATION_GELU,  // the tanh form
    ACTIVATION_SWIGLU // an input row is [gate | up], twice as wide as the output: silu(gate) * up
};

// y = activation(x). For ReLU, y may be x.
struct activate {
    enum activation kind;
    int64_t rows;
    int32_t width; // of y
    const void *x;
    void *y;
};

// For ReLU, `x` may be the forward pass's y. Except for SwiGLU, dx may be dy.
struct activate_backward {
    enum activation kind;
    int64_t rows;
    int32_t width; // of dy
    const void *x, *dy;
    void *dx;
};

enum { MAX_LINEAR_ADAPTERS = 3 };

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

enum {
    PAGE_TOKENS = 64,   // in a page of the KV cache; a shared prefix is a multiple of it too
    MAX_HEAD_SIZE = 128 // head sizes are multiples of 8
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

// Causal attention with scores q.k / sqrt(head_size). First q and k are RMS-normed head by head
// and rotated, where the model asks for that, with one rounding after both. With a cache, the
// rows' keys and values are then stored in it, all before any is read.
//
// `attention` takes segments that tile the rows in order, and leaves the prepared q and k in `qkv`.
// `attention_decode` takes a cache and no segments: row r is the newest token of the sequence in
// row r of the page table. It gives zeros for a row with a negative position, and may spoil `qkv`.
// Its host-side arguments do not change as positions advance, so it can be replayed in a graph.
struct attention {
    int64_t rows;
    int32_t heads, kv_heads, head_size;
    int32_t window;              // a query sees this many keys, its own included; 0 for all
    const float *slopes;         // [heads]: ALiBi adds slope * (key position - query position)
    const float *rotations;      // [positions, head_size / 2, 2]: cos, sin; i pairs with i + half
    const void *q_norm, *k_norm; // [head_size]; these three may be NULL, and `slopes` too
    float epsilon;

    const int32_t *positions;                       // [rows]
    const struct segment *segments, *host_segments; // the same list, on the device and on the host
    int32_t segment_count;
    struct kv_pages cache; // `data` is NULL when there is none

    void *qkv;       // [rows, heads + 2 * kv_heads, head_size]
    void *y;         // [rows, heads, head_size]
    float *log_sums; // [rows * heads], in the back end's own form, for backward; may be NULL
    void *unnormed;  // [rows, heads + kv_heads, head_size]: q and k as they came; may be NULL
};

struct attention_backward {
    struct attention forward; // as it was called, with no cache; `unnormed` is set if `q_norm` is
    const void *dy;
    void *d_qkv; // with respect to `qkv` as it came
    float *d_q_norm, *d_k_norm;
    float *scratch; // [rows, heads, head_size + ATTENTION_SCRATCH_EXTRA]
};
enum { ATTENTION_SCRATCH_EXTRA = 4 };

// How the tokens of one sequence are drawn.
//
// `top_k` keeps the tokens at least as likely as the k-th. Of those, `top_p` keeps the ones at
// least as likely as the last of the fewest that hold that share of their mass. The draw after
// position p is the first kept token, in id order, at which the running mass exceeds
// random_uniform(key, p) of the kept mass. Greedy takes the first of the largest.
struct sampling {
    uint64_t key;
    float inverse_temperature;
    int32_t top_k; // 0 for all
    float top_p;
    bool32 greedy;
};

// Rows of logits, each standing for the distribution softmax(logits * inverse_temperature).
struct distribution {
    int64_t rows;
    int32_t vocabulary; // any number; the columns from here to `stride` are not part of it
    int64_t stride;
    const float *logits; // [rows, stride]
    float inverse_temperature;
    const struct sampling *sampling; // [rows]; unless it is NULL, each row has its own temperature
};

struct token_score {
    float logprob, entropy;
    float log_sum; // of exp(logits * inverse_temperature)
};

struct score_tokens {
    struct distribution distribution;
    const int32_t *tokens;      // [rows]
    struct token_score *scores; // [rows]
};

// The loss's derivatives by one row's results.
struct token_slope {
    float logprob, entropy;
};

struct score_tokens_backward {
    struct score_tokens forward;
    const struct token_slope *slopes; // [rows]
    void *d_logits;                   // [rows, stride], zero past the vocabulary
};

struct draw {
    int32_t token;
    float logprob; // the bits that score_tokens gives, whatever `top_k` and `top_p` are
};
enum { DRAW_RING = 16 };

// Draws the token that follows position p = positions[r], and readies the row for the next decode:
// tokens[r] = the token, draws[r][p % DRAW_RING] = the draw, positions[r] = p + 1. A row with a
// negative position is left alone. The token is in range even if logits are not finite.
struct sample_tokens {
    struct distribution distribution; // with `sampling`
    bool any_top_k, any_top_p; // false if no row has that limit, which saves the search for it
    int32_t *positions, *tokens;
    struct draw *draws; // [rows, DRAW_RING]
};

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
