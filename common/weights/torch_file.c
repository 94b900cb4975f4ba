// Lists the tensors in a file of torch.save's. A pickle describes each tensor as a view of a
// storage, which is a flat array that the file keeps elsewhere under a key.
#include "common/weights/torch_file.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <zip.h>

#include "common/base/number.h"
#include "common/weights/pickle.h"

#define REBUILD_TENSOR "torch._utils._rebuild_tensor_v2"
#define REBUILD_PARAMETER "torch._utils._rebuild_parameter"

static const struct storage_type {
    const char *global;
    enum dtype dtype;
    int64_t bytes;
} storage_types[] = {
    {"torch.FloatStorage", DTYPE_FP32, 4},  {"torch.BFloat16Storage", DTYPE_BF16, 2},
    {"torch.HalfStorage", DTYPE_FP16, 2},   {"torch.DoubleStorage", DTYPE_COUNT, 8},
    {"torch.LongStorage", DTYPE_COUNT, 8},  {"torch.IntStorage", DTYPE_COUNT, 4},
    {"torch.ShortStorage", DTYPE_COUNT, 2}, {"torch.CharStorage", DTYPE_COUNT, 1},
    {"torch.ByteStorage", DTYPE_COUNT, 1},  {"torch.BoolStorage", DTYPE_COUNT, 1},
};

// A tensor whose offset still counts from the start of its storage.
struct view {
    struct stored_tensor tensor;
    const char *name, *key;
    int64_t storage_bytes;
};

// One file while it is read.
struct archive {
    const struct stored_file *file;
    unsigned char *pickled;
    struct pickle_stream stream;
    ARRAY(struct view) views;
    json_t *storages; // by key: {"bytes"}, as the pickle has it, and "offset" once that is found
};

static const struct storage_type *find_storage_type(const char *global) {
    for (size_t i = 0; i < COUNT_OF(storage_types); i++)
        if (strcmp(global, storage_types[i].global) == 0)
            return &storage_types[i];
    return NULL;
}

static bool is_known(const char *global) {
    return find_storage_type(global) || strcmp(global, REBUILD_TENSOR) == 0 ||
           strcmp(global, REBUILD_PARAMETER) == 0 || strcmp(global, "collections.OrderedDict") == 0;
}

static bool is_call(const struct pickle_value *value, const char *global) {
    return value && value->kind == PICKLE_CALL && strcmp(value->text, global) == 0;
}

// -1 unless the item is a count that a real file could have.
static int64_t count_at(const struct pickle_value *sequence, size_t index) {
    const struct pickle_value *item = pickle_item(sequence, index, PICKLE_INTEGER);
    return item && item->integer >= 0 && item->integer <= (int64_t)1 << 48 ? item->integer : -1;
}

static bool is_dense(const struct stored_tensor *tensor, const struct pickle_value *strides,
                     enum stored_order order) {
    int64_t expected = 1;
    for (int32_t i = 0; i < tensor->dimensions; i++) {
        int32_t dimension = order == STORED_BY_ROWS ? tensor->dimensions - 1 - i : i;
        if (tensor->sizes[dimension] != 1 && count_at(strides, dimension) != expected)
            return false;
        if (__builtin_mul_overflow(expected, tensor->sizes[dimension], &expected))
            return false;
    }
    return true;
}

// `arguments` are (storage, first element, sizes, strides, ...), and the storage is a reference to
// ("storage", type, key, device, elements).
static bool parse_view(const struct pickle_value *arguments, struct view *view) {
    const struct pickle_value *storage = pickle_item(arguments, 0, PICKLE_REFERENCE);
    const struct pickle_value *sizes = pickle_item(arguments, 2, PICKLE_SEQUENCE);
    const struct pickle_value *strides = pickle_item(arguments, 3, PICKLE_SEQUENCE);
    if (!storage || !sizes || sizes->items.count > MAX_STORED_DIMENSIONS)
        return false;
    const struct pickle_value *global = pickle_item(storage->argument, 1, PICKLE_GLOBAL);
    const struct pickle_value *key = pickle_item(storage->argument, 2, PICKLE_TEXT);
    const struct storage_type *type = global ? find_storage_type(global->text) : NULL;
    int64_t first = count_at(arguments, 1), stored = count_at(storage->argument, 4);
    if (!type || !key || first < 0 || stored < 0)
        return false;

    struct stored_tensor *tensor = &view->tensor;
    view->key = key->text;
    view->storage_bytes = stored * type->bytes;
    tensor->offset = first * type->bytes;
    tensor->dtype = type->dtype;
    snprintf(tensor->type_name, sizeof tensor->type_name, "%s", type->global);
    tensor->dimensions = (int32_t)sizes->items.count;
    for (int32_t i = 0; i < tensor->dimensions; i++)
        tensor->sizes[i] = count_at(sizes, i);
    int64_t elements = stored_elements(tensor);
    tensor->order = is_dense(tensor, strides, STORED_BY_ROWS)      ? STORED_BY_ROWS
                    : is_dense(tensor, strides, STORED_BY_COLUMNS) ? STORED_BY_COLUMNS
                                                                   : STORED_SCATTERED;
    return elements >= 0 && (tensor->order == STORED_SCATTERED || first + elements <= stored);
}

// -1 if the storage or the field is not known.
static int64_t storage_field(const struct archive *archive, const char *key, const char *field) {
    const json_t *value = json_object_get(json_object_get(archive->storages, key), field);
    return value ? json_integer_value(value) : -1;
}

static void set_storage_offset(struct archive *archive, const char *key, int64_t offset) {
    json_object_set_new(json_object_get(archive->storages, key), "offset", json_integer(offset));
}

static bool add_view(struct archive *archive, const char *name, const struct pickle_value *value,
                     struct error *error) {
    if (is_call(value, REBUILD_PARAMETER))
        value = pickle_item(value->argument, 0, PICKLE_CALL);
    if (!is_call(value, REBUILD_TENSOR)) {
        error_set(error, "\"%s\" is not a tensor, so the file is not a plain state_dict", name);
        return error_hint(error, "save the model with transformers' save_pretrained");
    }
    struct view view = {.tensor.file = archive->file, .name = name};
    bool ok = parse_view(value->argument, &view);
    if (ok && !json_object_get(archive->storages, view.key))
        json_object_set_new(archive->storages, view.key,
                            json_pack("{sI}", "bytes", (json_int_t)view.storage_bytes));
    if (!ok || storage_field(archive, view.key, "bytes") != view.storage_bytes)
        return error_set(error, "the pickle's entry for %s is damaged", name);
    ARRAY_PUSH(&archive->views, view);
    return true;
}

static const struct pickle_value *next_pickle(struct archive *archive, struct error *error) {
    const struct pickle_value *value = pickle_next(&archive->stream, error);
    if (archive->stream.exhausted && archive->stream.bytes == MAX_HEADER_BYTES)
        error_set(error, "the pickle is larger than the limit of %d bytes", MAX_HEADER_BYTES);
    return value;
}

static bool read_state_dict(struct archive *archive, struct error *error) {
    const struct pickle_value *state = next_pickle(archive, error);
    if (!state)
        return false;
    if (state->kind != PICKLE_DICTIONARY && state->kind != PICKLE_CALL)
        return error_set(error, "the file does not hold a state_dict");
    if (state->items.count / 2 > MAX_STORED_TENSORS)
        return error_set(error, "the file has more than the limit of %d tensors",
                         MAX_STORED_TENSORS);
    for (size_t i = 0; i < state->items.count; i += 2) {
        const struct pickle_value *name = state->items.items[i];
        if (name->kind != PICKLE_TEXT)
            return error_set(error, "the file does not hold a state_dict");
        if (!add_view(archive, name->text, state->items.items[i + 1], error))
            return false;
    }
    return true;
}

// Makes room for as much of `bytes` as the limit allows, for the caller to fill.
static int64_t start_stream(struct archive *archive, uint64_t bytes) {
    size_t kept = bytes < MAX_HEADER_BYTES ? bytes : MAX_HEADER_BYTES;
    archive->pickled = NEW(unsigned char, kept + 1);
    archive->stream =
        (struct pickle_stream){.data = archive->pickled, .bytes = kept, .is_known = is_known};
    return (int64_t)kept;
}

// Five pickles: a magic number, a version, the host's properties, the state_dict, and the storages'
// keys. Then the storages in that order, each after an 8-byte count of its elements.
static bool read_legacy(struct archive *archive, struct error *error) {
    int64_t bytes = start_stream(archive, archive->file->bytes);
    if (!stored_read(archive->file, 0, bytes, archive->pickled, error))
        return false;
    for (int skipped = 0; skipped < 3; skipped++)
        if (!next_pickle(archive, error))
            return false;
    const struct pickle_value *keys =
        read_state_dict(archive, error) ? next_pickle(archive, error) : NULL;
    if (!keys)
        return false;

    int64_t offset = (int64_t)archive->stream.position;
    for (size_t i = 0; i < keys->items.count; i++) {
        const struct pickle_value *key = pickle_item(keys, i, PICKLE_TEXT);
        bytes = key ? storage_field(archive, key->text, "bytes") : -1;
        if (bytes < 0)
            return error_set(error, "the list of storages is damaged");
        if (!stored_check(archive->file, offset + 8, bytes, error))
            return false;
        set_storage_offset(archive, key->text, offset + 8);
        offset += 8 + bytes;
    }
    return true;
}

static bool read_entry(zip_t *zip, const zip_stat_t *entry, void *to, int64_t bytes,
                       struct error *error) {
    zip_file_t *contents = zip_fopen_index(zip, entry->index, 0);
    bool ok = contents && zip_fread(contents, to, bytes) == bytes;
    if (contents)
        zip_fclose(contents);
    return ok || error_set(error, "the archive's %s is damaged", entry->name);
}

// Every entry is in one folder, whose name varies.
static bool find_entry(zip_t *zip, const char *subfolder, const char *name, zip_stat_t *entry,
                       struct error *error) {
    const char *first = zip_get_name(zip, 0, 0);
    char *path = text_format("%.*s/%s%s", first ? (int)strcspn(first, "/") : 0, first ? first : "",
                             subfolder, name);
    bool found = zip_stat(zip, path, 0, entry) == 0;
    free(path);
    return found || error_set(error, "the archive has no %s%s", subfolder, name);
}

// Storages are read in place, since reading through libzip runs at the speed of its checksum. It
// does not tell where an entry's data lies, but reading one byte leaves `stream` just past that.
static bool locate_storage(struct archive *archive, zip_t *zip, FILE *stream, const char *key,
                           struct error *error) {
    zip_stat_t entry;
    if (!find_entry(zip, "data/", key, &entry, error))
        return false;
    if (entry.comp_method != ZIP_CM_STORE)
        return error_set(error, "the archive is compressed, which torch.save never does");
    int64_t bytes = storage_field(archive, key, "bytes"), probed = smaller(bytes, 1);
    if (entry.size < (uint64_t)bytes)
        return error_set(error, "the archive's %s is shorter than its tensor", entry.name);
    char first;
    if (!read_entry(zip, &entry, &first, probed, error))
        return false;
    int64_t offset = ftello(stream) - probed;
    set_storage_offset(archive, key, offset);
    return stored_check(archive->file, offset, bytes, error);
}

static bool read_entries(struct archive *archive, zip_t *zip, FILE *stream, struct error *error) {
    zip_stat_t entry;
    if (!find_entry(zip, "", "data.pkl", &entry, error))
        return false;
    int64_t bytes = start_stream(archive, entry.size);
    bool ok =
        read_entry(zip, &entry, archive->pickled, bytes, error) && read_state_dict(archive, error);
    for (size_t i = 0; ok && i < archive->views.count; i++)
        ok = locate_storage(archive, zip, stream, archive->views.items[i].key, error);
    return ok;
}

static bool read_zip(struct archive *archive, struct error *error) {
    FILE *stream = fopen(archive->file->path, "rbe");
    if (!stream)
        return error_system(error, "cannot read the file");
    zip_source_t *source = zip_source_filep_create(stream, 0, -1, NULL); // takes the stream
    zip_t *zip = source ? zip_open_from_source(source, ZIP_RDONLY, NULL) : NULL;
    if (!zip) {
        zip_source_free(source);
        error_set(error, "the file is cut off or damaged: its archive has no readable directory");
        return error_hint(error, "download or copy it again");
    }
    bool ok = read_entries(archive, zip, stream, error);
    zip_discard(zip);
    return ok;
}

static bool read_archive(struct archive *archive, struct error *error) {
    static const char legacy_magic[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    char start[32];
    if (!stored_read(archive->file, 0, sizeof start, start, error))
        return false;
    if (memcmp(start, "PK", 2) == 0)
        return read_zip(archive, error);
    if (memmem(start, sizeof start, legacy_magic, sizeof legacy_magic - 1))
        return read_legacy(archive, error);
    return error_set(error, "not a PyTorch checkpoint");
}

bool torch_file_list(struct catalog *catalog, const struct stored_file *file, struct error *error) {
    struct archive archive = {.file = file, .storages = json_object()};
    bool ok = read_archive(&archive, error);
    for (size_t i = 0; ok && i < archive.views.count; i++) {
        struct view *view = &archive.views.items[i];
        int64_t offset = storage_field(&archive, view->key, "offset");
        ok = offset >= 0 || error_set(error, "the file has no data for %s", view->name);
        view->tensor.offset += offset;
        view->tensor.name = text_copy(view->name);
        ARRAY_PUSH(&catalog->tensors, view->tensor);
    }
    json_decref(archive.storages);
    ARRAY_FREE(&archive.views);
    pickle_free(&archive.stream);
    free(archive.pickled);
    return ok;
}
