// Matches a folder's tensors to a model's slices by name, and reads units from them.
#include "common/weights/reader.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/number.h"
#include "common/base/text.h"
#include "common/weights/adapter.h"
#include "common/weights/replacements.h"

#define MERGE_FIRST "merge the adapter with PEFT first"

// transformers', DeepSpeed-Chat's and OpenRLHF's.
static const struct {
    const char *weight, *bias;
} scalar_heads[] = {
    {SCALAR_HEAD_NAME, "score.bias"},
    {"v_head.weight", "v_head.bias"},
    {"value_head.weight", "value_head.bias"},
};

struct unit_source {
    struct slices slices;
    const struct stored_tensor **tensors; // for each slice; NULL for a missing scalar head
};

struct weights_reader {
    struct catalog catalog;
    int32_t unit_count;
    struct unit_source *units;
    bool has_scalar_head;
    bool is_adapter, stacked_experts;
    const struct stored_tensor *embedding, *logits_head; // a model's own; either may be NULL

    struct replacements replacements; // an adapter's
    struct weights_reader *adapter;   // whose replacements a model is read with, or NULL
};

// A reader while it is opened.
struct matching {
    struct model_shape *shape; // a copy, with the form of experts that the files have
    const struct lora *lora;
    struct adapter_form form;
    struct weights_reader *reader;
    struct tensor_index index;
};

static void print_sizes(struct buffer *text, const int64_t *sizes, int32_t dimensions) {
    buffer_printf(text, "[");
    for (int32_t i = 0; i < dimensions; i++)
        buffer_printf(text, "%s%" PRId64, i ? ", " : "", sizes[i]);
    buffer_printf(text, "]");
}

static bool check_tensor(const struct stored_tensor *tensor, const struct slice *slice,
                         struct error *error) {
    if (tensor->dtype == DTYPE_COUNT)
        return error_set(error, "%s has the type %s, and Baton reads fp32, bf16 and fp16",
                         tensor->name, tensor->type_name);
    if (tensor->dimensions != slice->dimensions ||
        memcmp(tensor->sizes, slice->sizes, slice->dimensions * sizeof slice->sizes[0]) != 0) {
        struct buffer found = {0}, wanted = {0};
        print_sizes(&found, tensor->sizes, tensor->dimensions);
        print_sizes(&wanted, slice->sizes, slice->dimensions);
        error_set(error, "%s has the shape %s, and the configuration calls for %s", tensor->name,
                  found.data, wanted.data);
        buffer_free(&found);
        buffer_free(&wanted);
        return false;
    }
    return tensor->order != STORED_SCATTERED ||
           error_set(error, "%s was saved as a view with gaps, which Baton does not read",
                     tensor->name);
}

// Under a language model's shape the head is only noted, and not read.
static bool claim_scalar_head(struct matching *matching, const struct stored_tensor **head,
                              struct error *error) {
    *head = NULL;
    for (size_t i = 0; !*head && i < COUNT_OF(scalar_heads); i++) {
        *head = tensor_index_claim(&matching->index, scalar_heads[i].weight);
        if (tensor_index_claim(&matching->index, scalar_heads[i].bias) &&
            matching->shape->head == HEAD_SCALAR)
            return error_set(error, "the weights hold %s, and Baton's scalar head has no bias",
                             scalar_heads[i].bias);
    }
    return true;
}

// Of two tied matrices a file needs only one, and that is also so if an adapter has untied them.
static const struct stored_tensor *claim_slice(struct matching *matching,
                                               const struct slice *slice) {
    struct weights_reader *reader = matching->reader;
    const struct stored_tensor *own = tensor_index_claim(&matching->index, slice->name);
    bool may_share = matching->shape->tied || reader->adapter;
    if (slice->tensor == TENSOR_TOKENS) {
        reader->logits_head = tensor_index_find(&matching->index, LOGITS_HEAD_NAME);
        own = reader->embedding = own || !may_share ? own : reader->logits_head;
    } else if (slice->tensor == TENSOR_OUTPUT && !own && may_share) {
        own = reader->embedding;
    }
    const struct stored_tensor *replacement =
        reader->adapter ? replacements_find(&reader->adapter->replacements, slice) : NULL;
    return replacement ? replacement : own;
}

static bool match_unit(struct matching *matching, int32_t unit,
                       const struct stored_tensor *scalar_head, struct unit_source *source,
                       struct error *error) {
    const struct model_shape *shape = matching->shape;
    source->slices = slices_in_form(shape, matching->lora, matching->form, unit);
    source->tensors = NEW(const struct stored_tensor *, source->slices.count);
    for (size_t i = 0; i < source->slices.count; i++) {
        struct slice *slice = &source->slices.items[i];
        bool is_scalar_head = slice->tensor == TENSOR_OUTPUT && shape->head == HEAD_SCALAR;
        const struct stored_tensor *tensor =
            is_scalar_head ? scalar_head : claim_slice(matching, slice);
        if (!tensor && is_scalar_head)
            continue;
        if (!tensor) {
            error_set(error, "the weights lack %s", slice->name);
            error_hint(error, "config.json and the weights must come from the same model");
            if (matching->lora)
                error_hint(error, "Baton adapts the same modules in every layer and expert, and an "
                                  "expert's gate_proj and up_proj together: " MERGE_FIRST);
            if (slice->tensor == TENSOR_OUTPUT && scalar_head)
                error_hint(error, "this is a reward model, which cannot generate text");
            return false;
        }
        if (tensor->nf4 && slice->transposed) { // bitsandbytes makes a linear module of a Conv1D
            slice->transposed = false;
            slice->sizes[0] = slice->rows;
            slice->sizes[1] = slice->columns;
        }
        if (!check_tensor(tensor, slice, error))
            return false;
        slice->transposed ^= tensor->order == STORED_BY_COLUMNS;
        source->tensors[i] = tensor;
    }
    return true;
}

// PEFT also adapts a vision tower's modules that have the names of the targets. Text does not reach
// them, so they stay as they began, and change nothing.
static bool check_idle_adapter(const struct matching *matching, const char *name,
                               struct error *error) {
    bool zero = true;
    if (text_ends_with(name, ".lora_B.weight") &&
        !stored_is_zero(tensor_index_find(&matching->index, name), &zero, error))
        return false;
    if (zero)
        return true;
    error_set(error, "the adapter has trained %s, and Baton adapts only the language model", name);
    return error_hint(error, MERGE_FIRST);
}

static bool is_outside_adapter(const struct matching *matching, const char *name) {
    return matching->lora && matching->shape->wrapper &&
           !text_starts_with(name, architecture_of(matching->shape)->layer_prefix) &&
           !text_starts_with(name, "lm_head.") &&
           (text_ends_with(name, ".lora_A.weight") || text_ends_with(name, ".lora_B.weight"));
}

static bool refuse_in_adapter(const char *name, struct error *error) {
    bool of_router = strstr(name, ".mlp.gate.lora_") || strstr(name, ".shared_expert_gate.lora_");
    error_set(error, "the adapter holds %s, and %s", name,
              of_router ? NO_ROUTER_ADAPTERS
                        : "Baton adapts only the same linear modules in every layer");
    return error_hint(error, MERGE_FIRST);
}

// A weight that is left over means that the files compute something else than Baton would. Models
// also carry buffers and heads for other tasks, which do no harm.
static bool check_unclaimed(const struct matching *matching, struct error *error) {
    const struct architecture *architecture = architecture_of(matching->shape);
    const char *name;
    json_t *index;
    json_object_foreach(matching->index.unclaimed, name, index) {
        if (is_outside_adapter(matching, name)) {
            if (!check_idle_adapter(matching, name, error))
                return false;
            continue;
        }
        if (matching->lora)
            return refuse_in_adapter(name, error);
        bool is_buffer =
            architecture->buffer_suffix && text_ends_with(name, architecture->buffer_suffix);
        if (text_starts_with(name, architecture->layer_prefix) && !is_buffer &&
            (text_ends_with(name, ".weight") || text_ends_with(name, ".bias")))
            return error_set(error, "the weights hold %s, for which config.json has no place",
                             name);
    }
    return true;
}

static bool match_units(struct matching *matching, struct error *error) {
    struct weights_reader *reader = matching->reader;
    const struct stored_tensor *head;
    if (!claim_scalar_head(matching, &head, error))
        return false;
    reader->has_scalar_head = head && head->dimensions == 2 && head->sizes[0] == 1;
    reader->unit_count = matching->shape->layers + 2;
    reader->units = NEW(struct unit_source, reader->unit_count);
    for (int32_t unit = 0; unit < reader->unit_count; unit++)
        if (!match_unit(matching, unit, head, &reader->units[unit], error))
            return false;
    return check_unclaimed(matching, error);
}

// Gives the number of layers if none has it.
static int32_t first_layer_with(const struct layout *layout, enum tensor_id id) {
    int32_t layer = 0;
    while (layer < layout->units - 2 && !layout_unit(layout, 1 + layer)->tensors[id].rows)
        layer++;
    return layer;
}

static const struct stored_tensor *find_in_layer(const struct matching *matching, int32_t layer,
                                                 const char *module, const char *parameter) {
    char *name = text_format("%s%d.%s%s", architecture_of(matching->shape)->layer_prefix, layer,
                             module, parameter);
    const struct stored_tensor *tensor = tensor_index_find(&matching->index, name);
    free(name);
    return tensor;
}

// The names do not say which of the experts' matrices a lone adapter is of, and its sizes do.
static bool adapts_experts(const struct matching *matching, int32_t layer,
                           const struct unit_layout *unit, const struct module *module) {
    char inner[SLICE_NAME_BYTES], outer[SLICE_NAME_BYTES];
    experts_adapter_name(inner, module, true);
    experts_adapter_name(outer, module, false);
    if (find_in_layer(matching, layer, inner, ".lora_A.weight"))
        return true;
    const struct stored_tensor *a = find_in_layer(matching, layer, outer, ".lora_A.weight");
    const struct stored_tensor *b = find_in_layer(matching, layer, outer, ".lora_B.weight");
    struct tensor matrix = unit->tensors[module->tensor];
    return a && b && a->dimensions == 2 && b->dimensions == 2 && a->sizes[1] == matrix.columns &&
           b->sizes[0] == matrix.rows / unit->matrices[module->tensor];
}

// Under transformers 4, each expert was made of linear modules.
static bool adapts_each_expert(const struct matching *matching, int32_t layer, enum tensor_id id) {
    bool found = false;
    for (const struct module *each = architecture_of(matching->shape)->modules; each->name;
         each++) {
        if (each->kind != MODULE_EACH_EXPERT || each->tensor != id)
            continue;
        char name[SLICE_NAME_BYTES];
        expert_module_name(name, each, 0);
        found |= find_in_layer(matching, layer, name, ".lora_A.weight") != NULL;
    }
    return found;
}

// A module is a target if it is adapted in the first layer that has it.
static bool find_targets(struct matching *matching, struct lora *lora, struct error *error) {
    const struct architecture *architecture = architecture_of(matching->shape);
    struct layout base = layout_of_base(matching->shape, DTYPE_FP32);
    for (const struct module *module = architecture->modules; module->name; module++) {
        int32_t layer = first_layer_with(&base, module->tensor);
        if (!module_takes_adapter(module) || layer == matching->shape->layers)
            continue;
        bool each_expert = adapts_each_expert(matching, layer, module->tensor);
        matching->form.each_expert |= each_expert;
        if (each_expert && module->tensor == TENSOR_EXPERTS_UP &&
            lora->rank == matching->form.rank && !adapter_double_rank(lora, error))
            return false;
        if (module->kind == MODULE_STACKED_EXPERTS
                ? each_expert ||
                      adapts_experts(matching, layer, layout_unit(&base, 1 + layer), module)
                : find_in_layer(matching, layer, module->name, ".lora_A.weight") != NULL)
            lora->targets[lora->target_count++] = module_target(module);
    }
    return lora->target_count > 0 ||
           error_set(error, "the adapter has no weights for the first layer of a %s model",
                     architecture->model_type);
}

static bool has_stacked_experts(const struct tensor_index *index, const struct model_shape *shape) {
    const struct architecture *architecture = architecture_of(shape);
    struct layout base = layout_of_base(shape, DTYPE_FP32);
    bool found = false;
    for (const struct module *module = architecture->modules; module->name; module++) {
        if (module->kind != MODULE_STACKED_EXPERTS)
            continue;
        char *name = text_format("%s%d.%s", architecture->layer_prefix,
                                 first_layer_with(&base, module->tensor), module->name);
        found |= tensor_index_find(index, name) != NULL;
        free(name);
    }
    return found;
}

static bool match_folder(struct matching *matching, const char *folder, struct lora *lora,
                         struct error *error) {
    struct weights_reader *reader = matching->reader;
    struct tensor_index *index = &matching->index;
    if (!tensor_index_open(index, &reader->catalog, matching->shape, error))
        return false;
    reader->stacked_experts = has_stacked_experts(index, matching->shape);
    matching->shape->stacked_experts = reader->stacked_experts;
    return (!lora ||
            (find_targets(matching, lora, error) &&
             replacements_claim(&reader->replacements, index, folder, matching->shape, error))) &&
           match_units(matching, error);
}

// Takes over `adapter`.
static struct weights_reader *open_folder(const char *folder, const struct model_shape *shape,
                                          struct lora *lora, struct weights_reader *adapter,
                                          struct error *error) {
    struct weights_reader *reader = NEW(struct weights_reader, 1);
    reader->adapter = adapter;
    reader->is_adapter = lora != NULL;
    struct model_shape stored = *shape;
    struct matching matching = {.shape = &stored, .lora = lora, .reader = reader};
    bool ok =
        (!lora || adapter_read_config(folder, lora, &matching.form, error)) &&
        catalog_open(&reader->catalog, folder, lora ? CATALOG_ADAPTER : CATALOG_MODEL, error) &&
        (match_folder(&matching, folder, lora, error) || error_context(error, "%s", folder));
    tensor_index_close(&matching.index);
    if (ok)
        return reader;
    weights_close(reader);
    return NULL;
}

struct weights_reader *weights_open(const char *folder, const struct model_shape *shape,
                                    struct error *error) {
    return open_folder(folder, shape, NULL, NULL, error);
}

struct weights_reader *weights_open_adapter(const char *folder, const struct model_shape *shape,
                                            struct lora *lora, struct error *error) {
    return open_folder(folder, shape, lora, NULL, error);
}

struct weights_reader *weights_open_adapted(const char *folder, const char *adapter_folder,
                                            const struct model_shape *shape, struct error *error) {
    struct lora lora;
    struct weights_reader *adapter = weights_open_adapter(adapter_folder, shape, &lora, error);
    return adapter ? open_folder(folder, shape, NULL, adapter, error) : NULL;
}

bool weights_adjust_shape(const struct weights_reader *reader, struct model_shape *shape,
                          struct error *error) {
    if (!reader->is_adapter)
        shape->stacked_experts = reader->stacked_experts;
    if (reader->logits_head && shape->tied && shape->head == HEAD_LOGITS)
        return stored_equal(reader->embedding, reader->logits_head, &shape->tied, error);
    return replacements_adjust_shape(&reader->replacements, shape, error);
}

module_set weights_replaced_modules(const struct weights_reader *reader) {
    return (reader->adapter ? reader->adapter : reader)->replacements.modules;
}

const char *weights_first_unquantized(const struct weights_reader *reader) {
    for (int32_t unit = 0; unit < reader->unit_count; unit++) {
        const struct unit_source *source = &reader->units[unit];
        for (size_t i = 0; i < source->slices.count; i++)
            if (tensor_is_quantizable(source->slices.items[i].tensor) && !source->tensors[i]->nf4)
                return source->tensors[i]->name;
    }
    return NULL;
}

bool weights_have_scalar_head(const struct weights_reader *reader) {
    return reader->has_scalar_head;
}

// One thread's part in reading a unit: every `threads`-th block of each slice, from block `number`.
struct reading {
    const struct unit_source *source;
    const struct unit_layout *layout;
    char *unit;
    int number, threads;
    bool ok;
    struct error error;
};

// Values go from the file through `stored` if they need converting, and through `arranged` if they
// need moving.
static bool read_slice(struct reading *reading, const struct stored_tensor *tensor,
                       const struct slice *slice) {
    enum dtype dtype = slice_tensor(slice, reading->layout).format;
    char *values = reading->unit + slice_offset(slice, reading->layout);
    struct slice_form form = slice_form(slice);
    int64_t block = form.block_lines * form.length, value_bytes = dtype_bytes(tensor->dtype);
    void *stored = tensor->dtype == dtype ? NULL : memory_new(block, value_bytes);
    void *arranged = form.verbatim ? NULL : memory_new(block, dtype_bytes(dtype));
    bool ok = true;
    for (int64_t first = reading->number * form.block_lines; ok && first < form.lines;
         first += reading->threads * form.block_lines) {
        int64_t lines = smaller(form.block_lines, form.lines - first);
        int64_t start = first * form.length, count = lines * form.length;
        void *to = arranged ? arranged : values + start * dtype_bytes(dtype);
        ok = stored_tensor_read(tensor, start * value_bytes, count * value_bytes,
                                stored ? stored : to, &reading->error);
        if (stored)
            dtype_convert(to, dtype, stored, tensor->dtype, count);
        if (arranged)
            slice_place(slice, first, lines, dtype, values, arranged);
    }
    free(stored);
    free(arranged);
    return ok || error_context(&reading->error, "%s", tensor->file->path);
}

static void *read_slices(void *argument) {
    struct reading *reading = argument;
    const struct unit_source *source = reading->source;
    for (size_t i = 0; reading->ok && i < source->slices.count; i++)
        reading->ok = !source->tensors[i] ||
                      read_slice(reading, source->tensors[i], &source->slices.items[i]);
    return NULL;
}

// Zeroes all of a model's unit that no slice is going to fill.
static void clear_padding(const struct unit_source *source, const struct unit_layout *layout,
                          char *unit) {
    int64_t filled = 0;
    for (size_t i = 0; i < source->slices.count; i++) {
        const struct slice *slice = &source->slices.items[i];
        if (!source->tensors[i])
            continue;
        struct tensor spanned = {.rows = slice->rows,
                                 .columns = slice->stride,
                                 .format = slice_tensor(slice, layout).format};
        int64_t start = slice_offset(slice, layout);
        memset(unit + filled, 0, start - filled);
        filled = start + tensor_bytes(spanned);
    }
    if (filled < layout->bytes)
        memset(unit + filled, 0, layout->bytes - filled);
}

bool weights_read_unit(const struct weights_reader *reader, const struct layout *layout,
                       int32_t unit, void *to, struct error *error) {
    enum { MAX_THREADS = 8, ELEMENTS_FOR_A_THREAD = 1 << 21 };
    INVARIANT(unit >= 0 && unit < reader->unit_count);
    const struct unit_layout *wanted = layout_unit(layout, unit);
    if (!reader->is_adapter)
        clear_padding(&reader->units[unit], wanted, to);
    else if (wanted->bytes)
        memset(to, 0, wanted->bytes);

    int count = (int)smaller(MAX_THREADS, divide_up(wanted->elements, ELEMENTS_FOR_A_THREAD));
    struct reading readings[MAX_THREADS];
    pthread_t threads[MAX_THREADS];
    for (int i = 0; i < count; i++) {
        readings[i] = (struct reading){&reader->units[unit], wanted, to, i, count, .ok = true};
        INVARIANT(pthread_create(&threads[i], NULL, read_slices, &readings[i]) == 0);
    }
    bool ok = true;
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        if (ok && !readings[i].ok)
            *error = readings[i].error;
        ok &= readings[i].ok;
    }
    const struct slices *slices = &reader->units[unit].slices;
    for (size_t i = 0; ok && reader->adapter && i < slices->count; i++) {
        const struct slice *slice = &slices->items[i];
        ok = replacements_place_rows(&reader->adapter->replacements, slice,
                                     slice_tensor(slice, wanted).format,
                                     (char *)to + slice_offset(slice, wanted), error);
    }
    return ok;
}

static bool digest_tensor(const struct stored_tensor *tensor, uint64_t *digest,
                          struct error *error) {
    enum { PLACES = 4, PLACE_BYTES = 1 << 16 };
    if (tensor->dtype == DTYPE_COUNT) // a replacement that no slice has taken
        return true;
    int64_t bytes = stored_elements(tensor) * dtype_bytes(tensor->dtype);
    int64_t stride = divide_up(bytes, PLACES);
    for (int64_t at = 0; at < bytes; at += stride) {
        char sample[PLACE_BYTES];
        int64_t taken = smaller(smaller(stride, bytes - at), PLACE_BYTES);
        if (!stored_tensor_read(tensor, at, taken, sample, error))
            return error_context(error, "%s", tensor->file->path);
        *digest = XXH3_64bits_withSeed(sample, taken, *digest);
    }
    return true;
}

static bool digest_replacements(const struct replacements *replacements, uint64_t *digest,
                                struct error *error) {
    const struct stored_tensor *rows[] = {replacements->embedding_rows.values,
                                          replacements->head_rows.values};
    bool ok = true;
    for (size_t i = 0; ok && i < replacements->whole.count; i++)
        ok = digest_tensor(replacements->whole.items[i].tensor, digest, error);
    for (size_t i = 0; ok && i < COUNT_OF(rows); i++)
        ok = !rows[i] || digest_tensor(rows[i], digest, error);
    return ok;
}

bool weights_digest(const struct weights_reader *reader, uint64_t *digest, struct error *error) {
    for (int32_t unit = 0; unit < reader->unit_count; unit++) {
        const struct unit_source *source = &reader->units[unit];
        for (size_t i = 0; i < source->slices.count; i++) {
            bool replaced = reader->adapter && replacements_find(&reader->adapter->replacements,
                                                                 &source->slices.items[i]);
            if (source->tensors[i] && !replaced &&
                !digest_tensor(source->tensors[i], digest, error))
                return false;
        }
    }
    return digest_replacements(&reader->replacements, digest, error);
}

void weights_close(struct weights_reader *reader) {
    if (!reader)
        return;
    weights_close(reader->adapter);
    replacements_free(&reader->replacements);
    catalog_close(&reader->catalog);
    for (int32_t unit = 0; unit < reader->unit_count; unit++) {
        ARRAY_FREE(&reader->units[unit].slices);
        free(reader->units[unit].tensors);
    }
    free(reader->units);
    free(reader);
}
