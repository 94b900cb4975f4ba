// Lays a model's tensors out in units.
#include "common/model/layout.h"

#include "common/base/number.h"

enum unit_kind tensor_unit_kind(enum tensor_id tensor) {
    if (tensor < TENSOR_ATTENTION_NORM)
        return UNIT_EMBEDDING;
    return tensor < TENSOR_FINAL_NORM ? UNIT_LAYER : UNIT_HEAD;
}

static struct tensor append(struct layout *layout, enum unit_kind unit, int32_t rows,
                            int32_t columns) {
    struct tensor tensor = {layout->elements[unit], rows, columns};
    layout->elements[unit] += round_up((int64_t)rows * columns, TENSOR_ALIGNMENT);
    return tensor;
}

static void add_matrix(struct layout *layout, enum tensor_id id, bool present, int32_t rows,
                       int32_t columns) {
    if (!present)
        return;
    enum unit_kind unit = tensor_unit_kind(id);
    layout->tensors[id] = append(layout, unit, rows, columns);
    layout->decayed_elements[unit] = layout->elements[unit];
}

static void add_vector(struct layout *layout, enum tensor_id id, bool present, int32_t columns) {
    if (present)
        layout->tensors[id] = append(layout, tensor_unit_kind(id), 1, columns);
}

// A norm's bias follows its weight in `enum tensor_id`.
static void add_norm(struct layout *layout, const struct model_shape *shape, enum tensor_id id,
                     bool present) {
    add_vector(layout, id, present, shape->hidden);
    add_vector(layout, id + 1, present && shape->norm == NORM_LAYER, shape->hidden);
}

static int32_t padded_rows(int32_t rows) {
    return (int32_t)round_up(rows, TENSOR_ALIGNMENT);
}

struct layout layout_of_base(const struct model_shape *shape) {
    struct layout layout = {.units = shape->layers + 2};
    int32_t hidden = shape->hidden, width = shape->embedding_width;
    int32_t qkv = (shape->heads + 2 * shape->kv_heads) * shape->head_size;
    int32_t up = shape->feed_forward * (shape->activation == ACTIVATION_SWIGLU ? 2 : 1);
    bool scalar = shape->head == HEAD_SCALAR;

    add_matrix(&layout, TENSOR_TOKENS, true, padded_rows(shape->vocabulary), width);
    add_matrix(&layout, TENSOR_POSITIONS, shape->position == POSITION_LEARNED,
               shape->max_positions + shape->position_offset, hidden);
    add_matrix(&layout, TENSOR_PROJECT_IN, width != hidden, hidden, width);
    add_norm(&layout, shape, TENSOR_EMBEDDING_NORM, shape->embedding_norm);

    add_matrix(&layout, TENSOR_QKV, true, qkv, hidden);
    add_matrix(&layout, TENSOR_OUT, true, hidden, shape->heads * shape->head_size);
    add_matrix(&layout, TENSOR_UP, true, up, hidden);
    add_matrix(&layout, TENSOR_DOWN, true, hidden, shape->feed_forward);
    add_norm(&layout, shape, TENSOR_ATTENTION_NORM, true);
    add_norm(&layout, shape, TENSOR_MLP_NORM, true);
    add_vector(&layout, TENSOR_QKV_BIAS, shape->qkv_bias, qkv);
    add_vector(&layout, TENSOR_Q_NORM, shape->qk_norm, shape->head_size);
    add_vector(&layout, TENSOR_K_NORM, shape->qk_norm, shape->head_size);
    add_vector(&layout, TENSOR_OUT_BIAS, shape->out_bias, hidden);
    add_vector(&layout, TENSOR_UP_BIAS, shape->mlp_bias, up);
    add_vector(&layout, TENSOR_DOWN_BIAS, shape->mlp_bias, hidden);

    add_matrix(&layout, TENSOR_PROJECT_OUT, width != hidden, width, hidden);
    add_matrix(&layout, TENSOR_OUTPUT, scalar || !shape->tied,
               padded_rows(scalar ? 1 : shape->vocabulary), width);
    add_norm(&layout, shape, TENSOR_FINAL_NORM, shape->final_norm);
    return layout;
}

struct layout layout_of_adapters(const struct model_shape *shape, const struct lora *lora) {
    struct layout base = layout_of_base(shape);
    struct layout layout = {.units = base.units,
                            .adapter_count = lora->target_count,
                            .adapter_scale = lora->alpha / (float)lora->rank};
    int32_t rank = (int32_t)round_up(lora->rank, 8);
    for (int32_t i = 0; i < lora->target_count; i++) {
        struct adapter *adapter = &layout.adapters[i];
        adapter->target = lora->targets[i];
        adapter->a =
            append(&layout, UNIT_LAYER, rank, base.tensors[adapter->target.tensor].columns);
        adapter->b = append(&layout, UNIT_LAYER, adapter->target.rows, rank);
    }
    layout.decayed_elements[UNIT_LAYER] = layout.elements[UNIT_LAYER];
    add_matrix(&layout, TENSOR_OUTPUT, shape->head == HEAD_SCALAR, padded_rows(1),
               shape->embedding_width);
    return layout;
}

enum unit_kind layout_unit_kind(const struct layout *layout, int32_t unit) {
    if (unit == 0)
        return UNIT_EMBEDDING;
    return unit < layout->units - 1 ? UNIT_LAYER : UNIT_HEAD;
}

int64_t layout_unit_elements(const struct layout *layout, int32_t unit) {
    return layout->elements[layout_unit_kind(layout, unit)];
}

int64_t layout_elements(const struct layout *layout) {
    return layout->elements[UNIT_EMBEDDING] + layout->elements[UNIT_LAYER] * (layout->units - 2) +
           layout->elements[UNIT_HEAD];
}
