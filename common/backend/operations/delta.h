// Gated DeltaNet, from its projections to its gated norm, and the states that it keeps.
#pragma once

#include <stdint.h>

#include "common/backend/operations/attention.h"

enum {
    DELTA_TAPS = 4,       // of the convolution
    DELTA_CHUNK = 16,     // tokens; chunks lie at absolute positions, and a page is four of them
    MAX_DELTA_SIZE = 128, // key and value sizes are multiples of 16
    MAX_DELTA_HEADS = 256,
    STATE_REWIND = 15,                           // see `struct state_slots`
    STATE_SNAPSHOTS = 2,                         // that one segment can leave
    DELTA_RECENT = DELTA_TAPS - 1 + STATE_REWIND // inputs of the convolution that a state holds
};

// A key head serves value_heads / key_heads consecutive value heads.
struct delta_shape {
    int32_t key_heads, value_heads;
    int32_t key_size, value_size;
};

// Where each part of a row of projections starts. The queries come first, and the convolution
// covers all that is before `z`. `b` and `a` have a column for each value head, and then padding.
struct delta_columns {
    int32_t keys, values, z, b, a, width;
};

static inline struct delta_columns delta_columns_of(struct delta_shape shape) {
    int32_t keys = shape.key_heads * shape.key_size, values = shape.value_heads * shape.value_size;
    int32_t gates = (shape.value_heads + 7) / 8 * 8, b = 2 * keys + 2 * values;
    struct delta_columns columns = {keys, 2 * keys, 2 * keys + values, b, b + gates, b + 2 * gates};
    return columns;
}

// Where each part of one layer's state starts, in bytes. First come the value heads' matrices as
// they were at the start of the newest chunk, in 32 bits and arranged as the back end likes.
struct delta_state_layout {
    int64_t gates;  // fp32 [value_heads, DELTA_CHUNK, 2]: beta and g of that chunk's tokens
    int64_t chunk;  // [DELTA_CHUNK, columns.z - columns.keys]: their k and v
    int64_t recent; // [DELTA_RECENT, columns.z]: projections, by position modulo DELTA_RECENT
    int64_t bytes;
};

static inline struct delta_state_layout delta_state_layout_of(struct delta_shape shape,
                                                              int64_t element_bytes) {
    struct delta_columns columns = delta_columns_of(shape);
    struct delta_state_layout layout;
    layout.gates = (int64_t)4 * shape.value_heads * shape.key_size * shape.value_size;
    layout.chunk = layout.gates + (int64_t)8 * shape.value_heads * DELTA_CHUNK;
    layout.recent = layout.chunk + element_bytes * DELTA_CHUNK * (columns.z - columns.keys);
    layout.bytes = layout.recent + element_bytes * DELTA_RECENT * columns.z;
    return layout;
}

// The state after a sequence's first `position` tokens, which are whole pages. 0 is for none.
struct state_snapshot {
    int32_t position, slot;
};

struct sequence_slots {
    int32_t own; // read unless the sequence is at its start, and brought up to date
    struct state_snapshot snapshots[STATE_SNAPSHOTS]; // written by a segment that gets there
};

// One layer's view of the sequences' states. A copy of a slot serves as well as the slot. One that
// has decoded at most STATE_REWIND tokens since the end of a page also serves as the snapshot
// there.
struct state_slots {
    void *data; // slot s is at data + s * slot_bytes
    int64_t slot_bytes;
    const struct sequence_slots *table; // [sequences], as the page table's rows
};

// q, k and v are the SiLU of a causal convolution of their projections. q and k are divided by
// sqrt(their head's sum of squares + 1e-6), and all three are rounded. Then each value head has
//
//   beta = sigmoid(b)        g = -exp(log_rates) * softplus(a + step_biases)
//   S = exp(g) S             S += k (beta (v - S^T k))^T        S is [key_size, value_size], from 0
//   o = S^T q / sqrt(key_size), rounded                         y = rms_norm(o) * norm * silu(z)
//
// `delta` takes segments as `attention` does. With states, each `past` is a multiple of
// DELTA_CHUNK, and no slot is written twice. `delta_decode` takes states and no segments, as
// `attention_decode` takes a cache, and gives the same bits as `delta`.
struct delta {
    int64_t rows;
    struct delta_shape shape;
    const void *taps;                    // [columns.z, DELTA_TAPS], the oldest token's first
    const void *log_rates, *step_biases; // [value_heads], padded as `a` is
    const void *norm;                    // [value_size]
    float epsilon;                       // of that norm

    const int32_t *positions;                       // [rows]; only decoding reads them
    const struct segment *segments, *host_segments; // the same list, on the device and on the host
    int32_t segment_count;
    struct state_slots states; // `data` is NULL when there are none

    const void *projected; // [rows, columns.width]
    void *y;               // [rows, value_heads, value_size]
    void *scratch;         // see `struct delta_scratch`; decoding needs none
};

// It computes again all that it needs of the forward pass, and does not read `y`.
struct delta_backward {
    struct delta forward; // as it was called, with no states, and with scratch for backward
    const void *dy;
    void *d_projected; // zeros in the padding
    float *d_taps, *d_log_rates, *d_step_biases, *d_norm;
};

enum { DELTA_TERM_BYTES = 80 };

// Where each part of the scratch starts, in bytes. A back end uses those that it needs.
struct delta_scratch {
    int64_t mixed;         // [rows, columns.z]: q, k and v
    int64_t terms;         // [rows, value_heads, DELTA_TERM_BYTES]: what follows from the gates
    int64_t forks;         // fp32 [rows / PAGE_TOKENS] matrices: where segments leave a prefix
    int64_t forward_bytes; // all that `delta` needs

    int64_t outputs; // [rows, value_heads, value_size]: o, and then its gradient
    int64_t updates; // the same size: beta (v - S^T k)
    int64_t d_mixed; // like `mixed`
    int64_t d_gates; // fp32 [4 * rows, padded value heads]
    // fp32 [rows / DELTA_CHUNK] matrices: after each whole chunk. A back end that rounds them to 16
    // bits has the second half for their gradients.
    int64_t matrices, d_matrices;
    int64_t backward_bytes;
};

static inline int64_t delta_scratch_take(int64_t *used_bytes, int64_t bytes) {
    int64_t start = *used_bytes;
    *used_bytes += (bytes + 255) / 256 * 256;
    return start;
}

static inline struct delta_scratch delta_scratch_of(struct delta_shape shape, int64_t rows,
                                                    int64_t element_bytes) {
    int64_t heads = shape.value_heads, matrices = heads * shape.key_size * shape.value_size;
    struct delta_columns columns = delta_columns_of(shape);
    int64_t mixed_bytes = rows * columns.z * element_bytes, used = 0;
    struct delta_scratch scratch;
    scratch.mixed = delta_scratch_take(&used, mixed_bytes);
    scratch.terms = delta_scratch_take(&used, rows * heads * DELTA_TERM_BYTES);
    scratch.forks = delta_scratch_take(&used, rows / PAGE_TOKENS * matrices * 4);
    scratch.forward_bytes = used;
    scratch.outputs = delta_scratch_take(&used, rows * heads * shape.value_size * element_bytes);
    scratch.updates = delta_scratch_take(&used, rows * heads * shape.value_size * element_bytes);
    scratch.d_mixed = delta_scratch_take(&used, mixed_bytes);
    scratch.d_gates = delta_scratch_take(&used, rows * (columns.a - columns.b) * 16);
    scratch.matrices = delta_scratch_take(&used, rows / DELTA_CHUNK * matrices * 2);
    scratch.d_matrices = delta_scratch_take(&used, rows / DELTA_CHUNK * matrices * 2);
    scratch.backward_bytes = used;
    return scratch;
}
