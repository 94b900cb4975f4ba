// What the tests of model folders share.
#include "tests/weights/units.h"

#include <stdio.h>

#include "common/base/number.h"
#include "common/weights/settings.h"
#include "common/weights/slices.h"

const char *model_folder(const char *name) {
    return source_path(formatted("tests/fixtures/models/%s", name));
}

const char *weights_folder(const char *name) {
    return source_path(formatted("tests/fixtures/weights/%s", name));
}

struct model_shape model_shape(const char *name) {
    struct error error;
    struct model_shape shape;
    assert_ok(shape_read(model_folder(name), strstr(name, "-reward") ? HEAD_SCALAR : HEAD_LOGITS,
                         &shape, &error));
    return shape;
}

void *read_unit(const struct weights_reader *reader, const struct layout *layout, int32_t unit) {
    struct error error;
    size_t bytes = layout_unit(layout, unit)->bytes;
    void *values = memset(memory_new(bytes, 1), 0xff, bytes);
    assert_ok(weights_read_unit(reader, layout, unit, values, &error));
    return values;
}

void assert_same_units(const char *folder, const char *other, const struct model_shape *shape,
                       enum dtype dtype) {
    struct error error;
    struct layout layout = layout_of_base(shape, dtype);
    struct weights_reader *first = weights_open(folder, shape, &error);
    assert_ok(first);
    struct weights_reader *second = weights_open(other, shape, &error);
    assert_ok(second);
    for (int32_t unit = 0; unit < layout.units; unit++) {
        void *a = read_unit(first, &layout, unit);
        void *b = read_unit(second, &layout, unit);
        cr_assert(memcmp(a, b, layout_unit(&layout, unit)->bytes) == 0,
                  "unit %d of %s differs in %s", unit, folder, dtype_name(dtype));
        free(a);
        free(b);
    }
    weights_close(first);
    weights_close(second);
}

static void assert_same_tensor(const struct stored_tensor *a, const struct stored_tensor *b) {
    struct error error;
    cr_assert(a->dtype == b->dtype && a->dimensions == b->dimensions &&
                  memcmp(a->sizes, b->sizes, sizeof a->sizes) == 0,
              "%s has another type or shape", a->name);
    int64_t bytes = stored_elements(a) * dtype_bytes(a->dtype);
    char *both = NEW(char, 2 * bytes);
    assert_ok(stored_read(a->file, a->offset, bytes, both, &error));
    assert_ok(stored_read(b->file, b->offset, bytes, both + bytes, &error));
    cr_assert(memcmp(both, both + bytes, bytes) == 0, "%s has other values", a->name);
    free(both);
}

void assert_same_tensors(const char *folder, const char *other, enum catalog_kind kind) {
    struct error error;
    struct catalog first = {0}, second = {0};
    assert_ok(catalog_open(&first, folder, kind, &error));
    assert_ok(catalog_open(&second, other, kind, &error));
    size_t matched = 0;
    for (size_t i = 0; i < first.tensors.count; i++) {
        for (size_t j = 0; j < second.tensors.count; j++) {
            if (strcmp(first.tensors.items[i].name, second.tensors.items[j].name) == 0) {
                assert_same_tensor(&first.tensors.items[i], &second.tensors.items[j]);
                matched++;
            }
        }
    }
    cr_assert(matched > 0 && matched == first.tensors.count && matched == second.tensors.count,
              "%s and %s have other names", folder, other);
    catalog_close(&first);
    catalog_close(&second);
}

void export_units(struct weights_reader *reader, const struct weights_export *export,
                  enum dtype dtype) {
    struct error error;
    struct layout layout = layout_of(export->shape, export->lora, dtype);
    struct weights_writer *writer = weights_create(export, &error);
    assert_ok(writer);
    for (int32_t unit = layout.units - 1; unit >= 0; unit--) {
        void *values = read_unit(reader, &layout, unit);
        assert_ok(weights_write_unit(writer, &layout, unit, values, &error));
        free(values);
    }
    assert_ok(weights_finish(writer, &error));
    weights_writer_close(writer);
    weights_close(reader);
}

static char *double_quoted(const char *text) {
    char *copy = text_copy(text);
    for (char *quote = strchr(copy, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
    return copy;
}

// Without file_write's wait for the disk, since tests write hundreds of files.
static void write_scratch(const char *file, const void *data, size_t bytes) {
    FILE *stream = fopen(scratch_path(file), "wb");
    cr_assert(stream);
    size_t written = fwrite(data, 1, bytes, stream);
    cr_assert(fclose(stream) == 0 && written == bytes);
}

void copy_with_changes(const char *folder, const char *file, const char *changes) {
    struct error error;
    char *text = double_quoted(changes);
    json_t *settings = settings_read(formatted("%s/%s", folder, file), &error);
    json_t *members = json_loads(text, 0, NULL);
    cr_assert(json_object_update(settings, members) == 0, "cannot apply %s", changes);
    char *changed = json_dumps(settings, 0);
    write_scratch(file, changed, strlen(changed));
    free(changed);
    json_decref(members);
    json_decref(settings);
    free(text);
}

void copy_file(const char *folder, const char *file, int64_t bytes) {
    struct error error;
    struct buffer contents = {0};
    assert_ok(file_read(formatted("%s/%s", folder, file), MIB, &contents, &error));
    int64_t whole = (int64_t)contents.bytes;
    write_scratch(file, contents.data, bytes < 0 ? whole + bytes : smaller(bytes, whole));
    buffer_free(&contents);
}

void assert_setting(const char *folder, const char *file, const char *key, const char *value) {
    struct error error;
    json_t *settings = settings_read(formatted("%s/%s", folder, file), &error);
    assert_ok(settings);
    char *found = json_dumps(json_object_get(settings, key), JSON_COMPACT | JSON_ENCODE_ANY);
    char *wanted = double_quoted(value);
    cr_assert_str_eq(found ? found : "", wanted, "%s is %s", key, found ? found : "missing");
    free(wanted);
    free(found);
    json_decref(settings);
}
