// Finds the parts of each quantised matrix, and dequantises it as it is read.
#include "common/weights/bitsandbytes.h"

#include <string.h>

#include "common/backend/operations/nf4.h"
#include "common/base/text.h"
#include "common/weights/settings.h"

#define STATE_SUFFIX ".quant_state.bitsandbytes__nf4"

// Double quantisation gives each scale a code of 8 bits, and each run of them a scale in turn.
enum { NESTED_BLOCK = 256, NESTED_LEVEL_COUNT = 256, MAX_STATE_BYTES = 4096 };

struct stored_nf4 {
    struct stored_tensor scales, nested_scales; // the second has no file unless there are any
    float nested_levels[NESTED_LEVEL_COUNT];
    float nested_offset;
};

bool bitsandbytes_read_config(const json_t *config, bool *quantized, struct error *error) {
    const json_t *settings = json_object_get(config, "quantization_config");
    *quantized = settings_has(config, "quantization_config");
    if (!*quantized || (json_is_true(json_object_get(settings, "load_in_4bit")) &&
                        settings_is_text(json_object_get(settings, "bnb_4bit_quant_type"), "nf4")))
        return true;
    settings_refuse(config, "quantization_config",
                    "and the only quantised weights that Baton reads are bitsandbytes' NF4", error);
    return error_hint(error, "give the model in 16 bits; model.quantize makes NF4 of it");
}

// One matrix while its parts are collected.
struct joining {
    struct catalog *catalog;
    const json_t *places; // of the catalog's tensors, by name
    bool *taken;          // for each of them
    const char *name;
};

static struct stored_tensor *find_part(const struct joining *joining, const char *suffix) {
    char *name = text_format("%s%s", joining->name, suffix);
    const json_t *place = json_object_get(joining->places, name);
    free(name);
    return place ? &joining->catalog->tensors.items[json_integer_value(place)] : NULL;
}

static bool take_part(const struct joining *joining, const char *suffix, int64_t bytes,
                      struct stored_tensor *part, struct error *error) {
    const struct stored_tensor *found = find_part(joining, suffix);
    if (!found || stored_bytes(found) != bytes)
        return error_set(error, "%s%s is missing, or has the wrong size", joining->name, suffix);
    joining->taken[found - joining->catalog->tensors.items] = suffix[0];
    *part = *found;
    part->name = NULL;
    return true;
}

static bool read_part(const struct joining *joining, const char *suffix, int64_t bytes, void *to,
                      struct error *error) {
    struct stored_tensor part = {0};
    return take_part(joining, suffix, bytes, &part, error) &&
           stored_tensor_read(&part, 0, bytes, to, error);
}

static bool check_levels(const struct joining *joining, struct error *error) {
    static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;
    float stored[NF4_LEVEL_COUNT];
    if (!read_part(joining, ".quant_map", sizeof stored, stored, error))
        return false;
    for (int i = 0; i < NF4_LEVEL_COUNT; i++)
        if (stored[i] != levels[i])
            return error_set(error, "%s.quant_map has other levels than NF4's", joining->name);
    return true;
}

static bool take_scales(const struct joining *joining, const json_t *state, int64_t blocks,
                        struct stored_nf4 *nf4, struct error *error) {
    if (!settings_has(state, "nested_offset"))
        return take_part(joining, ".absmax", 4 * blocks, &nf4->scales, error);
    nf4->nested_offset = (float)json_number_value(json_object_get(state, "nested_offset"));
    return take_part(joining, ".absmax", blocks, &nf4->scales, error) &&
           take_part(joining, ".nested_absmax", 4 * divide_up(blocks, NESTED_BLOCK),
                     &nf4->nested_scales, error) &&
           read_part(joining, ".nested_quant_map", sizeof nf4->nested_levels, nf4->nested_levels,
                     error);
}

static bool join_described(const struct joining *joining, json_t *state, struct error *error) {
    static const struct requirement requirements[] = {
        {"blocksize", "64"}, {"nested_blocksize", "256"}, {0}};
    json_int_t rows = -1, columns = -1;
    json_unpack(state, "{s[II!]}", "shape", &rows, &columns);
    int64_t count =
        stored_elements(&(struct stored_tensor){.dimensions = 2, .sizes = {rows, columns}});
    if (count < 0)
        return error_set(error, "%s" STATE_SUFFIX " is damaged", joining->name);
    if (!settings_require(state, requirements, error))
        return error_context(error, "%s", joining->name);

    struct stored_tensor codes;
    struct stored_nf4 nf4 = {0};
    if (!take_part(joining, "", divide_up(count, 2), &codes, error) ||
        !check_levels(joining, error) ||
        !take_scales(joining, state, divide_up(count, NF4_BLOCK), &nf4, error))
        return false;
    struct stored_tensor *matrix = find_part(joining, "");
    free(matrix->nf4);
    *matrix = (struct stored_tensor){.name = matrix->name,
                                     .file = matrix->file,
                                     .offset = matrix->offset,
                                     .dtype = DTYPE_FP32,
                                     .dimensions = 2,
                                     .sizes = {rows, columns},
                                     .nf4 = memory_copy(&nf4, sizeof nf4)};
    return true;
}

static bool join_matrix(const struct joining *joining, struct error *error) {
    char text[MAX_STATE_BYTES];
    int64_t bytes = stored_bytes(find_part(joining, STATE_SUFFIX));
    if (bytes < 0)
        return error_set(error, "%s is quantised, which Baton reads only from safetensors",
                         joining->name);
    bytes = smaller(bytes, sizeof text);
    if (!read_part(joining, STATE_SUFFIX, bytes, text, error))
        return false;
    json_t *state = json_loadb(text, bytes, 0, NULL);
    bool ok = join_described(joining, state, error);
    json_decref(state);
    return ok;
}

bool bitsandbytes_join(struct catalog *catalog, struct error *error) {
    struct stored_tensor *tensors = catalog->tensors.items;
    size_t count = catalog->tensors.count;
    json_t *places = json_object();
    for (size_t i = 0; i < count; i++)
        json_object_set_new_nocheck(places, tensors[i].name, json_integer((json_int_t)i));
    bool *taken = NEW(bool, count), ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        if (!text_ends_with(tensors[i].name, STATE_SUFFIX))
            continue;
        int length = (int)(strlen(tensors[i].name) - strlen(STATE_SUFFIX));
        char *name = text_format("%.*s", length, tensors[i].name);
        ok = join_matrix(&(struct joining){catalog, places, taken, name}, error);
        free(name);
    }
    catalog->tensors.count = 0;
    for (size_t i = 0; i < count; i++) {
        if (taken[i])
            stored_tensor_free(&tensors[i]);
        else
            tensors[catalog->tensors.count++] = tensors[i];
    }
    free(taken);
    json_decref(places);
    return ok;
}

// Those of `count` blocks that lie within one run.
static bool read_scales(const struct stored_nf4 *nf4, int64_t first, int64_t count, float *scales,
                        struct error *error) {
    if (!nf4->nested_scales.file)
        return stored_tensor_read(&nf4->scales, 4 * first, 4 * count, scales, error);
    uint8_t codes[NESTED_BLOCK];
    float scale;
    if (!stored_tensor_read(&nf4->scales, first, count, codes, error) ||
        !stored_tensor_read(&nf4->nested_scales, first / NESTED_BLOCK * 4, 4, &scale, error))
        return false;
    for (int64_t i = 0; i < count; i++)
        scales[i] = nf4->nested_levels[codes[i]] * scale + nf4->nested_offset;
    return true;
}

bool bitsandbytes_read(const struct stored_tensor *tensor, int64_t first, int64_t count, float *to,
                       struct error *error) {
    enum { RUN = NESTED_BLOCK * NF4_BLOCK };
    static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;
    for (int64_t at = first, end = first + count; at < end;) {
        int64_t start = at - at % NF4_BLOCK, length = smaller(end, round_up(at + 1, RUN)) - start;
        uint8_t codes[RUN / 2];
        float scales[NESTED_BLOCK];
        if (!stored_read(tensor->file, tensor->offset + start / 2, divide_up(length, 2), codes,
                         error) ||
            !read_scales(tensor->nf4, start / NF4_BLOCK, divide_up(length, NF4_BLOCK), scales,
                         error))
            return false;
        for (int64_t i = at - start; i < length; i++, at++)
            to[at - first] = levels[codes[i / 2] >> (i % 2 ? 0 : 4) & 15] * scales[i / NF4_BLOCK];
    }
    return true;
}
