// The table of tensors, and the size and address of one.
#include "common/model/tensor.h"

#include <stddef.h>

static const struct {
    enum unit_kind unit;
    enum tensor_role role;
    bool quantizable;
} tensors[TENSOR_COUNT] = {
    [TENSOR_TOKENS] = {UNIT_EMBEDDING, .role = ROLE_MATRIX},
    [TENSOR_POSITIONS] = {UNIT_EMBEDDING, .role = ROLE_MATRIX},
    [TENSOR_PROJECT_IN] = {UNIT_EMBEDDING, .role = ROLE_MATRIX},
    [TENSOR_EMBEDDING_NORM] = {UNIT_EMBEDDING, .role = ROLE_NORM},
    [TENSOR_EMBEDDING_NORM_BIAS] = {UNIT_EMBEDDING, .role = ROLE_BIAS},
    [TENSOR_MIXER_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_MIXER_NORM_BIAS] = {UNIT_LAYER, .role = ROLE_BIAS},
    [TENSOR_QKV] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_QKV_BIAS] = {UNIT_LAYER, .role = ROLE_BIAS},
    [TENSOR_Q_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_K_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_OUT] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_OUT_BIAS] = {UNIT_LAYER, .role = ROLE_BIAS},
    [TENSOR_FEED_FORWARD_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_FEED_FORWARD_NORM_BIAS] = {UNIT_LAYER, .role = ROLE_BIAS},
    [TENSOR_UP] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_UP_BIAS] = {UNIT_LAYER, .role = ROLE_BIAS},
    [TENSOR_DOWN] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_DOWN_BIAS] = {UNIT_LAYER, .role = ROLE_BIAS},
    [TENSOR_ROUTER] = {UNIT_LAYER, .role = ROLE_MATRIX},
    [TENSOR_EXPERTS_UP] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_EXPERTS_DOWN] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_FINAL_NORM] = {UNIT_HEAD, .role = ROLE_NORM},
    [TENSOR_FINAL_NORM_BIAS] = {UNIT_HEAD, .role = ROLE_BIAS},
    [TENSOR_PROJECT_OUT] = {UNIT_HEAD, .role = ROLE_MATRIX},
    [TENSOR_OUTPUT] = {UNIT_HEAD, .role = ROLE_MATRIX},
    [TENSOR_MIXER_BRANCH_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_FEED_FORWARD_BRANCH_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_DELTA_IN] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
    [TENSOR_DELTA_TAPS] = {UNIT_LAYER, .role = ROLE_MATRIX},
    [TENSOR_DELTA_LOG_RATES] = {UNIT_LAYER, .role = ROLE_OTHER_VECTOR},
    [TENSOR_DELTA_STEP_BIASES] = {UNIT_LAYER, .role = ROLE_OTHER_VECTOR},
    [TENSOR_DELTA_NORM] = {UNIT_LAYER, .role = ROLE_NORM},
    [TENSOR_DELTA_OUT] = {UNIT_LAYER, ROLE_MATRIX, .quantizable = true},
};

enum unit_kind tensor_unit_kind(enum tensor_id id) {
    return tensors[id].unit;
}

enum tensor_role tensor_role(enum tensor_id id) {
    return tensors[id].role;
}

bool tensor_is_quantizable(enum tensor_id id) {
    return tensors[id].quantizable;
}

int64_t tensor_bytes(struct tensor tensor) {
    int64_t count = tensor_elements(tensor);
    if (tensor.quantized)
        return count / 2 + count / NF4_BLOCK * (int64_t)sizeof(float);
    return count * dtype_bytes(tensor.format);
}

struct nf4 tensor_nf4(struct tensor tensor, const void *unit) {
    if (!tensor.quantized)
        return (struct nf4){0};
    uint8_t *codes = (uint8_t *)unit + tensor.offset;
    return (struct nf4){codes, (float *)(codes + tensor_elements(tensor) / 2)};
}

struct tensor tensor_rows(struct tensor matrix, struct row_range rows) {
    struct tensor before = matrix;
    before.rows = rows.first;
    matrix.rows = rows.count;
    matrix.offset += tensor_bytes(before);
    matrix.element += tensor_elements(before);
    return matrix;
}

struct tensor tensor_share(struct tensor matrix, int32_t index, int32_t count) {
    int32_t rows = matrix.rows / count;
    return tensor_rows(matrix, (struct row_range){index * rows, rows});
}

const void *tensor_weights(struct tensor tensor, const void *unit) {
    return unit && tensor.rows ? (const char *)unit + tensor.offset : NULL;
}

float *tensor_gradients(struct tensor tensor, float *unit) {
    return unit && tensor.rows ? unit + tensor.element : NULL;
}
