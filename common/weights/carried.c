// Carries tensors over in a safetensors file of their own, which an export's index lists.
#include "common/weights/carried.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/base/text.h"
#include "common/weights/safetensors.h"
#include "common/weights/slices.h"
#include "common/weights/tensor_index.h"

static const char *const processor_files[] = {"preprocessor_config.json", "processor_config.json",
                                              "video_preprocessor_config.json"};

struct carried {
    struct buffer processor[COUNT_OF(processor_files)]; // empty for a file that is not there
    struct catalog catalog;
    ARRAY(const struct stored_tensor *) tensors;
    int written; // the newest copy of the tensors, to which the next can be a link; or -1
};

static bool is_of_module(const char *name, const char *module) {
    return text_starts_with(name, module) && name[strlen(module)] == '.';
}

// `name` is as the index has it.
static bool is_carried(const struct model_shape *shape, const char *name) {
    static const char *const heads[] = {"lm_head", "score", "v_head", "value_head"};
    const struct architecture *architecture = architecture_of(shape);
    if (!shape->wrapper)
        return is_of_module(name, "mtp");
    bool is_ours = text_starts_with(name, architecture->layer_prefix);
    for (const struct module *module = architecture->modules; module->name; module++)
        is_ours |= is_of_module(name, module->name);
    for (size_t i = 0; i < COUNT_OF(heads); i++)
        is_ours |= is_of_module(name, heads[i]);
    return !is_ours;
}

static bool choose_tensors(struct carried *carried, const struct model_shape *shape,
                           struct error *error) {
    struct tensor_index index;
    bool ok = tensor_index_open(&index, &carried->catalog, shape, error);
    const char *name;
    json_t *place;
    json_object_foreach(index.unclaimed, name, place) {
        if (!ok || !is_carried(shape, name))
            continue;
        const struct stored_tensor *tensor = tensor_index_find(&index, name);
        ARRAY_PUSH(&carried->tensors, tensor);
        if (stored_bytes(tensor) < 0 || tensor->order != STORED_BY_ROWS) {
            error_set(error, "%s is in a form that Baton cannot copy to an export", tensor->name);
            ok = error_hint(error, "save the model as safetensors");
        }
    }
    tensor_index_close(&index);
    return ok;
}

static bool open_tensors(struct carried *carried, const char *folder,
                         const struct model_shape *shape, struct error *error) {
    enum catalog_kind kind = catalog_is_in(folder, CATALOG_MODEL) ? CATALOG_MODEL : CATALOG_CARRIED;
    if (!catalog_is_in(folder, kind))
        return true;
    bool ok = catalog_open(&carried->catalog, folder, kind, error) &&
              (choose_tensors(carried, shape, error) || error_context(error, "%s", folder));
    if (carried->tensors.count == 0)
        catalog_close(&carried->catalog);
    return ok;
}

struct carried *carried_open(const char *folder, const struct model_shape *shape, bool with_weights,
                             struct error *error) {
    struct carried *carried = NEW(struct carried, 1);
    carried->written = -1;
    bool ok = !with_weights || open_tensors(carried, folder, shape, error);
    for (size_t i = 0; ok && shape->wrapper && i < COUNT_OF(processor_files); i++) {
        char *path = path_join(folder, processor_files[i]);
        ok = !path_exists(path) || file_read(path, 16 * MIB, &carried->processor[i], error);
        free(path);
    }
    if (ok)
        return carried;
    carried_close(carried);
    return NULL;
}

bool carried_has_tensors(const struct carried *carried) {
    return carried->tensors.count > 0;
}

static struct buffer encode_header(const struct carried *carried) {
    json_t *header = safetensors_new_header();
    int64_t start = 0;
    for (size_t i = 0; i < carried->tensors.count; i++) {
        safetensors_describe_copy(header, carried->tensors.items[i], start);
        start += stored_bytes(carried->tensors.items[i]);
    }
    struct buffer encoded = {0};
    safetensors_encode(header, &encoded);
    json_decref(header);
    return encoded;
}

// A failure to write shows in the stream's state.
static bool copy_tensor(const struct stored_tensor *tensor, FILE *stream, struct error *error) {
    char *block = NEW(char, MIB);
    int64_t bytes = stored_bytes(tensor);
    bool ok = true;
    for (int64_t at = 0; ok && !ferror(stream) && at < bytes; at += MIB) {
        int64_t count = smaller(MIB, bytes - at);
        ok = stored_tensor_read(tensor, at, count, block, error);
        fwrite(block, 1, count, stream);
    }
    free(block);
    return ok || error_context(error, "%s", tensor->file->path);
}

static bool copy_tensors(const struct carried *carried, const char *path, struct error *error) {
    FILE *stream = fopen(path, "wbe");
    if (!stream)
        return error_system(error, "cannot write %s", path);
    struct buffer header = encode_header(carried);
    fwrite(header.data, 1, header.bytes, stream);
    buffer_free(&header);
    bool ok = true;
    for (size_t i = 0; ok && i < carried->tensors.count; i++)
        ok = copy_tensor(carried->tensors.items[i], stream, error);
    if (ok && (ferror(stream) || fflush(stream) != 0 || fsync(fileno(stream)) != 0))
        ok = error_system(error, "cannot write %s", path);
    fclose(stream);
    return ok;
}

// A vision tower can take a gigabyte, so a job copies it once if the file system has links.
static bool write_tensors(struct carried *carried, const char *folder, struct error *error) {
    char *path = path_join(folder, CARRIED_FILE);
    char *earlier = text_format("/proc/self/fd/%d", carried->written);
    unlink(path); // writing through a link would spoil the other copies
    bool linked = linkat(AT_FDCWD, earlier, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
    bool ok = linked || copy_tensors(carried, path, error);
    if (ok) {
        if (carried->written >= 0)
            close(carried->written);
        carried->written = open(path, O_RDONLY | O_CLOEXEC);
    }
    free(earlier);
    free(path);
    return ok;
}

// transformers reads no index beside a model.safetensors, so that becomes a shard.
static bool write_index(const struct carried *carried, const char *folder, struct error *error) {
    static const char only_shard[] = "model-00001-of-00001.safetensors";
    char *whole = path_join(folder, "model.safetensors"), *shard = path_join(folder, only_shard);
    bool was_whole = path_exists(whole);
    struct catalog catalog = {0};
    bool ok = catalog_open(&catalog, folder, CATALOG_MODEL, error) &&
              (!was_whole || path_commit(whole, shard, error));
    json_t *map = json_object();
    int64_t bytes = 0;
    for (size_t i = 0; i < catalog.tensors.count; i++) {
        const struct stored_tensor *tensor = &catalog.tensors.items[i];
        const char *file = was_whole ? only_shard : strrchr(tensor->file->path, '/') + 1;
        json_object_set_new(map, tensor->name, json_string(file));
        bytes += stored_bytes(tensor);
    }
    for (size_t i = 0; i < carried->tensors.count; i++) {
        json_object_set_new(map, carried->tensors.items[i]->name, json_string(CARRIED_FILE));
        bytes += stored_bytes(carried->tensors.items[i]);
    }
    ok = ok && safetensors_write_index(folder, map, bytes, error);
    json_decref(map);
    catalog_close(&catalog);
    free(shard);
    free(whole);
    return ok;
}

bool carried_write(struct carried *carried, const char *folder, struct error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(processor_files); i++) {
        const struct buffer *contents = &carried->processor[i];
        char *path = path_join(folder, processor_files[i]);
        ok = !contents->bytes || file_write(path, contents->data, contents->bytes, error);
        free(path);
    }
    if (!ok || carried->tensors.count == 0)
        return ok;
    return write_tensors(carried, folder, error) &&
           (!catalog_is_in(folder, CATALOG_MODEL) || write_index(carried, folder, error));
}

void carried_close(struct carried *carried) {
    if (!carried)
        return;
    for (size_t i = 0; i < COUNT_OF(processor_files); i++)
        buffer_free(&carried->processor[i]);
    if (carried->written >= 0)
        close(carried->written);
    ARRAY_FREE(&carried->tensors);
    catalog_close(&carried->catalog);
    free(carried);
}
