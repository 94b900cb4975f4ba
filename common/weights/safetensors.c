// Reads and writes safetensors headers.
#include "common/weights/safetensors.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/number.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "weight files are little-endian");

static const char *const type_names[DTYPE_COUNT] = {
    [DTYPE_FP32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_FP16] = "F16"};

static bool parse_entry(json_t *entry, struct stored_tensor *tensor, int64_t *bytes) {
    const char *type;
    json_t *sizes;
    json_int_t start, end;
    if (json_unpack(entry, "{ss so s[II!]}", "dtype", &type, "shape", &sizes, "data_offsets",
                    &start, &end) != 0 ||
        !json_is_array(sizes) || json_array_size(sizes) > MAX_STORED_DIMENSIONS || start < 0 ||
        end < start || end > INT64_MAX / 2)
        return false;
    tensor->offset += start;
    *bytes = end - start;

    tensor->dimensions = (int32_t)json_array_size(sizes);
    for (int32_t i = 0; i < tensor->dimensions; i++) {
        const json_t *size = json_array_get(sizes, i);
        tensor->sizes[i] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    snprintf(tensor->type_name, sizeof tensor->type_name, "%s", type);
    tensor->dtype = 0;
    while (tensor->dtype < DTYPE_COUNT && strcmp(type, type_names[tensor->dtype]) != 0)
        tensor->dtype++;
    if (tensor->dtype == DTYPE_COUNT)
        tensor->other_bytes = *bytes;
    int64_t elements = stored_elements(tensor);
    return elements >= 0 &&
           (tensor->dtype == DTYPE_COUNT || *bytes == elements * dtype_bytes(tensor->dtype));
}

static bool add_tensors(struct catalog *catalog, const struct stored_file *file, json_t *header,
                        int64_t data_offset, struct error *error) {
    int64_t end = data_offset;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, SAFETENSORS_METADATA) == 0)
            continue;
        struct stored_tensor tensor = {.file = file, .offset = data_offset};
        int64_t bytes;
        if (!parse_entry(entry, &tensor, &bytes))
            return error_set(error, "the header's entry for %s is damaged", name);
        end = larger(end, tensor.offset + bytes);
        tensor.name = text_copy(name);
        ARRAY_PUSH(&catalog->tensors, tensor);
    }
    return stored_check(file, 0, end, error);
}

bool safetensors_list(struct catalog *catalog, const struct stored_file *file,
                      struct error *error) {
    uint64_t bytes;
    char first;
    if (!stored_read(file, 0, sizeof bytes, &bytes, error) ||
        !stored_read(file, sizeof bytes, 1, &first, error))
        return false;
    if (first != '{')
        return error_set(error, "not a safetensors file");
    if (bytes > MAX_HEADER_BYTES)
        return error_set(error, "the header is larger than the limit of %d bytes",
                         MAX_HEADER_BYTES);

    char *text = NEW(char, bytes + 1);
    bool ok = stored_read(file, sizeof bytes, (int64_t)bytes, text, error);
    if (ok) {
        json_error_t fault;
        json_t *header = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &fault);
        ok = header ? add_tensors(catalog, file, header, (int64_t)(sizeof bytes + bytes), error)
                    : error_set(error, "the header is not valid JSON: %s", fault.text);
        json_decref(header);
    }
    free(text);
    return ok;
}

json_t *safetensors_new_header(void) {
    return json_pack("{s{ss}}", SAFETENSORS_METADATA, "format", "pt");
}

static void add_entry(json_t *header, const char *name, const char *type, const int64_t *sizes,
                      int32_t dimensions, int64_t start, int64_t bytes) {
    json_t *shape = json_array();
    for (int32_t axis = 0; axis < dimensions; axis++)
        json_array_append_new(shape, json_integer(sizes[axis]));
    json_t *entry = json_pack("{ss so s[II]}", "dtype", type, "shape", shape, "data_offsets",
                              (json_int_t)start, (json_int_t)start + bytes);
    json_object_set_new(header, name, entry);
}

void safetensors_describe(json_t *header, const char *name, enum dtype dtype, const int64_t *sizes,
                          int32_t dimensions, int64_t start, int64_t bytes) {
    add_entry(header, name, type_names[dtype], sizes, dimensions, start, bytes);
}

void safetensors_describe_copy(json_t *header, const struct stored_tensor *tensor, int64_t start) {
    const char *type = tensor->dtype == DTYPE_COUNT ? tensor->type_name : type_names[tensor->dtype];
    add_entry(header, tensor->name, type, tensor->sizes, tensor->dimensions, start,
              stored_bytes(tensor));
}

void safetensors_encode(const json_t *header, struct buffer *encoded) {
    char *text = json_dumps(header, JSON_COMPACT);
    INVARIANT(text);
    uint64_t bytes = round_up((int64_t)strlen(text), 8); // spaces align the data
    buffer_append(encoded, &bytes, sizeof bytes);
    buffer_printf(encoded, "%-*s", (int)bytes, text);
    free(text);
}

bool safetensors_write_index(const char *folder, json_t *files, int64_t bytes,
                             struct error *error) {
    json_t *index =
        json_pack("{s{sI} sO}", "metadata", "total_size", (json_int_t)bytes, "weight_map", files);
    char *path = path_join(folder, "model.safetensors.index.json");
    bool ok = file_write_json(path, index, error);
    free(path);
    json_decref(index);
    return ok;
}
