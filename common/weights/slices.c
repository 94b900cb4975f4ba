// Finds each named tensor of a checkpoint in a model's units, and moves values between the two.
#include "common/weights/slices.h"

#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/number.h"
#include "common/base/text.h"

enum { BLOCK_ELEMENTS = 1 << 17 }; // small enough to stay in the cache between two passes

bool module_takes_adapter(const struct module *module) {
    bool linear = module->kind == MODULE_WEIGHT || module->kind == MODULE_STACKED_EXPERTS;
    return linear && tensor_unit_kind(module->tensor) == UNIT_LAYER &&
           tensor_role(module->tensor) == ROLE_MATRIX;
}

struct adapter_target module_target(const struct module *module) {
    return (struct adapter_target){module->tensor, module->part};
}

const struct module *module_of_target(const struct model_shape *shape,
                                      const struct adapter_target *target) {
    const struct module *module = architecture_of(shape)->modules;
    while (module->name && (module->tensor != target->tensor || module->part != target->part))
        module++;
    INVARIANT(module->name);
    return module;
}

struct tensor slice_tensor(const struct slice *slice, const struct unit_layout *unit) {
    if (slice->kind == SLICE_OF_TENSOR)
        return unit->tensors[slice->tensor];
    const struct adapter *adapter = &unit->adapters[slice->adapter];
    return slice->kind == SLICE_OF_LORA_A ? adapter->a : adapter->b;
}

int64_t slice_offset(const struct slice *slice, const struct unit_layout *unit) {
    struct tensor tensor = slice_tensor(slice, unit);
    return tensor.offset + slice->first * dtype_bytes(tensor.format);
}

int slice_module_length(const struct slice *slice) {
    return (int)(strrchr(slice->name, '.') - slice->name);
}

static const char *module_prefix(const struct model_shape *shape, const struct slice *slice) {
    if (slice->module == MODULE_HEAD)
        return "";
    return shape->wrapper ? WRAPPED_PREFIX : architecture_of(shape)->prefix;
}

char *slice_module_path(const struct model_shape *shape, const struct slice *slice) {
    return text_format("%s%.*s", module_prefix(shape, slice), slice_module_length(slice),
                       slice->name);
}

// A classifier has its base model's own names, whatever the language model's files have.
char *slice_stored_name(const struct model_shape *shape, const struct slice *slice,
                        bool in_adapter) {
    const struct wrapper *wrapper = wrapper_of(shape);
    const char *prefix = module_prefix(shape, slice);
    if (wrapper && !in_adapter && shape->head == HEAD_LOGITS)
        prefix =
            slice->module == MODULE_HEAD ? wrapper->stored_head_prefix : wrapper->stored_prefix;
    return text_format("%s%s%s", in_adapter ? ADAPTER_PREFIX : "", prefix, slice->name);
}

// The unit that is being listed.
struct listing {
    const struct model_shape *shape;
    const struct layer_shape *layer; // NULL unless the unit is one
    const struct unit_layout *layout;
    char prefix[32]; // of its modules' names
    struct slices slices;
};

// Completes `slice`, which says only what tensor it is of, as those rows of that tensor. It is
// module `name`'s parameter. The result lasts until the next one is added.
static struct slice *add_slice(struct listing *listing, struct slice slice, struct row_range rows,
                               const char *name, const char *parameter) {
    struct tensor tensor = slice_tensor(&slice, listing->layout);
    bool is_vector = tensor_role(slice.tensor) != ROLE_MATRIX;
    slice.rows = rows.count;
    slice.columns = is_vector ? 1 : tensor.columns;
    slice.stride = slice.columns;
    slice.first = (int64_t)rows.first * slice.columns;
    slice.dimensions = is_vector ? 1 : 2;
    slice.sizes[0] = slice.transposed ? slice.columns : slice.rows;
    slice.sizes[1] = slice.transposed ? slice.rows : slice.columns;
    snprintf(slice.name, sizeof slice.name, "%s%s%s", listing->prefix, name, parameter);
    ARRAY_PUSH(&listing->slices, slice);
    return &listing->slices.items[listing->slices.count - 1];
}

// The same values in the same order, with the first axis as `count` parts of equal length.
static void split_first_axis(struct slice *slice, int64_t count) {
    slice->dimensions = 3;
    slice->sizes[2] = slice->sizes[1];
    slice->sizes[1] = slice->sizes[0] / count;
    slice->sizes[0] = count;
}

static int32_t interleaved_rows(const struct listing *listing, const struct module *module) {
    return listing->layer && module->order == ORDER_BY_HEAD ? listing->layer->attention.head_size
                                                            : 0;
}

void expert_module_name(char name[SLICE_NAME_BYTES], const struct module *module, int32_t expert) {
    const char *star = strchr(module->name, '*');
    snprintf(name, SLICE_NAME_BYTES, "%.*s%d%s", (int)(star - module->name), module->name, expert,
             star + 1);
}

static void add_each_expert(struct listing *listing, const struct module *module,
                            struct slice weight) {
    int32_t experts = listing->layout->matrices[module->tensor];
    int32_t stride = listing->layout->tensors[module->tensor].rows / experts;
    struct row_range rows = {0, stride};
    if (module->part != PART_WHOLE)
        rows = listing->layout->parts[module->part];
    for (int32_t expert = 0; expert < experts; expert++, rows.first += stride) {
        char name[SLICE_NAME_BYTES];
        expert_module_name(name, module, expert);
        add_slice(listing, weight, rows, name, ".weight");
    }
}

static void add_weight_and_bias(struct listing *listing, const struct module *module,
                                struct slice weight, struct row_range rows) {
    add_slice(listing, weight, rows, module->name, ".weight");
    if (layout_bias(listing->layout, weight.tensor).rows) {
        struct slice bias = {
            .tensor = weight.tensor + 1, .module = weight.module, .head_size = weight.head_size};
        add_slice(listing, bias, rows, module->name, ".bias");
    }
}

static void add_module(struct listing *listing, const struct module *module) {
    const struct model_shape *shape = listing->shape;
    struct row_range rows = layout_part(listing->layout, module->tensor, module->part);
    if (module->tensor == TENSOR_TOKENS)
        rows.count = shape->vocabulary;
    struct slice weight = {.tensor = module->tensor,
                           .module = (int32_t)(module - architecture_of(shape)->modules),
                           .transposed = module->order == ORDER_TRANSPOSED,
                           .head_size = interleaved_rows(listing, module)};
    switch (module->kind) {
    case MODULE_WEIGHT:
        add_weight_and_bias(listing, module, weight, rows);
        break;
    case MODULE_PARAMETER:
        add_slice(listing, weight, rows, module->name, "");
        break;
    case MODULE_CONVOLUTION: {
        struct slice *added = add_slice(listing, weight, rows, module->name, ".weight");
        split_first_axis(added, added->sizes[0]);
        break;
    }
    case MODULE_STACKED_EXPERTS:
        if (shape->stacked_experts)
            split_first_axis(add_slice(listing, weight, rows, module->name, ""),
                             listing->layout->matrices[module->tensor]);
        break;
    case MODULE_EACH_EXPERT:
        if (!shape->stacked_experts)
            add_each_expert(listing, module, weight);
        break;
    }
}

void experts_adapter_name(char name[SLICE_NAME_BYTES], const struct module *module, bool inner) {
    int owner = (int)(strrchr(module->name, '.') - module->name);
    snprintf(name, SLICE_NAME_BYTES, "%.*s%s", owner, module->name, inner ? ".base_layer" : "");
}

static void add_experts_adapter(struct listing *listing, const struct module *module,
                                int32_t number, int32_t rank) {
    const struct unit_layout *layout = listing->layout;
    const struct adapter *adapter = &layout->adapters[number];
    char name[SLICE_NAME_BYTES];
    experts_adapter_name(name, module,
                         module->tensor == TENSOR_EXPERTS_UP &&
                             layout_adapter_count(layout, TENSOR_EXPERTS_DOWN));
    struct slice slice = {.kind = SLICE_OF_LORA_A,
                          .tensor = module->tensor,
                          .adapter = number,
                          .experts = adapter->matrices,
                          .stored_rank = adapter->b.columns};
    add_slice(listing, slice, (struct row_range){0, slice.experts * rank}, name, ".lora_A.weight");
    slice.kind = SLICE_OF_LORA_B;
    struct row_range outputs = {0, adapter->rows.count / slice.experts};
    struct slice *added = add_slice(listing, slice, outputs, name, ".lora_B.weight");
    added->columns = slice.experts * rank;
    added->sizes[1] = added->columns;
}

// Module `name` has those `outputs` of adapter `number`, and those `ranks` of its matrix `matrix`.
static void add_a_and_b(struct listing *listing, int32_t number, const char *name, int32_t matrix,
                        struct row_range ranks, struct row_range outputs) {
    const struct adapter *adapter = &listing->layout->adapters[number];
    struct slice slice = {
        .kind = SLICE_OF_LORA_A, .tensor = adapter->target.tensor, .adapter = number};
    struct row_range rows = {matrix * adapter->b.columns + ranks.first, ranks.count};
    add_slice(listing, slice, rows, name, ".lora_A.weight");
    slice.kind = SLICE_OF_LORA_B;
    slice.head_size = interleaved_rows(listing, module_of_target(listing->shape, &adapter->target));
    struct slice *added = add_slice(listing, slice, outputs, name, ".lora_B.weight");
    added->first += ranks.first;
    added->columns = ranks.count;
    added->sizes[1] = ranks.count;
}

// As PEFT fuses them, gate_proj and up_proj each have half of the rank and half of the outputs.
static void add_adapter_of_each_expert(struct listing *listing, const struct module *module,
                                       int32_t number, int32_t rank) {
    const struct adapter *adapter = &listing->layout->adapters[number];
    int32_t stride = adapter->rows.count / adapter->matrices, half = module->part == PART_EXPERT_UP;
    int32_t outputs = module->part == PART_WHOLE ? stride : stride / 2;
    for (int32_t expert = 0; expert < adapter->matrices; expert++) {
        char name[SLICE_NAME_BYTES];
        expert_module_name(name, module, expert);
        add_a_and_b(listing, number, name, expert, (struct row_range){half * rank, rank},
                    (struct row_range){expert * stride + half * outputs, outputs});
    }
}

static void add_adapter(struct listing *listing, int32_t number, const struct lora *lora,
                        struct adapter_form form) {
    const struct adapter *adapter = &listing->layout->adapters[number];
    const struct module *module = module_of_target(listing->shape, &adapter->target);
    int32_t rank = text_ends_with(module->name, ".gate_up_proj") ? lora->rank : form.rank;
    if (module->kind != MODULE_STACKED_EXPERTS)
        add_a_and_b(listing, number, module->name, 0, (struct row_range){0, rank},
                    (struct row_range){0, adapter->rows.count});
    else if (!form.each_expert)
        add_experts_adapter(listing, module, number, rank);
    else
        for (const struct module *each = architecture_of(listing->shape)->modules; each->name;
             each++)
            if (each->kind == MODULE_EACH_EXPERT && each->tensor == module->tensor)
                add_adapter_of_each_expert(listing, each, number, form.rank);
}

static int compare_offsets(const void *one, const void *other, void *unit) {
    int64_t first = slice_offset(one, unit), second = slice_offset(other, unit);
    return (first > second) - (first < second);
}

struct slices slices_of_unit(const struct model_shape *shape, const struct lora *lora,
                             int32_t unit) {
    return slices_in_form(shape, lora, (struct adapter_form){.rank = lora ? lora->rank : 0}, unit);
}

struct slices slices_in_form(const struct model_shape *shape, const struct lora *lora,
                             struct adapter_form form, int32_t unit) {
    const struct architecture *architecture = architecture_of(shape);
    struct layout layout = layout_of(shape, lora, DTYPE_FP32);
    struct listing listing = {.shape = shape, .layout = layout_unit(&layout, unit)};
    if (layout_unit_kind(&layout, unit) == UNIT_LAYER) {
        listing.layer = shape_of_layer(shape, unit - 1);
        snprintf(listing.prefix, sizeof listing.prefix, "%s%d.", architecture->layer_prefix,
                 unit - 1);
    }

    for (const struct module *module = architecture->modules; module->name; module++)
        if (listing.layout->tensors[module->tensor].rows)
            add_module(&listing, module);
    for (int32_t i = 0; lora && i < listing.layout->adapter_count; i++)
        add_adapter(&listing, i, lora, form);
    if (listing.layout->tensors[TENSOR_OUTPUT].rows) {
        bool scalar = shape->head == HEAD_SCALAR;
        add_slice(&listing, (struct slice){.tensor = TENSOR_OUTPUT, .module = MODULE_HEAD},
                  (struct row_range){0, scalar ? 1 : shape->vocabulary},
                  scalar ? SCALAR_HEAD_NAME : LOGITS_HEAD_NAME, "");
    }
    if (listing.slices.count)
        qsort_r(listing.slices.items, listing.slices.count, sizeof(struct slice), compare_offsets,
                (void *)listing.layout);
    return listing.slices;
}

struct slice_form slice_form(const struct slice *slice) {
    int64_t length = slice->transposed ? slice->rows : slice->columns;
    return (struct slice_form){
        .lines = slice->transposed ? slice->columns : slice->rows,
        .length = length,
        .block_lines = divide_up(BLOCK_ELEMENTS, length),
        .verbatim = !slice->transposed && !slice->head_size && !slice->experts &&
                    slice->stride == slice->columns,
    };
}

// Where the file's row `row` starts in the unit, in elements from the start of the slice.
static int64_t row_offset(const struct slice *slice, int64_t row) {
    if (slice->head_size) {
        int64_t run = row / slice->head_size;
        row = run % 3 * (slice->rows / 3) + run / 3 * slice->head_size + row % slice->head_size;
    }
    return row * slice->stride;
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

// Where the file's element of an experts' adapter is in the unit.
static int64_t expert_offset(const struct slice *slice, int64_t row, int64_t column) {
    int64_t experts = slice->experts, rank = slice->rows / experts;
    if (slice->kind == SLICE_OF_LORA_A)
        return (row / rank * slice->stored_rank + row % rank) * slice->columns + column;
    return (column % experts * slice->rows + row) * slice->stored_rank + column / experts;
}

// A run is as much of a line as is evenly spaced in the unit.
static void copy_expert_lines(const struct slice *slice, int64_t first, int64_t count,
                              enum dtype dtype, char *to, const char *from, bool to_unit) {
    bool is_a = slice->kind == SLICE_OF_LORA_A;
    int64_t bytes = dtype_bytes(dtype), length = slice_form(slice).length;
    int64_t run = is_a ? length : slice->experts;
    int64_t stride = is_a ? 1 : (int64_t)slice->rows * slice->stored_rank;
    if (slice->transposed)
        run = 1;
    for (int64_t in_block = 0; in_block < count * length; in_block += run) {
        int64_t line = first + in_block / length, along = in_block % length;
        int64_t in_unit = slice->transposed ? expert_offset(slice, along, line)
                                            : expert_offset(slice, line, along);
        if (to_unit)
            copy_run(to + in_unit * bytes, stride, from + in_block * bytes, 1, run, dtype);
        else
            copy_run(to + in_block * bytes, 1, from + in_unit * bytes, stride, run, dtype);
    }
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
                 void *values, const void *block) {
    (slice->experts ? copy_expert_lines : copy_lines)(slice, first, count, dtype, values, block,
                                                      true);
}

void slice_extract(const struct slice *slice, int64_t first, int64_t count, enum dtype dtype,
                   void *block, const void *values) {
    (slice->experts ? copy_expert_lines : copy_lines)(slice, first, count, dtype, block, values,
                                                      false);
}
