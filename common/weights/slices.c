// Finds each named tensor of a checkpoint in a model's units, and moves values between the two.
#include "common/weights/slices.h"

#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/number.h"

enum { BLOCK_ELEMENTS = 1 << 17 }; // small enough to stay in the cache between two passes

enum tensor_role tensor_role(enum tensor_id tensor) {
    static const enum tensor_role roles[TENSOR_COUNT + 1] = {
        [TENSOR_EMBEDDING_NORM] = ROLE_NORM, [TENSOR_EMBEDDING_NORM_BIAS] = ROLE_BIAS,
        [TENSOR_ATTENTION_NORM] = ROLE_NORM, [TENSOR_ATTENTION_NORM_BIAS] = ROLE_BIAS,
        [TENSOR_MLP_NORM] = ROLE_NORM,       [TENSOR_MLP_NORM_BIAS] = ROLE_BIAS,
        [TENSOR_FINAL_NORM] = ROLE_NORM,     [TENSOR_FINAL_NORM_BIAS] = ROLE_BIAS,
        [TENSOR_Q_NORM] = ROLE_NORM,         [TENSOR_K_NORM] = ROLE_NORM,
        [TENSOR_QKV_BIAS] = ROLE_BIAS,       [TENSOR_OUT_BIAS] = ROLE_BIAS,
        [TENSOR_UP_BIAS] = ROLE_BIAS,        [TENSOR_DOWN_BIAS] = ROLE_BIAS,
    };
    return roles[tensor];
}

bool module_takes_adapter(const struct module *module) {
    return tensor_unit_kind(module->tensor) == UNIT_LAYER &&
           tensor_role(module->tensor) == ROLE_MATRIX;
}

struct adapter_target module_rows(const struct model_shape *shape, const struct module *module) {
    enum tensor_id id = module->tensor;
    struct tensor tensor = layout_of_base(shape).tensors[id];
    int32_t whole = tensor_role(id) == ROLE_MATRIX ? tensor.rows : tensor.columns;
    int32_t queries = shape->heads * shape->head_size, keys = shape->kv_heads * shape->head_size;
    const struct adapter_target parts[] = {
        [PART_WHOLE] = {id, 0, id == TENSOR_TOKENS ? shape->vocabulary : whole},
        [PART_QUERY] = {id, 0, queries},
        [PART_KEY] = {id, queries, keys},
        [PART_VALUE] = {id, queries + keys, keys},
        [PART_GATE] = {id, 0, shape->feed_forward},
        [PART_UP] = {id, shape->feed_forward, shape->feed_forward},
    };
    return parts[module->part];
}

const struct module *module_of_target(const struct model_shape *shape,
                                      const struct adapter_target *target) {
    const struct module *module = architecture_of(shape)->modules;
    for (; module->name; module++)
        if (module->tensor == target->tensor &&
            module_rows(shape, module).first_row == target->first_row)
            break;
    INVARIANT(module->name);
    return module;
}

struct layout slices_layout(const struct model_shape *shape, const struct lora *lora) {
    return lora ? layout_of_adapters(shape, lora) : layout_of_base(shape);
}

// The unit that is being listed.
struct listing {
    const struct model_shape *shape;
    struct layout layout;
    char prefix[32]; // of its modules' names
    struct slices *slices;
};

// Adds `part`'s rows of `tensor`, which is module `name`'s parameter.
static struct slice *add_slice(struct listing *listing, const char *name, const char *parameter,
                               struct tensor tensor, struct adapter_target part) {
    INVARIANT(listing->slices->count < MAX_SLICES);
    struct slice *slice = &listing->slices->items[listing->slices->count++];
    bool is_vector = tensor_role(part.tensor) != ROLE_MATRIX;
    int32_t columns = is_vector ? 1 : tensor.columns;
    *slice = (struct slice){.tensor = part.tensor,
                            .is_vector = is_vector,
                            .rows = part.rows,
                            .columns = columns,
                            .offset = tensor.offset + (int64_t)part.first_row * columns,
                            .stride = columns};
    snprintf(slice->name, sizeof slice->name, "%s%s%s", listing->prefix, name, parameter);
    return slice;
}

static int32_t interleaved_rows(const struct listing *listing, const struct module *module) {
    return module->order == ORDER_BY_HEAD ? listing->shape->head_size : 0;
}

static void add_module(struct listing *listing, const struct module *module) {
    const struct tensor *tensors = listing->layout.tensors;
    struct adapter_target part = module_rows(listing->shape, module);
    struct slice *weight = add_slice(listing, module->name, ".weight", tensors[part.tensor], part);
    weight->transposed = module->order == ORDER_TRANSPOSED;
    weight->head_size = interleaved_rows(listing, module);

    part.tensor++; // a bias follows its weight in `enum tensor_id`
    if (tensor_role(part.tensor) == ROLE_BIAS && tensors[part.tensor].rows) {
        struct slice *bias = add_slice(listing, module->name, ".bias", tensors[part.tensor], part);
        bias->head_size = weight->head_size;
    }
}

static void add_adapter(struct listing *listing, const struct adapter *adapter, int32_t rank) {
    const struct module *module = module_of_target(listing->shape, &adapter->target);
    add_slice(listing, module->name, ".lora_A.weight", adapter->a,
              (struct adapter_target){module->tensor, 0, rank});
    struct slice *b = add_slice(listing, module->name, ".lora_B.weight", adapter->b,
                                (struct adapter_target){module->tensor, 0, adapter->target.rows});
    b->columns = rank;
    b->head_size = interleaved_rows(listing, module);
}

static int compare_offsets(const void *left, const void *right) {
    const struct slice *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

void slices_of_unit(const struct model_shape *shape, const struct lora *lora, int32_t unit,
                    struct slices *slices) {
    const struct architecture *architecture = architecture_of(shape);
    struct listing listing = {shape, slices_layout(shape, lora), "", slices};
    const struct layout *layout = &listing.layout;
    enum unit_kind kind = layout_unit_kind(layout, unit);
    if (kind == UNIT_LAYER)
        snprintf(listing.prefix, sizeof listing.prefix, "%s%d.", architecture->layer_prefix,
                 unit - 1);

    slices->count = 0;
    for (const struct module *module = architecture->modules; module->name; module++)
        if (tensor_unit_kind(module->tensor) == kind && layout->tensors[module->tensor].rows)
            add_module(&listing, module);
    for (int32_t i = 0; lora && kind == UNIT_LAYER && i < layout->adapter_count; i++)
        add_adapter(&listing, &layout->adapters[i], lora->rank);
    if (kind == UNIT_HEAD && layout->tensors[TENSOR_OUTPUT].rows) {
        bool scalar = shape->head == HEAD_SCALAR;
        add_slice(&listing, scalar ? SCALAR_HEAD_NAME : LOGITS_HEAD_NAME, "",
                  layout->tensors[TENSOR_OUTPUT],
                  (struct adapter_target){TENSOR_OUTPUT, 0, scalar ? 1 : shape->vocabulary});
    }
    qsort(slices->items, slices->count, sizeof slices->items[0], compare_offsets);
}

struct slice_form slice_form(const struct slice *slice) {
    int64_t length = slice->transposed ? slice->rows : slice->columns;
    return (struct slice_form){
        .lines = slice->transposed ? slice->columns : slice->rows,
        .length = length,
        .block_lines = divide_up(BLOCK_ELEMENTS, length),
        .verbatim = !slice->transposed && !slice->head_size && slice->stride == slice->columns,
    };
}

// Where in the unit the file's row `row` starts.
static int64_t row_offset(const struct slice *slice, int64_t row) {
    if (slice->head_size) {
        int64_t run = row / slice->head_size;
        row = run % 3 * (slice->rows / 3) + run / 3 * slice->head_size + row % slice->head_size;
    }
    return slice->offset + row * slice->stride;
}

// Strides are in elements.
static void copy_run(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                     int64_t count, enum dtype dtype) {
    if (to_stride == 1 && from_stride == 1)
        memcpy(to, from, count * dtype_bytes(dtype));
    else if (dtype == DTYPE_FP32)
        for (int64_t i = 0; i < count; i++)
            memcpy(to + 4 * i * to_stride, from + 4 * i * from_stride, 4);
    else
        for (int64_t i = 0; i < count; i++)
            memcpy(to + 2 * i * to_stride, from + 2 * i * from_stride, 2);
}

// Either way round, it walks the unit along its rows.
static void copy_lines(const struct slice *slice, int64_t first, int64_t count, enum dtype dtype,
                       char *to, const char *from, bool to_unit) {
    bool transposed = slice->transposed;
    int64_t bytes = dtype_bytes(dtype), runs = transposed ? slice->rows : count;
    int64_t length = transposed ? count : slice->columns, stride = transposed ? slice->rows : 1;
    for (int64_t run = 0; run < runs; run++) {
        int64_t in_unit =
            transposed ? row_offset(slice, run) + first : row_offset(slice, first + run);
        int64_t in_block = transposed ? run : run * slice->columns;
        if (to_unit)
            copy_run(to + in_unit * bytes, 1, from + in_block * bytes, stride, length, dtype);
        else
            copy_run(to + in_block * bytes, stride, from + in_unit * bytes, 1, length, dtype);
    }
}

void slice_place(const struct slice *slice, int64_t first, int64_t count, enum dtype dtype,
                 void *unit, const void *block) {
    copy_lines(slice, first, count, dtype, unit, block, true);
}

void slice_extract(const struct slice *slice, int64_t first, int64_t count, enum dtype dtype,
                   void *block, const void *unit) {
    copy_lines(slice, first, count, dtype, block, unit, false);
}
