// A safetensors file is a 64-bit length, a JSON header of that length, and the tensors' bytes.
#include "tests/jobs/tensors.h"

#include <glob.h>
#include <libgen.h>
#include <math.h>

#include "common/base/dtype.h"
#include "common/base/file.h"

static const char *const dtype_codes[DTYPE_COUNT] = {"F32", "BF16", "F16"};

struct weight_file {
    const char *path;
    struct buffer contents;
    json_t *header;
    char *data;
};

static glob_t find(const char *folder, const char *pattern) {
    glob_t found;
    link_fixtures();
    const char *path = scratch_path(formatted("%s/%s", folder, pattern));
    cr_assert(glob(path, 0, NULL, &found) == 0, "there is no %s/%s", folder, pattern);
    return found;
}

static struct weight_file open_weights(const char *path) {
    struct weight_file file = {.path = formatted("%s", path)};
    struct error error;
    assert_ok(file_read(file.path, SIZE_MAX, &file.contents, &error));
    uint64_t header_bytes;
    memcpy(&header_bytes, kept(file.contents.data), sizeof header_bytes);
    const char *header = file.contents.data + sizeof header_bytes;
    file.header = kept_json(json_loadb(header, header_bytes, 0, NULL));
    cr_assert(file.header, "%s has no header", file.path);
    json_object_del(file.header, "__metadata__");
    file.data = file.contents.data + sizeof header_bytes + header_bytes;
    return file;
}

static int64_t element(const json_t *entry, const char *key, size_t index) {
    return json_integer_value(json_array_get(json_object_get(entry, key), index));
}

static enum dtype dtype_of(const json_t *entry) {
    enum dtype dtype = 0;
    while (dtype < DTYPE_COUNT && strcmp(dtype_codes[dtype], text_at(entry, "dtype")) != 0)
        dtype++;
    cr_assert(dtype < DTYPE_COUNT, "a tensor is %s", text_at(entry, "dtype"));
    return dtype;
}

static void append_tensors(struct tensors *tensors, struct weight_file file) {
    size_t total = tensors->count + json_object_size(file.header);
    tensors->items = reallocarray(tensors->items, total, sizeof *tensors->items);
    const char *name;
    json_t *entry;
    json_object_foreach(file.header, name, entry) {
        int64_t start = element(entry, "data_offsets", 0), end = element(entry, "data_offsets", 1);
        int64_t count = (end - start) / dtype_bytes(dtype_of(entry));
        float *values = kept(NEW(float, count));
        dtype_convert(values, DTYPE_FP32, file.data + start, dtype_of(entry), count);
        tensors->items[tensors->count++] =
            (struct tensor){name, element(entry, "shape", 0), count, values};
    }
}

struct tensors tensors_read(const char *folder) {
    struct tensors tensors = {0};
    glob_t found = find(folder, "*.safetensors");
    for (size_t i = 0; i < found.gl_pathc; i++)
        append_tensors(&tensors, open_weights(found.gl_pathv[i]));
    globfree(&found);
    tensors.items = kept(tensors.items);
    return tensors;
}

struct tensor *tensor_named(struct tensors tensors, const char *name) {
    size_t i = 0;
    while (i < tensors.count && strcmp(tensors.items[i].name, name) != 0)
        i++;
    cr_assert(i < tensors.count, "there is no tensor %s", name);
    return &tensors.items[i];
}

bool tensors_same(const struct tensor *one, const struct tensor *other) {
    return one->count == other->count &&
           memcmp(one->values, other->values, one->count * sizeof(float)) == 0;
}

void model_copy(const char *from, const char *to) {
    struct error error;
    assert_ok(folder_make(scratch_path(to), &error));
    glob_t found = find(from, "*");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct buffer contents = {0};
        assert_ok(file_read(found.gl_pathv[i], SIZE_MAX, &contents, &error));
        const char *copy = scratch_path(formatted("%s/%s", to, basename(found.gl_pathv[i])));
        assert_ok(file_write(copy, kept(contents.data), contents.bytes, &error));
    }
    globfree(&found);
}

void model_copy_with(const char *from, const char *to, const char *changes) {
    model_copy(from, to);
    char *text = kept(text_copy(changes));
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    const char *path = scratch_path(formatted("%s/config.json", to));
    json_t *config = kept_json(json_load_file(path, 0, NULL));
    cr_assert(json_object_update(config, kept_json(json_loads(text, 0, NULL))) == 0 &&
              json_dump_file(config, path, 0) == 0);
}

void tensors_rewrite(const char *folder, struct tensors tensors) {
    glob_t found = find(folder, "*.safetensors");
    cr_assert(found.gl_pathc == 1, "%s is sharded", folder);
    struct weight_file file = open_weights(found.gl_pathv[0]);
    globfree(&found);
    for (const struct tensor *each = tensors.items; each < tensors.items + tensors.count; each++) {
        const json_t *entry = json_object_get(file.header, each->name);
        dtype_convert(file.data + element(entry, "data_offsets", 0), dtype_of(entry), each->values,
                      DTYPE_FP32, each->count);
    }
    struct error error;
    assert_ok(file_write(file.path, file.contents.data, file.contents.bytes, &error));
}

static double squared_distance(const struct tensor *one, const struct tensor *other) {
    cr_assert(one->count == other->count, "%s has changed its size", one->name);
    double sum = 0;
    for (int64_t i = 0; i < one->count; i++)
        sum += pow((double)one->values[i] - other->values[i], 2);
    return sum;
}

void assert_same_change(const char *start, const char *expected, const char *actual) {
    struct tensors before = tensors_read(start), right = tensors_read(expected);
    struct tensors after = tensors_read(actual);
    double change = 0, error = 0;
    for (const struct tensor *each = right.items; each < right.items + right.count; each++) {
        change += squared_distance(each, tensor_named(before, each->name));
        error += squared_distance(each, tensor_named(after, each->name));
    }
    cr_assert(change > 0, "%s has not moved", expected);
    cr_assert(sqrt(error / change) <= ROUNDING, "%s is off %s by %.3g of the change", actual,
              expected, sqrt(error / change));
}

void assert_same_weights(const char *expected, const char *actual) {
    struct tensors right = tensors_read(expected), after = tensors_read(actual);
    cr_assert(right.count == after.count, "%s and %s have different tensors", expected, actual);
    for (const struct tensor *each = right.items; each < right.items + right.count; each++)
        cr_assert(tensors_same(each, tensor_named(after, each->name)), "%s differs in %s and %s",
                  each->name, expected, actual);
}
