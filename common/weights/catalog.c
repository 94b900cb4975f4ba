// Finds and opens the weight files of a folder.
#include "common/weights/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/weights/bitsandbytes.h"
#include "common/weights/safetensors.h"
#include "common/weights/settings.h"
#include "common/weights/torch_file.h"

// In transformers' order of preference.
static const struct format {
    enum catalog_kind kind;
    const char *name;
    bool is_index;
    bool (*list)(struct catalog *, const struct stored_file *, struct error *);
} formats[] = {
    {CATALOG_MODEL, "model.safetensors", false, safetensors_list},
    {CATALOG_MODEL, "model.safetensors.index.json", true, safetensors_list},
    {CATALOG_MODEL, "pytorch_model.bin", false, torch_file_list},
    {CATALOG_MODEL, "pytorch_model.bin.index.json", true, torch_file_list},
    {CATALOG_ADAPTER, "adapter_model.safetensors", false, safetensors_list},
    {CATALOG_ADAPTER, "adapter_model.bin", false, torch_file_list},
    {CATALOG_CARRIED, CARRIED_FILE, false, safetensors_list},
};

const char *catalog_file_name(size_t index) {
    bool loads = index < COUNT_OF(formats) && formats[index].kind != CATALOG_CARRIED;
    return loads ? formats[index].name : NULL;
}

bool catalog_is_in(const char *folder, enum catalog_kind kind) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++)
        if (format->kind == kind && folder_has(folder, format->name))
            return true;
    return false;
}

bool stored_check(const struct stored_file *file, int64_t offset, int64_t bytes,
                  struct error *error) {
    if (offset <= file->bytes && bytes <= file->bytes - offset)
        return true;
    error_set(error, "the file is cut off: it has %" PRId64 " bytes, and needs at least %" PRIu64,
              file->bytes, (uint64_t)offset + (uint64_t)bytes);
    return error_hint(error, "download or copy it again");
}

bool stored_read(const struct stored_file *file, int64_t offset, int64_t bytes, void *to,
                 struct error *error) {
    if (!stored_check(file, offset, bytes, error))
        return false;
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pread(file->descriptor, (char *)to + done, bytes - done, offset + done);
        if (count == 0)
            return error_set(error, "the file was cut off after it was opened");
        if (count < 0 && errno != EINTR)
            return error_system(error, "cannot read the file");
        done += larger(count, 0);
    }
    return true;
}

bool stored_tensor_read(const struct stored_tensor *tensor, int64_t offset, int64_t bytes, void *to,
                        struct error *error) {
    if (tensor->nf4)
        return bitsandbytes_read(tensor, offset / 4, bytes / 4, to, error);
    return stored_read(tensor->file, tensor->offset + offset, bytes, to, error);
}

void stored_tensor_free(struct stored_tensor *tensor) {
    free(tensor->name);
    free(tensor->nf4);
}

int64_t stored_elements(const struct stored_tensor *tensor) {
    int64_t elements = 1;
    for (int32_t i = 0; i < tensor->dimensions; i++)
        if (tensor->sizes[i] < 0 || __builtin_mul_overflow(elements, tensor->sizes[i], &elements) ||
            elements > (int64_t)1 << 48)
            return -1;
    return elements;
}

int64_t stored_bytes(const struct stored_tensor *tensor) {
    if (tensor->dtype == DTYPE_COUNT)
        return tensor->other_bytes ? tensor->other_bytes : -1;
    return stored_elements(tensor) * dtype_bytes(tensor->dtype);
}

enum { COMPARED_VALUES = 1 << 13 };

static bool read_floats(const struct stored_tensor *tensor, int64_t first, int64_t count, float *to,
                        struct error *error) {
    float stored[COMPARED_VALUES];
    int64_t bytes = dtype_bytes(tensor->dtype);
    if (!stored_tensor_read(tensor, first * bytes, count * bytes, stored, error))
        return error_context(error, "%s", tensor->file->path);
    dtype_convert(to, DTYPE_FP32, stored, tensor->dtype, count);
    return true;
}

bool stored_is_zero(const struct stored_tensor *tensor, bool *zero, struct error *error) {
    *zero = tensor->dtype != DTYPE_COUNT && tensor->order != STORED_SCATTERED;
    int64_t elements = stored_elements(tensor);
    for (int64_t first = 0; *zero && first < elements; first += COMPARED_VALUES) {
        float values[COMPARED_VALUES] = {0};
        int64_t count = smaller(COMPARED_VALUES, elements - first);
        if (!read_floats(tensor, first, count, values, error))
            return false;
        for (int64_t i = 0; i < count; i++)
            *zero &= values[i] == 0;
    }
    return true;
}

static bool lie_alike(const struct stored_tensor *one, const struct stored_tensor *other) {
    return one->dtype != DTYPE_COUNT && other->dtype != DTYPE_COUNT &&
           one->order != STORED_SCATTERED && one->order == other->order &&
           one->dimensions == other->dimensions &&
           memcmp(one->sizes, other->sizes, one->dimensions * sizeof one->sizes[0]) == 0;
}

bool stored_equal(const struct stored_tensor *one, const struct stored_tensor *other, bool *equal,
                  struct error *error) {
    *equal = one && other ? lie_alike(one, other) : one == other;
    if (!*equal || !one || (one->file == other->file && one->offset == other->offset))
        return true;
    int64_t elements = stored_elements(one);
    for (int64_t first = 0; *equal && first < elements; first += COMPARED_VALUES) {
        float ours[COMPARED_VALUES], theirs[COMPARED_VALUES];
        int64_t count = smaller(COMPARED_VALUES, elements - first);
        if (!read_floats(one, first, count, ours, error) ||
            !read_floats(other, first, count, theirs, error))
            return false;
        *equal = memcmp(ours, theirs, count * sizeof(float)) == 0;
    }
    return true;
}

static bool check_not_pointer(const struct stored_file *file, struct error *error) {
    static const char pointer[] = "version https://git-lfs";
    char start[sizeof pointer] = "";
    if (!stored_read(file, 0, smaller(file->bytes, sizeof start - 1), start, error))
        return false;
    if (strcmp(start, pointer) != 0)
        return true;
    error_set(error, "the file is a Git LFS pointer, not the weights");
    return error_hint(error, "run `git lfs pull` in its folder");
}

static bool add_file(struct catalog *catalog, const char *folder, const char *name,
                     const struct format *format, struct error *error) {
    struct stored_file *file = NEW(struct stored_file, 1);
    ARRAY_PUSH(&catalog->files, file);
    file->path = path_join(folder, name);
    file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return error_system(error, "cannot read %s", file->path);
    file->bytes = status.st_size;
    return (check_not_pointer(file, error) && format->list(catalog, file, error)) ||
           error_context(error, "%s", file->path);
}

// Collects the names of an index's files, as the keys of `names`.
static bool list_shards(const json_t *index, json_t *names, struct error *error) {
    json_t *map = json_object_get(index, "weight_map"), *file;
    if (json_object_size(map) == 0)
        return error_set(error, "weight_map is missing or empty");
    const char *tensor;
    json_object_foreach(map, tensor, file) {
        if (!json_is_string(file) || strchr(json_string_value(file), '/'))
            return settings_refuse(map, tensor, "and must name a file in the same folder", error);
        json_object_set_new(names, json_string_value(file), json_null());
    }
    return json_object_size(names) <= MAX_STORED_FILES ||
           error_set(error, "weight_map names more than the limit of %d files", MAX_STORED_FILES);
}

static bool add_shards(struct catalog *catalog, const char *folder, const struct format *format,
                       struct error *error) {
    char *path = path_join(folder, format->name);
    json_t *index = settings_read(path, error), *names = json_object();
    bool ok = index && (list_shards(index, names, error) || error_context(error, "%s", path));
    for (void *at = json_object_iter(names); ok && at; at = json_object_iter_next(names, at))
        ok = add_file(catalog, folder, json_object_iter_key(at), format, error);
    json_decref(names);
    json_decref(index);
    free(path);
    return ok;
}

bool catalog_open(struct catalog *catalog, const char *folder, enum catalog_kind kind,
                  struct error *error) {
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        if (format->kind != kind || !folder_has(folder, format->name))
            continue;
        bool listed = format->is_index ? add_shards(catalog, folder, format, error)
                                       : add_file(catalog, folder, format->name, format, error);
        return listed && (bitsandbytes_join(catalog, error) || error_context(error, "%s", folder));
    }
    if (kind == CATALOG_ADAPTER)
        return error_set(error, "%s: the folder has no adapter_model.safetensors or .bin", folder);
    error_set(error,
              "%s: the folder has no model.safetensors or pytorch_model.bin, whole or in "
              "shards",
              folder);
    return error_hint(error, "to start from random weights, set the model's `init` to \"random\"");
}

void catalog_close(struct catalog *catalog) {
    for (size_t i = 0; i < catalog->tensors.count; i++)
        stored_tensor_free(&catalog->tensors.items[i]);
    for (size_t i = 0; i < catalog->files.count; i++) {
        struct stored_file *file = catalog->files.items[i];
        if (file->descriptor >= 0)
            close(file->descriptor);
        free(file->path);
        free(file);
    }
    ARRAY_FREE(&catalog->tensors);
    ARRAY_FREE(&catalog->files);
}
