// The named tensors of a checkpoint, as slices of a model's units.
#pragma once

#include "common/base/memory.h"
#include "common/weights/architecture_table.h"

#define LOGITS_HEAD_NAME "lm_head.weight"
#define SCALAR_HEAD_NAME "score.weight"
#define ADAPTER_PREFIX "base_model.model."

enum { SLICE_NAME_BYTES = 96, MAX_SLICE_DIMENSIONS = 3 };

// Bit m stands for the architecture's module m, in every layer that has it.
typedef uint64_t module_set;
enum { MODULE_HEAD = 63 };

static inline module_set module_bit(int32_t module) {
    return (module_set)1 << module;
}

enum slice_kind { SLICE_OF_TENSOR, SLICE_OF_LORA_A, SLICE_OF_LORA_B };

// A vector of n values is n rows of one column, so a bias is sliced and ordered as its matrix is.
// A slice is counted in elements, so it holds for a layout in any format.
struct slice {
    char name[SLICE_NAME_BYTES]; // without ADAPTER_PREFIX and the architecture's prefix
    enum slice_kind kind;
    int32_t module; // of a tensor's slice: a place in the architecture's list, or MODULE_HEAD
    enum tensor_id tensor; // for an adapter, the one that it adapts
    int32_t adapter;       // and its number in the unit
    int32_t rows, columns; // in the unit, without padding
    int64_t first;         // its first element, within its tensor
    int32_t stride;        // from one row to the next there
    bool transposed;       // the file has [columns, rows]
    int32_t head_size;     // unless 0, the file's rows run [head][q, k, v][head_size]
    // Unless 0, an adapter of that many experts. `rows` and `columns` are then the file's, which
    // are [expert][rank] by inputs for A, and outputs by [rank][expert] for B.
    int32_t experts, stored_rank;
    int32_t dimensions; // of the file's tensor
    int64_t sizes[MAX_SLICE_DIMENSIONS];
};

struct slices {
    struct slice *items; // in the order in which they lie
    size_t count, capacity;
};

// `lora` chooses layout_of_adapters, and NULL layout_of_base. The caller frees the array.
struct slices slices_of_unit(const struct model_shape *shape, const struct lora *lora,
                             int32_t unit);

// How an adapter's files hold it. With a lower rank than the LoRA's they leave the rest of each
// matrix zero, which changes no result and gets no gradient.
struct adapter_form {
    int32_t rank;     // of every module but one named gate_up_proj, which has the LoRA's
    bool each_expert; // each expert's gate_proj, up_proj and down_proj has an adapter of its own
};

// The same for such files. Unless they have the LoRA's rank, they are only read.
struct slices slices_in_form(const struct model_shape *shape, const struct lora *lora,
                             struct adapter_form form, int32_t unit);

// The tensor that a slice is part of, and the slice's offset in bytes from the start of the unit.
struct tensor slice_tensor(const struct slice *slice, const struct unit_layout *unit);
int64_t slice_offset(const struct slice *slice, const struct unit_layout *unit);

// The length of a tensor's slice's name without its last part, such as ".weight".
int slice_module_length(const struct slice *slice);
// That module's name within the PyTorch model. The caller frees it.
char *slice_module_path(const struct model_shape *shape, const struct slice *slice);
// The slice's name in a model's files, or in an adapter's. The caller frees it.
char *slice_stored_name(const struct model_shape *shape, const struct slice *slice,
                        bool in_adapter);

bool module_takes_adapter(const struct module *module);
struct adapter_target module_target(const struct module *module);
const struct module *module_of_target(const struct model_shape *shape,
                                      const struct adapter_target *target);

// The name of a MODULE_EACH_EXPERT for one expert.
void expert_module_name(char name[SLICE_NAME_BYTES], const struct module *module, int32_t expert);

// PEFT wraps the module that owns the experts once for each adapted parameter, and names an adapter
// after its wrapper. Where there are two, gate_up_proj's is the `inner`.
void experts_adapter_name(char name[SLICE_NAME_BYTES], const struct module *module, bool inner);

// A file holds a slice as `lines` runs of `length` values, which are moved `block_lines` at a time.
struct slice_form {
    int64_t lines, length, block_lines;
    bool verbatim; // the unit has the same values in the same order, from the slice's offset on
};
struct slice_form slice_form(const struct slice *slice);

// Copy lines [first, first + count) between a slice in a unit, which starts at `values`, and a
// block that has them as the file does.
void slice_place(const struct slice *slice, int64_t first, int64_t count, enum dtype dtype,
                 void *values, const void *block);
void slice_extract(const struct slice *slice, int64_t first, int64_t count, enum dtype dtype,
                   void *block, const void *values);
