// The norm and the rotation of queries and keys.
#include "common/cpu/kernels/head.h"

// Turns each pair (x[i], x[i + half]) through its angle, or with a `direction` of -1 back again.
static void rotate(const struct attention *op, int64_t row, float direction, float *restrict x) {
    int half = op->head_size / 2;
    const float *turns = op->rotations + (int64_t)op->positions[row] * op->head_size;
    for (int i = 0; i < half; i++) {
        float cosine = turns[2 * i], sine = direction * turns[2 * i + 1];
        float first = x[i], second = x[i + half];
        x[i] = first * cosine - second * sine;
        x[i + half] = second * cosine + first * sine;
    }
}

static float mean_product(const float *a, const float *b, int count) {
    floats sum = {0};
    for (int i = 0; i < count; i += LANES)
        sum += load_floats(a + i) * load_floats(b + i);
    return sum_of_lanes(sum) / (float)count;
}

static float inverse_rms(const struct attention *op, const float *x) {
    return 1 / sqrtf(mean_product(x, x, op->head_size) + op->epsilon);
}

void head_prepare(const struct attention *op, enum dtype dtype, int64_t row, const void *weight,
                  float *x) {
    if (weight) {
        float r = inverse_rms(op, x);
        for (int i = 0; i < op->head_size; i += LANES)
            store_floats(x + i, load_floats(x + i) * r * load(weight, dtype, i));
    }
    if (op->rotations)
        rotate(op, row, 1, x);
}

// A rotation's transpose is its inverse; the norm's gradient is as in norm.c.
void head_prepare_backward(const struct attention *op, enum dtype dtype, int64_t row, int head,
                           float *dx, float *d_weight) {
    if (op->rotations)
        rotate(op, row, -1, dx);
    const void *weight = head < op->heads ? op->q_norm : op->k_norm;
    if (!weight)
        return;
    const int size = op->head_size;
    float n[MAX_HEAD_SIZE];
    widen(n, element(op->unnormed, dtype, (row * (op->heads + op->kv_heads) + head) * size), dtype,
          size);
    float r = inverse_rms(op, n);
    for (int i = 0; i < size; i += LANES) {
        floats normed = load_floats(n + i) * r, dy = load_floats(dx + i);
        store_floats(n + i, normed);
        store_floats(d_weight + i, load_floats(d_weight + i) + dy * normed);
        store_floats(dx + i, dy * load(weight, dtype, i));
    }
    float along = mean_product(dx, n, size);
    for (int i = 0; i < size; i += LANES)
        store_floats(dx + i, r * (load_floats(dx + i) - load_floats(n + i) * along));
}
