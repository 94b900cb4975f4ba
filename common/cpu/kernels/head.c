// The norm, the rotation and the growth of queries and keys.
#include "common/cpu/kernels/head.h"

// Turns each pair (x[i], x[i + half]) through its angle, or with a `direction` of -1 back again.
static void rotate(const struct attention *op, int64_t row, float direction, float *restrict x) {
    int half = op->rotary_size / 2;
    const float *turns = op->rotations + (int64_t)op->positions[row] * op->rotary_size;
    for (int i = 0; i < half; i++) {
        float cosine = turns[2 * i], sine = direction * turns[2 * i + 1];
        float first = x[i], second = x[i + half];
        x[i] = first * cosine - second * sine;
        x[i + half] = second * cosine + first * sine;
    }
}

// Both steps that depend on the position. With a `direction` of -1 this is their backward pass.
static void apply_position(const struct attention *op, int64_t row, int head, float direction,
                           float *x) {
    if (op->rotations)
        rotate(op, row, direction, x);
    if (op->query_growth == 0 || head >= op->heads)
        return;
    int periods = op->positions[row] / op->query_growth_period;
    float factor = 1 + op->query_growth * logf((float)(1 + periods));
    for (int i = 0; i < op->head_size; i += LANES)
        store_floats(x + i, load_floats(x + i) * factor);
}

// Consecutive heads that are normed as one vector.
struct head_group {
    int first, count;
    int width;
    const void *weight; // [width]; NULL if there is no norm
};

static struct head_group group_from(const struct attention *op, int first) {
    bool queries = first < op->heads;
    int count = !op->norm_across_heads ? 1 : queries ? op->heads : op->kv_heads;
    return (struct head_group){first, count, count * op->head_size,
                               queries ? op->q_norm : op->k_norm};
}

static floats weights_at(const struct attention *op, enum dtype dtype, struct head_group group,
                         int i) {
    return load(group.weight, dtype, i) + op->norm_offset;
}

static void *unnormed_at(const struct attention *op, enum dtype dtype, int64_t row, int head) {
    return element(op->unnormed, dtype, (row * (op->heads + op->kv_heads) + head) * op->head_size);
}

static float inverse_rms(const struct attention *op, floats squares, struct head_group group) {
    return 1 / sqrtf(sum_of_lanes(squares) / (float)group.width + op->epsilon);
}

static void prepare_group(const struct attention *op, enum dtype dtype, int64_t row,
                          struct head_group group) {
    const int size = op->head_size;
    floats squares = {0};
    for (int h = 0; group.weight && h < group.count; h++) {
        int64_t start = qkv_offset(op, row, group.first + h);
        for (int i = 0; i < size; i += LANES)
            squares += load(op->qkv, dtype, start + i) * load(op->qkv, dtype, start + i);
    }
    float r = inverse_rms(op, squares, group);
    for (int h = 0; h < group.count; h++) {
        void *stored = element(op->qkv, dtype, qkv_offset(op, row, group.first + h));
        if (op->unnormed)
            memcpy(unnormed_at(op, dtype, row, group.first + h), stored, size * dtype_bytes(dtype));
        float x[MAX_HEAD_SIZE];
        widen(x, stored, dtype, size);
        for (int i = 0; group.weight && i < size; i += LANES)
            store_floats(x + i,
                         load_floats(x + i) * r * weights_at(op, dtype, group, h * size + i));
        apply_position(op, row, group.first + h, 1, x);
        narrow(stored, dtype, x, size);
    }
}

void heads_prepare(const struct attention *op, enum dtype dtype, int64_t row) {
    if (!op->rotations && !op->q_norm && !op->unnormed && op->query_growth == 0)
        return;
    for (int head = 0; head < op->heads + op->kv_heads;) {
        struct head_group group = group_from(op, head);
        prepare_group(op, dtype, row, group);
        head += group.count;
    }
}

// As in norm.c. `dx` and `d_weight` are as wide as the group, and the second may be NULL.
static void norm_backward(const struct attention *op, enum dtype dtype, int64_t row,
                          struct head_group group, float *dx, float *d_weight) {
    const void *x = unnormed_at(op, dtype, row, group.first);
    floats squares = {0}, products = {0};
    for (int i = 0; i < group.width; i += LANES)
        squares += load(x, dtype, i) * load(x, dtype, i);
    float r = inverse_rms(op, squares, group);
    for (int i = 0; i < group.width; i += LANES) {
        floats normed = load(x, dtype, i) * r, dy = load_floats(dx + i);
        floats d_normed = dy * weights_at(op, dtype, group, i);
        if (d_weight)
            store_floats(d_weight + i, load_floats(d_weight + i) + dy * normed);
        store_floats(dx + i, d_normed);
        products += d_normed * normed;
    }
    float along = sum_of_lanes(products) / (float)group.width;
    for (int i = 0; i < group.width; i += LANES)
        store_floats(dx + i, r * (load_floats(dx + i) - load(x, dtype, i) * r * along));
}

void head_prepare_backward(const struct attention *op, enum dtype dtype, int64_t row, int head,
                           float *dx, float *d_weight) {
    apply_position(op, row, head, -1, dx);
    if (op->q_norm && !op->norm_across_heads)
        norm_backward(op, dtype, row, group_from(op, head), dx, d_weight);
}

static void group_norm_backward(const struct attention_backward *op, enum dtype dtype,
                                struct head_group group, float *d_weight) {
    const struct attention *f = &op->forward;
    const int size = f->head_size;
    float *dx = NEW(float, group.width);
    for (int64_t row = 0; row < f->rows; row++) {
        for (int h = 0; h < group.count; h++)
            widen(dx + h * size, element(op->d_qkv, dtype, qkv_offset(f, row, group.first + h)),
                  dtype, size);
        norm_backward(f, dtype, row, group, dx, d_weight);
        for (int h = 0; h < group.count; h++)
            narrow(element(op->d_qkv, dtype, qkv_offset(f, row, group.first + h)), dtype,
                   dx + h * size, size);
    }
    free(dx);
}

void heads_norm_backward(const struct attention_backward *op, enum dtype dtype) {
    group_norm_backward(op, dtype, group_from(&op->forward, 0), op->d_q_norm);
    group_norm_backward(op, dtype, group_from(&op->forward, op->forward.heads), op->d_k_norm);
}
