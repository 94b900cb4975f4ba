// Lays a model's tensors out in units.
#include "common/model/layout.h"

#include <string.h>

#include "common/base/number.h"
#include "common/model/sublayer.h"

void tensor_list_add_matrix(struct tensor_list *list, enum tensor_id id, int32_t outputs,
                            int32_t inputs) {
    tensor_list_add_stack(list, id, 1, outputs, inputs);
}

void tensor_list_add_stack(struct tensor_list *list, enum tensor_id id, int32_t matrices,
                           int32_t outputs, int32_t inputs) {
    list->items[list->count++] = (struct listed_tensor){id, matrices, outputs, inputs};
}

void tensor_list_add_vector(struct tensor_list *list, enum tensor_id id, int32_t length) {
    tensor_list_add_matrix(list, id, 1, length);
}

static void list_norm(struct tensor_list *list, const struct model_shape *shape,
                      enum tensor_id id) {
    tensor_list_add_vector(list, id, shape->hidden);
    if (shape->norm == NORM_LAYER)
        tensor_list_add_vector(list, id + 1, shape->hidden);
}

static int32_t padded_rows(int32_t rows) {
    return (int32_t)round_up(rows, TENSOR_ALIGNMENT);
}

static struct tensor_list list_embedding(const struct model_shape *shape) {
    struct tensor_list list = {0};
    int32_t hidden = shape->hidden, width = shape->embedding_width;
    tensor_list_add_matrix(&list, TENSOR_TOKENS, padded_rows(shape->vocabulary), width);
    if (shape->position == POSITION_LEARNED)
        tensor_list_add_matrix(&list, TENSOR_POSITIONS,
                               shape->max_positions + shape->position_offset, hidden);
    if (width != hidden)
        tensor_list_add_matrix(&list, TENSOR_PROJECT_IN, hidden, width);
    if (shape->embedding_norm)
        list_norm(&list, shape, TENSOR_EMBEDDING_NORM);
    return list;
}

static struct tensor_list list_layer(const struct model_shape *shape,
                                     const struct layer_shape *layer) {
    struct tensor_list list = {0};
    if (!shape->unnormed_inputs) {
        list_norm(&list, shape, TENSOR_MIXER_NORM);
        list_norm(&list, shape, TENSOR_FEED_FORWARD_NORM);
    }
    if (shape->branch_norms) {
        tensor_list_add_vector(&list, TENSOR_MIXER_BRANCH_NORM, shape->hidden);
        tensor_list_add_vector(&list, TENSOR_FEED_FORWARD_BRANCH_NORM, shape->hidden);
    }
    mixer_of(layer)->sublayer.list_tensors(&list, layer, shape->hidden);
    feed_forward_of(layer)->list_tensors(&list, layer, shape->hidden);
    return list;
}

static struct tensor_list list_head(const struct model_shape *shape) {
    struct tensor_list list = {0};
    int32_t width = shape->embedding_width;
    if (width != shape->hidden)
        tensor_list_add_matrix(&list, TENSOR_PROJECT_OUT, width, shape->hidden);
    if (shape->head == HEAD_SCALAR)
        tensor_list_add_matrix(&list, TENSOR_OUTPUT, padded_rows(1), width);
    else if (!shape->tied)
        tensor_list_add_matrix(&list, TENSOR_OUTPUT,
                               padded_rows(shape->vocabulary) / ways_of(shape->logit_ways), width);
    if (shape->final_norm)
        list_norm(&list, shape, TENSOR_FINAL_NORM);
    return list;
}

struct formats {
    enum dtype dtype;
    bool quantized;
};

static struct tensor append(struct unit_layout *unit, int32_t rows, int32_t columns,
                            struct formats formats) {
    struct tensor tensor = {rows,        columns,        formats.dtype,
                            unit->bytes, unit->elements, formats.quantized};
    unit->bytes += round_up(tensor_bytes(tensor), TENSOR_ALIGNMENT * dtype_bytes(formats.dtype));
    unit->elements += round_up(tensor_elements(tensor), TENSOR_ALIGNMENT);
    return tensor;
}

static void place_tensor(struct unit_layout *unit, const struct listed_tensor *listed,
                         struct formats formats) {
    formats.quantized &= tensor_is_quantizable(listed->id);
    unit->tensors[listed->id] =
        append(unit, listed->matrices * listed->rows, listed->columns, formats);
    unit->matrices[listed->id] = listed->matrices;
}

static void place_tensors(struct unit_layout *unit, struct tensor_list list,
                          struct formats formats) {
    const struct listed_tensor *end = list.items + list.count;
    for (const struct listed_tensor *each = list.items; each < end; each++)
        if (tensor_role(each->id) == ROLE_MATRIX)
            place_tensor(unit, each, formats);
    unit->decayed_elements = unit->elements;
    for (const struct listed_tensor *each = list.items; each < end; each++)
        if (tensor_role(each->id) != ROLE_MATRIX)
            place_tensor(unit, each, formats);
    memcpy(unit->parts, list.parts, sizeof unit->parts);
}

static struct layout lay_out_base(const struct model_shape *shape, struct formats formats) {
    struct layout layout = {.units = shape->layers + 2};
    memcpy(layout.type_of_layer, shape->type_of_layer, sizeof layout.type_of_layer);
    place_tensors(&layout.embedding, list_embedding(shape), formats);
    for (int32_t type = 0; type < shape->type_count; type++)
        place_tensors(&layout.types[type], list_layer(shape, &shape->types[type]), formats);
    place_tensors(&layout.head, list_head(shape), formats);
    return layout;
}

struct layout layout_of_base(const struct model_shape *shape, enum dtype dtype) {
    return lay_out_base(shape, (struct formats){.dtype = dtype});
}

struct layout layout_of_quantized(const struct model_shape *shape, enum dtype dtype) {
    return lay_out_base(shape, (struct formats){dtype, .quantized = true});
}

static void place_adapters(struct unit_layout *unit, const struct unit_layout *base,
                           const struct lora *lora, int32_t rank, struct formats formats) {
    for (int32_t i = 0; i < lora->target_count; i++) {
        struct adapter_target target = lora->targets[i];
        struct tensor matrix = base->tensors[target.tensor];
        if (!matrix.rows)
            continue;
        struct adapter *adapter = &unit->adapters[unit->adapter_count++];
        adapter->target = target;
        adapter->rows = layout_part(base, target.tensor, target.part);
        adapter->matrices = base->matrices[target.tensor];
        adapter->a = append(unit, adapter->matrices * rank, matrix.columns, formats);
        adapter->b = append(unit, (int32_t)round_up(adapter->rows.count, 8), rank, formats);
    }
    unit->decayed_elements = unit->elements;
}

struct layout layout_of_adapters(const struct model_shape *shape, const struct lora *lora,
                                 enum dtype dtype) {
    struct formats formats = {.dtype = dtype};
    struct layout base = lay_out_base(shape, formats);
    struct layout layout = {.units = base.units,
                            .adapter_rank = (int32_t)round_up(lora->rank, 8),
                            .adapter_scale = lora->alpha / (float)lora->rank};
    memcpy(layout.type_of_layer, shape->type_of_layer, sizeof layout.type_of_layer);
    for (int32_t type = 0; type < shape->type_count; type++)
        place_adapters(&layout.types[type], &base.types[type], lora, layout.adapter_rank, formats);
    struct tensor_list head = {0};
    if (shape->head == HEAD_SCALAR)
        tensor_list_add_matrix(&head, TENSOR_OUTPUT, padded_rows(1), shape->embedding_width);
    place_tensors(&layout.head, head, formats);
    return layout;
}

struct layout layout_of(const struct model_shape *shape, const struct lora *lora,
                        enum dtype dtype) {
    return lora ? layout_of_adapters(shape, lora, dtype) : layout_of_base(shape, dtype);
}

enum unit_kind layout_unit_kind(const struct layout *layout, int32_t unit) {
    if (unit == 0)
        return UNIT_EMBEDDING;
    return unit < layout->units - 1 ? UNIT_LAYER : UNIT_HEAD;
}

const struct unit_layout *layout_unit(const struct layout *layout, int32_t unit) {
    enum unit_kind kind = layout_unit_kind(layout, unit);
    if (kind == UNIT_LAYER)
        return &layout->types[layout->type_of_layer[unit - 1]];
    return kind == UNIT_EMBEDDING ? &layout->embedding : &layout->head;
}

int64_t layout_elements(const struct layout *layout) {
    int64_t elements = 0;
    for (int32_t unit = 0; unit < layout->units; unit++)
        elements += layout_unit(layout, unit)->elements;
    return elements;
}

int64_t layout_bytes(const struct layout *layout) {
    int64_t bytes = 0;
    for (int32_t unit = 0; unit < layout->units; unit++)
        bytes += layout_unit(layout, unit)->bytes;
    return bytes;
}

int64_t layout_dequantized_bytes(const struct layout *layout) {
    int64_t largest = 0;
    for (int32_t type = 0; type < MAX_LAYER_TYPES; type++)
        for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
            struct tensor tensor = layout->types[type].tensors[id];
            if (tensor.quantized)
                largest = larger(largest, tensor_elements(tensor) * dtype_bytes(tensor.format));
        }
    return largest;
}

struct tensor layout_bias(const struct unit_layout *unit, enum tensor_id id) {
    enum tensor_id next = id + 1;
    if (next < TENSOR_COUNT && tensor_role(next) == ROLE_BIAS)
        return unit->tensors[next];
    return (struct tensor){0};
}

int32_t layout_adapter_count(const struct unit_layout *unit, enum tensor_id id) {
    int32_t count = 0;
    for (int32_t i = 0; i < unit->adapter_count; i++)
        count += unit->adapters[i].target.tensor == id;
    return count;
}

struct row_range layout_part(const struct unit_layout *unit, enum tensor_id id,
                             enum tensor_part part) {
    struct tensor tensor = unit->tensors[id];
    if (part != PART_WHOLE)
        return unit->parts[part];
    return (struct row_range){0, tensor_role(id) == ROLE_MATRIX ? tensor.rows : tensor.columns};
}
