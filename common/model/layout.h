// Where each tensor lies in a model's units. A unit is one flat buffer: the embeddings, one layer,
// or the head. The same offsets serve weights, gradients and optimizer state.
#pragma once

#include "common/model/shape.h"

enum tensor_id {
    // The embedding unit.
    TENSOR_TOKENS,
    TENSOR_POSITIONS,
    TENSOR_PROJECT_IN,
    TENSOR_EMBEDDING_NORM,
    TENSOR_EMBEDDING_NORM_BIAS,
    // A layer.
    TENSOR_ATTENTION_NORM,
    TENSOR_ATTENTION_NORM_BIAS,
    TENSOR_QKV, // all of q's rows, then k's, then v's
    TENSOR_QKV_BIAS,
    TENSOR_Q_NORM,
    TENSOR_K_NORM,
    TENSOR_OUT,
    TENSOR_OUT_BIAS,
    TENSOR_MLP_NORM,
    TENSOR_MLP_NORM_BIAS,
    TENSOR_UP, // for SwiGLU, the gate's rows and then up's
    TENSOR_UP_BIAS,
    TENSOR_DOWN,
    TENSOR_DOWN_BIAS,
    // The head.
    TENSOR_FINAL_NORM,
    TENSOR_FINAL_NORM_BIAS,
    TENSOR_PROJECT_OUT,
    TENSOR_OUTPUT, // the logits' weights unless they are tied, or the scalar head's one row
    TENSOR_COUNT
};

enum {
    TENSOR_ALIGNMENT = 64, // elements; every tensor starts, and every unit ends, on a multiple
    MAX_ADAPTERS = 7
};

// A matrix is [outputs, inputs], and a vector is one row. A model lacks a tensor that has no rows.
// The sizes are those stored: TOKENS and OUTPUT have zero rows up to a multiple of 64, and an
// adapter has zeros up to a rank that is a multiple of 8. Padding gets no gradient, so it stays 0.
struct tensor {
    int64_t offset; // in elements, from the start of its unit
    int32_t rows, columns;
};

enum unit_kind { UNIT_EMBEDDING, UNIT_LAYER, UNIT_HEAD, UNIT_KINDS };

// Rows [first_row, first_row + rows) of one of a layer's four matrices, which a checkpoint and PEFT
// know as one module.
struct adapter_target {
    enum tensor_id tensor;
    int32_t first_row, rows;
};

struct lora {
    int32_t rank; // 0 for no LoRA
    float alpha;
    int32_t target_count;
    struct adapter_target targets[MAX_ADAPTERS];
};

struct adapter {
    struct adapter_target target;
    struct tensor a, b; // [rank, inputs] and [target.rows, rank]
};

// Unit 0 is the embeddings, units 1 to `layers` are the layers, and the last is the head.
struct layout {
    int32_t units;
    int64_t elements[UNIT_KINDS];
    int64_t decayed_elements[UNIT_KINDS]; // matrices come first, so weight decay covers a prefix
    struct tensor tensors[TENSOR_COUNT];

    int32_t adapter_count; // in each layer
    struct adapter adapters[MAX_ADAPTERS];
    float adapter_scale;
};

// The model's own weights.
struct layout layout_of_base(const struct model_shape *shape);

// What trains under LoRA: each layer's adapters and, for a scalar head, its own TENSOR_OUTPUT,
// which takes the place of any in the base. It has as many units as the base, and some are empty.
struct layout layout_of_adapters(const struct model_shape *shape, const struct lora *lora);

enum unit_kind layout_unit_kind(const struct layout *layout, int32_t unit);
int64_t layout_unit_elements(const struct layout *layout, int32_t unit);
int64_t layout_elements(const struct layout *layout); // of all units
enum unit_kind tensor_unit_kind(enum tensor_id tensor);
