// One token of one value head of Gated DeltaNet, for the forward and the backward pass. The CPU
// runs the recurrence as it is defined, in fp32, with each matrix in rows of keys.
#pragma once

#include "common/cpu/kernels/kernels.h"

// One value head of one segment.
struct delta_head {
    const struct delta *op;
    enum dtype dtype;
    struct delta_columns columns;
    struct delta_state_layout state;
    struct delta_scratch scratch;
    struct segment segment;
    int32_t number;
    int64_t elements; // of its matrix
};

enum delta_part { DELTA_QUERY, DELTA_KEY, DELTA_VALUE, DELTA_PARTS };

struct delta_token {
    float parts[DELTA_PARTS][MAX_DELTA_SIZE];
    float beta, g;
    // What the step finds: v - S^T k once S has decayed, and o.
    float error[MAX_DELTA_SIZE], output[MAX_DELTA_SIZE];
};

static const float UNIT_EPSILON = 1e-6F;

static inline int32_t delta_group(const struct delta *op) {
    return op->shape.value_heads / op->shape.key_heads;
}

static inline struct delta_head delta_head_of(const struct delta *op, enum dtype dtype,
                                              struct segment segment, int32_t number) {
    return (struct delta_head){.op = op,
                               .dtype = dtype,
                               .columns = delta_columns_of(op->shape),
                               .state = delta_state_layout_of(op->shape, dtype_bytes(dtype)),
                               .scratch = delta_scratch_of(op->shape, op->rows, dtype_bytes(dtype)),
                               .segment = segment,
                               .number = number,
                               .elements = (int64_t)op->shape.key_size * op->shape.value_size};
}

static inline int32_t delta_size(const struct delta_head *head, enum delta_part part) {
    return part == DELTA_VALUE ? head->op->shape.value_size : head->op->shape.key_size;
}

static inline int32_t delta_column(const struct delta_head *head, enum delta_part part) {
    if (part == DELTA_VALUE)
        return head->columns.values + head->number * delta_size(head, part);
    int32_t query = head->number / delta_group(head->op) * delta_size(head, part);
    return part == DELTA_KEY ? head->columns.keys + query : query;
}

static inline int64_t delta_row(const struct delta_head *head, int32_t position) {
    return head->segment.start + position - head->segment.past;
}

static inline char *delta_slot(const struct delta_head *head, int32_t slot) {
    return (char *)head->op->states.data + slot * head->op->states.slot_bytes;
}

static inline char *delta_own_slot(const struct delta_head *head) {
    return delta_slot(head, head->op->states.table[head->segment.source].own);
}

static inline void *delta_recent(const struct delta_head *head, char *slot, int32_t position) {
    return element(slot + head->state.recent, head->dtype,
                   (int64_t)(position % DELTA_RECENT) * head->columns.z);
}

// The head's matrix in an array of the scratch that has one for every `every` rows. It is the one
// after the first `count` rows of the segment that starts at `start`.
static inline float *delta_saved(const struct delta_head *head, int64_t array, int32_t every,
                                 int32_t start, int32_t count) {
    int64_t place = (start + count) / every - 1;
    return (float *)((char *)head->op->scratch + array) +
           (place * head->op->shape.value_heads + head->number) * head->elements;
}

static inline float delta_scalar(const void *data, enum dtype dtype, int64_t index) {
    float value;
    dtype_convert(&value, DTYPE_FP32, element(data, dtype, index), dtype, 1);
    return value;
}

static inline float delta_dot(const float *left, const float *right, int32_t count) {
    floats sum = {0};
    for (int32_t i = 0; i < count; i += LANES)
        sum = multiply_add(load_floats(left + i), load_floats(right + i), sum);
    return sum_of_lanes(sum);
}

// to += scale * from
static inline void delta_add(float *to, float scale, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_floats(to + i,
                     multiply_add(splat(scale), load_floats(from + i), load_floats(to + i)));
}

static inline float delta_sigmoid(float x) {
    return sigmoid(splat(x))[0];
}

// The row of projections at a position of the segment's sequence.
const void *AT_LEVEL(delta_input)(const struct delta_head *head, int32_t position);

// One tap of LANES channels, from `column` on.
floats AT_LEVEL(delta_taps)(const struct delta_head *head, int32_t column, int tap);

// The convolution's sums, and their SiLU.
void AT_LEVEL(delta_convolve)(const struct delta_head *head, int32_t position, enum delta_part part,
                              float *sums, float *activated);

// a + step_biases
float AT_LEVEL(delta_step_size)(const struct delta_head *head, int32_t position);

// Takes `matrix` past the token at `position`, which it fills in.
void AT_LEVEL(delta_step)(const struct delta_head *head, int32_t position, float *matrix,
                          struct delta_token *token);
