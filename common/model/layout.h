// Where each tensor lies in a model's units. A unit is one flat buffer: the embeddings, one layer,
// or the head. Units differ in size and in their tensors, and layers of one type lie alike.
#pragma once

#include "common/model/shape.h"
#include "common/model/tensor.h"

enum {
    TENSOR_ALIGNMENT = 64, // elements; every tensor starts, and every unit ends, on a multiple
    MAX_UNITS = MAX_LAYERS + 2,
    MAX_ADAPTERS = 16
};

// It is adapted in every layer that has the tensor.
struct adapter_target {
    enum tensor_id tensor;
    enum tensor_part part;
};

struct lora {
    int32_t rank; // 0 for no LoRA
    float alpha;
    int32_t target_count;
    struct adapter_target targets[MAX_ADAPTERS];
};

struct adapter {
    struct adapter_target target;
    struct row_range rows; // of the target's matrix, in this layer
    int32_t matrices;      // that those rows are: each has an `a` of its own
    struct tensor a, b;    // [matrices * rank, inputs] and [rows.count, rank]
};

struct unit_layout {
    int64_t bytes;            // of its weights
    int64_t elements;         // of each of its fp32 arrays
    int64_t decayed_elements; // matrices come first, so weight decay covers a prefix
    struct tensor tensors[TENSOR_COUNT];
    int32_t matrices[TENSOR_COUNT]; // of equal height in each tensor: 1, or one for each expert
    struct row_range parts[PART_COUNT];
    int32_t adapter_count;
    struct adapter adapters[MAX_ADAPTERS];
};

// Unit 0 is the embeddings, units 1 to `layers` are the layers, and the last is the head.
struct layout {
    int32_t units;
    struct unit_layout embedding, types[MAX_LAYER_TYPES], head;
    uint8_t type_of_layer[MAX_LAYERS];

    int32_t adapter_rank; // as stored
    float adapter_scale;
};

// The model's own weights, each tensor in the format `dtype`.
struct layout layout_of_base(const struct model_shape *shape, enum dtype dtype);

// The same with the quantisable tensors in NF4. Their columns must be a multiple of NF4_BLOCK.
struct layout layout_of_quantized(const struct model_shape *shape, enum dtype dtype);

// What trains under LoRA: each layer's adapters and, for a scalar head, its own TENSOR_OUTPUT,
// which takes the place of any in the base. It has as many units as the base, and some are empty.
struct layout layout_of_adapters(const struct model_shape *shape, const struct lora *lora,
                                 enum dtype dtype);

// The adapters' layout, or with a NULL `lora` the base's.
struct layout layout_of(const struct model_shape *shape, const struct lora *lora, enum dtype dtype);

enum unit_kind layout_unit_kind(const struct layout *layout, int32_t unit);
const struct unit_layout *layout_unit(const struct layout *layout, int32_t unit);

// Of all units.
int64_t layout_elements(const struct layout *layout);
int64_t layout_bytes(const struct layout *layout);

// The size of the largest quantised tensor, once it is dequantised; 0 if there is none.
int64_t layout_dequantized_bytes(const struct layout *layout);

// It has no rows if the tensor has no bias in this unit.
struct tensor layout_bias(const struct unit_layout *unit, enum tensor_id id);

// How many of a unit's adapters adapt the tensor.
int32_t layout_adapter_count(const struct unit_layout *unit, enum tensor_id id);

// The outputs of a matrix, or the values of a vector, that make up one part of it.
struct row_range layout_part(const struct unit_layout *unit, enum tensor_id id,
                             enum tensor_part part);

// The tensors of a unit before they are placed. The matrices will lie in the order listed, and then
// the vectors. Checkpoints depend on that order.
struct tensor_list {
    int32_t count;
    struct listed_tensor {
        enum tensor_id id;
        int32_t matrices, rows, columns; // the last two are of one matrix
    } items[TENSOR_COUNT];
    struct row_range parts[PART_COUNT];
};

void tensor_list_add_matrix(struct tensor_list *list, enum tensor_id id, int32_t outputs,
                            int32_t inputs);
void tensor_list_add_stack(struct tensor_list *list, enum tensor_id id, int32_t matrices,
                           int32_t outputs, int32_t inputs);
void tensor_list_add_vector(struct tensor_list *list, enum tensor_id id, int32_t length);
