// The tensors that a model can have, and how one is stored.
#pragma once

#include <stdbool.h>

#include "common/backend/operations/nf4.h"
#include "common/base/dtype.h"

// A bias follows its weight. These numbers key the random starting values, so new ones go last.
enum tensor_id {
    // The embedding unit.
    TENSOR_TOKENS,
    TENSOR_POSITIONS,
    TENSOR_PROJECT_IN,
    TENSOR_EMBEDDING_NORM,
    TENSOR_EMBEDDING_NORM_BIAS,
    // A layer.
    TENSOR_MIXER_NORM,
    TENSOR_MIXER_NORM_BIAS,
    TENSOR_QKV, // all of q's rows, then k's, then v's
    TENSOR_QKV_BIAS,
    TENSOR_Q_NORM,
    TENSOR_K_NORM,
    TENSOR_OUT,
    TENSOR_OUT_BIAS,
    TENSOR_FEED_FORWARD_NORM,
    TENSOR_FEED_FORWARD_NORM_BIAS,
    TENSOR_UP, // for SwiGLU, the gate's rows and then up's
    TENSOR_UP_BIAS,
    TENSOR_DOWN,
    TENSOR_DOWN_BIAS,
    // The head.
    TENSOR_FINAL_NORM,
    TENSOR_FINAL_NORM_BIAS,
    TENSOR_PROJECT_OUT,
    TENSOR_OUTPUT, // the logits' weights unless they are tied, or the scalar head's one row
    // A layer with experts. Each expert's rows follow the last one's.
    TENSOR_ROUTER, // a row for each expert, one for a shared expert's gate, and unused ones up to
                   // 8s
    TENSOR_EXPERTS_UP,
    TENSOR_EXPERTS_DOWN,
    // A layer with `branch_norms`.
    TENSOR_MIXER_BRANCH_NORM,
    TENSOR_FEED_FORWARD_BRANCH_NORM,
    // A layer with Gated DeltaNet.
    TENSOR_DELTA_IN, // its rows are as `struct delta_columns` says
    TENSOR_DELTA_TAPS,
    TENSOR_DELTA_LOG_RATES,
    TENSOR_DELTA_STEP_BIASES,
    TENSOR_DELTA_NORM,
    TENSOR_DELTA_OUT,
    TENSOR_COUNT
};

enum unit_kind { UNIT_EMBEDDING, UNIT_LAYER, UNIT_HEAD };
enum tensor_role { ROLE_MATRIX, ROLE_NORM, ROLE_BIAS, ROLE_OTHER_VECTOR };

enum unit_kind tensor_unit_kind(enum tensor_id id);
enum tensor_role tensor_role(enum tensor_id id);
// Whether a quantised model has it in NF4: the matrices of a layer's linear maps and experts.
bool tensor_is_quantizable(enum tensor_id id);

// The rows of a fused matrix that transformers and PEFT know as one module.
enum tensor_part {
    PART_WHOLE,
    PART_QUERY,
    PART_KEY,
    PART_VALUE,
    PART_GATE,
    PART_UP,
    PART_ROUTER,
    PART_SHARED_GATE,
    PART_EXPERT_GATE, // within each expert's rows
    PART_EXPERT_UP,
    PART_DELTA_QKV,
    PART_DELTA_Z,
    PART_DELTA_B,
    PART_DELTA_A,
    PART_COUNT
};

struct row_range {
    int32_t first, count;
};

// A matrix is [outputs, inputs], and a vector is one row. A unit lacks a tensor that has no rows.
// The sizes are those stored: TOKENS and OUTPUT have zero rows up to a multiple of 64, and an
// adapter has zeros up to a rank and outputs that are multiples of 8. Padding gets no gradient, so
// it stays 0.
struct tensor {
    int32_t rows, columns;
    enum dtype format;
    int64_t offset;  // in bytes, from the start of its unit's weights
    int64_t element; // its first, in the unit's fp32 arrays: gradients, optimizer, checkpoints
    bool quantized;  // it lies as NF4's codes and then their scales, and is used in `format`
};

static inline int64_t tensor_elements(struct tensor tensor) {
    return (int64_t)tensor.rows * tensor.columns;
}

// Every size and offset of weights follows from this.
int64_t tensor_bytes(struct tensor tensor);

// Some rows of a matrix that is not quantised, as a matrix of their own.
struct tensor tensor_rows(struct tensor matrix, struct row_range rows);
// One of `count` equal runs of its rows, such as one expert's.
struct tensor tensor_share(struct tensor matrix, int32_t index, int32_t count);

// Both give NULL for a tensor that is absent, or in a unit that is NULL.
const void *tensor_weights(struct tensor tensor, const void *unit);
float *tensor_gradients(struct tensor tensor, float *unit);

// All zeros unless the tensor is quantised.
struct nf4 tensor_nf4(struct tensor tensor, const void *unit);
