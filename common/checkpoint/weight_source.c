// Reads a checkpoint's first model as starting weights, and leaves other folders to the reader.
#include "common/checkpoint/weight_source.h"

#include <string.h>
#include <xxhash.h>

#include "common/base/number.h"
#include "common/weights/architecture.h"
#include "common/weights/reader.h"

struct weight_source {
    struct weights_reader *reader; // or else:
    struct checkpoint *checkpoint;
    struct layout saved; // in fp32; it differs from the model's at most in the head
    bool same_head;
};

static bool parse_lora(const struct saved_model *model, const struct model_shape *shape,
                       struct lora *lora, struct error *error) {
    const char *names[MAX_ADAPTERS];
    json_t *targets = NULL;
    int rank;
    double alpha;
    bool ok = json_unpack(model->lora, "{si sF so}", "rank", &rank, "alpha", &alpha, "targets",
                          &targets) == 0 &&
              json_array_size(targets) <= MAX_ADAPTERS;
    for (size_t i = 0; ok && i < json_array_size(targets); i++) {
        names[i] = json_string_value(json_array_get(targets, i));
        ok = names[i] != NULL;
    }
    return ok ? lora_resolve(shape, rank, (float)alpha, names, json_array_size(targets), lora,
                             error)
              : error_set(error, "the checkpoint holds no adapters");
}

static bool lay_out(struct weight_source *source, const struct model_shape *shape,
                    struct lora *lora, struct error *error) {
    const struct saved_model *model = &source->checkpoint->models[0];
    struct model_shape saved = *shape;
    saved.head = model->head;
    if (lora && !parse_lora(model, shape, lora, error))
        return false;
    source->same_head = saved.head == shape->head;
    source->saved = layout_of(&saved, lora, DTYPE_FP32);
    if (!saved_model_fits(model, &source->saved))
        return error_set(error, "the checkpoint's weights do not have the shape in config.json");
    if (source->same_head || shape->head == HEAD_SCALAR ||
        !layout_of(shape, lora, DTYPE_FP32).head.tensors[TENSOR_OUTPUT].rows)
        return true;
    return error_set(error, "this is a reward model, which cannot generate text");
}

static struct weight_source *open_folder(const char *folder, const struct model_shape *shape,
                                         struct lora *lora, struct error *error) {
    struct weight_source *source = NEW(struct weight_source, 1);
    if (checkpoint_is_in(folder))
        source->checkpoint = checkpoint_open(folder, error);
    else if (lora)
        source->reader = weights_open_adapter(folder, shape, lora, error);
    else
        source->reader = weights_open(folder, shape, error);
    if (source->reader || (source->checkpoint && (lay_out(source, shape, lora, error) ||
                                                  error_context(error, "%s", folder))))
        return source;
    weight_source_close(source);
    return NULL;
}

struct weight_source *weight_source_open(const char *folder, const char *adapter_folder,
                                         const struct model_shape *shape, struct error *error) {
    if (!adapter_folder[0])
        return open_folder(folder, shape, NULL, error);
    if (checkpoint_is_in(folder)) {
        error_set(error, "%s replaces tensors of its base, which cannot be a checkpoint",
                  adapter_folder);
        error_hint(error, "make a model of %s first, with the task \"export\"", folder);
        return NULL;
    }
    struct weights_reader *reader = weights_open_adapted(folder, adapter_folder, shape, error);
    if (!reader)
        return NULL;
    struct weight_source *source = NEW(struct weight_source, 1);
    source->reader = reader;
    return source;
}

struct weight_source *weight_source_open_adapter(const char *folder,
                                                 const struct model_shape *shape, struct lora *lora,
                                                 struct error *error) {
    return open_folder(folder, shape, lora, error);
}

bool weight_source_adjust_shape(const struct weight_source *source, struct model_shape *shape,
                                struct error *error) {
    return !source->reader || weights_adjust_shape(source->reader, shape, error);
}

module_set weight_source_replaced_modules(const struct weight_source *source) {
    return source && source->reader ? weights_replaced_modules(source->reader) : 0;
}

const char *weight_source_base_adapter(const struct weight_source *source) {
    const json_t *lora = source->checkpoint ? source->checkpoint->models[0].lora : NULL;
    return json_string_value(json_object_get(lora, "base_adapter"));
}

const char *weight_source_first_unquantized(const struct weight_source *source) {
    return source->reader ? weights_first_unquantized(source->reader) : NULL;
}

bool weight_source_has_scalar_head(const struct weight_source *source) {
    return source && (source->reader ? weights_have_scalar_head(source->reader)
                                     : source->checkpoint->models[0].head == HEAD_SCALAR);
}

static void convert_tensor(char *to, struct tensor wanted, const float *from, struct tensor saved) {
    dtype_convert(to + wanted.offset, wanted.format, from + saved.element, DTYPE_FP32,
                  tensor_elements(wanted));
}

// Under another kind of head, the head's unit keeps all but its output.
static void convert_unit(const struct weight_source *source, const struct unit_layout *wanted,
                         char *to, const struct unit_layout *saved, const float *from) {
    memset(to, 0, wanted->bytes);
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++)
        if (wanted->tensors[id].rows && (id != TENSOR_OUTPUT || source->same_head))
            convert_tensor(to, wanted->tensors[id], from, saved->tensors[id]);
    for (int32_t i = 0; i < wanted->adapter_count; i++) {
        convert_tensor(to, wanted->adapters[i].a, from, saved->adapters[i].a);
        convert_tensor(to, wanted->adapters[i].b, from, saved->adapters[i].b);
    }
}

bool weight_source_read_unit(const struct weight_source *source, const struct layout *layout,
                             int32_t unit, void *to, struct error *error) {
    if (source->reader)
        return weights_read_unit(source->reader, layout, unit, to, error);
    const struct unit_layout *saved = layout_unit(&source->saved, unit);
    struct saved_range range = {SAVED_WEIGHTS, unit, 0, saved->elements};
    float *values = NEW(float, range.count);
    bool ok =
        checkpoint_read(source->checkpoint, &source->checkpoint->models[0], range, values, error);
    convert_unit(source, layout_unit(layout, unit), to, saved, values);
    free(values);
    return ok;
}

static bool digest_unit(const struct weight_source *source, int32_t unit, uint64_t *digest,
                        struct error *error) {
    enum { PIECE_VALUES = 1 << 22 };
    const struct checkpoint *checkpoint = source->checkpoint;
    int64_t elements = layout_unit(&source->saved, unit)->elements;
    float *values = NEW(float, smaller(elements, PIECE_VALUES));
    bool ok = true;
    for (int64_t at = 0; ok && at < elements; at += PIECE_VALUES) {
        struct saved_range range = {SAVED_WEIGHTS, unit, at, smaller(elements - at, PIECE_VALUES)};
        ok = checkpoint_read(checkpoint, &checkpoint->models[0], range, values, error);
        *digest = XXH3_64bits_withSeed(values, range.count * sizeof(float), *digest);
    }
    free(values);
    return ok;
}

bool weight_source_digest(const struct weight_source *source, uint64_t *digest,
                          struct error *error) {
    if (source->reader)
        return weights_digest(source->reader, digest, error);
    for (int32_t unit = 0; unit < source->saved.units; unit++)
        if (!digest_unit(source, unit, digest, error))
            return error_hint(error, "restore it from a copy, or use another checkpoint");
    return true;
}

void weight_source_close(struct weight_source *source) {
    if (!source)
        return;
    weights_close(source->reader);
    checkpoint_close(source->checkpoint);
    free(source);
}
