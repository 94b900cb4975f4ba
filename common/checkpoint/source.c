// Reads a checkpoint's first model as starting weights, and leaves other folders to the reader.
#include "common/checkpoint/source.h"

#include <string.h>
#include <xxhash.h>

#include "common/base/number.h"
#include "common/weights/architecture.h"
#include "common/weights/reader.h"

struct source {
    struct weights_reader *reader; // or else:
    struct checkpoint *checkpoint;
    struct layout saved, wanted; // they differ at most in the head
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

static bool lay_out(struct source *source, const struct model_shape *shape, struct lora *lora,
                    struct error *error) {
    const struct saved_model *model = &source->checkpoint->models[0];
    struct model_shape saved = *shape;
    saved.head = model->head;
    if (lora && !parse_lora(model, shape, lora, error))
        return false;
    source->same_head = saved.head == shape->head;
    source->saved = lora ? layout_of_adapters(&saved, lora) : layout_of_base(&saved);
    source->wanted = lora ? layout_of_adapters(shape, lora) : layout_of_base(shape);
    if (!saved_model_fits(model, &source->saved))
        return error_set(error, "the checkpoint's weights do not have the shape in config.json");
    if (source->same_head || shape->head == HEAD_SCALAR ||
        !source->wanted.tensors[TENSOR_OUTPUT].rows)
        return true;
    return error_set(error, "this is a reward model, which cannot generate text");
}

static struct source *open_folder(const char *folder, const struct model_shape *shape,
                                  struct lora *lora, struct error *error) {
    struct source *source = NEW(struct source, 1);
    if (checkpoint_is_in(folder))
        source->checkpoint = checkpoint_open(folder, error);
    else if (lora)
        source->reader = weights_open_adapter(folder, shape, lora, error);
    else
        source->reader = weights_open(folder, shape, error);
    if (source->reader || (source->checkpoint && (lay_out(source, shape, lora, error) ||
                                                  error_context(error, "%s", folder))))
        return source;
    source_close(source);
    return NULL;
}

struct source *source_open(const char *folder, const struct model_shape *shape,
                           struct error *error) {
    return open_folder(folder, shape, NULL, error);
}

struct source *source_open_adapter(const char *folder, const struct model_shape *shape,
                                   struct lora *lora, struct error *error) {
    return open_folder(folder, shape, lora, error);
}

bool source_has_scalar_head(const struct source *source) {
    return source && (source->reader ? weights_have_scalar_head(source->reader)
                                     : source->checkpoint->models[0].head == HEAD_SCALAR);
}

// Under another kind of head, the head's unit keeps all but its output.
static void move_head(const struct source *source, const float *saved, enum dtype dtype, char *to) {
    memset(to, 0, source->wanted.elements[UNIT_HEAD] * dtype_bytes(dtype));
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        struct tensor tensor = source->wanted.tensors[id];
        if (tensor_unit_kind(id) == UNIT_HEAD && id != TENSOR_OUTPUT && tensor.rows)
            dtype_convert(to + tensor.offset * dtype_bytes(dtype), dtype,
                          saved + source->saved.tensors[id].offset, DTYPE_FP32,
                          (int64_t)tensor.rows * tensor.columns);
    }
}

bool source_read_unit(const struct source *source, int32_t unit, enum dtype dtype, void *to,
                      struct error *error) {
    if (source->reader)
        return weights_read_unit(source->reader, unit, dtype, to, error);
    struct saved_range range = {SAVED_WEIGHTS, unit, 0, layout_unit_elements(&source->saved, unit)};
    float *saved = NEW(float, range.count);
    bool ok =
        checkpoint_read(source->checkpoint, &source->checkpoint->models[0], range, saved, error);
    if (source->same_head || layout_unit_kind(&source->saved, unit) != UNIT_HEAD)
        dtype_convert(to, dtype, saved, DTYPE_FP32, range.count);
    else
        move_head(source, saved, dtype, to);
    free(saved);
    return ok;
}

static bool digest_unit(const struct source *source, int32_t unit, uint64_t *digest,
                        struct error *error) {
    enum { PIECE_VALUES = 1 << 22 };
    const struct checkpoint *checkpoint = source->checkpoint;
    int64_t elements = layout_unit_elements(&source->saved, unit);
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

bool source_digest(const struct source *source, uint64_t *digest, struct error *error) {
    if (source->reader)
        return weights_digest(source->reader, digest, error);
    for (int32_t unit = 0; unit < source->saved.units; unit++)
        if (!digest_unit(source, unit, digest, error))
            return error_hint(error, "restore it from a copy, or use another checkpoint");
    return true;
}

void source_close(struct source *source) {
    if (!source)
        return;
    weights_close(source->reader);
    checkpoint_close(source->checkpoint);
    free(source);
}
