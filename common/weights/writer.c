// Writes units into safetensors files. Every tensor's place is planned first, so units can come in
// any order and none is kept. Headers are written last, so an unfinished file never loads.
#include "common/weights/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/base/text.h"
#include "common/weights/adapter.h"
#include "common/weights/safetensors.h"

#define HUB_SHARD_BYTES INT64_C(5000000000)

struct shard {
    json_t *header;
    int64_t data_bytes;
    struct buffer encoded; // the header
    char *name, *path;
    int descriptor;
    int64_t flushed_bytes;
    int flush_errno; // or 0
};

struct unit_plan {
    struct slices slices;
    struct place {
        size_t shard;
        int64_t start; // in bytes, after the header
    } * places;        // of each slice
    bool written;
};

struct weights_writer {
    char *folder;
    enum dtype dtype;
    int32_t unit_count;
    struct unit_plan *units, *replaced; // the second from the base's units
    ARRAY(struct shard) shards;
};

// The last shard, or a new one if `bytes` more would take that past the limit.
static size_t choose_shard(struct weights_writer *writer, int64_t bytes, int64_t limit) {
    size_t count = writer->shards.count;
    if (count == 0 || writer->shards.items[count - 1].data_bytes + bytes > limit)
        ARRAY_PUSH(&writer->shards,
                   (struct shard){.header = safetensors_new_header(), .descriptor = -1});
    return writer->shards.count - 1;
}

static void plan_slices(struct weights_writer *writer, const struct weights_export *export,
                        struct unit_plan *plan) {
    int64_t limit = export->shard_bytes ? export->shard_bytes : HUB_SHARD_BYTES;
    plan->places = NEW(struct place, plan->slices.count);
    for (size_t i = 0; i < plan->slices.count; i++) {
        const struct slice *slice = &plan->slices.items[i];
        struct slice_form form = slice_form(slice);
        int64_t bytes = form.lines * form.length * dtype_bytes(export->dtype);
        // PEFT reads an adapter from one file only.
        plan->places[i].shard = choose_shard(writer, bytes, export->lora ? INT64_MAX : limit);
        struct shard *shard = &writer->shards.items[plan->places[i].shard];
        plan->places[i].start = shard->data_bytes;

        char *name = slice_stored_name(export->shape, slice, export->lora != NULL);
        safetensors_describe(shard->header, name, export->dtype, slice->sizes, slice->dimensions,
                             shard->data_bytes, bytes);
        shard->data_bytes += bytes;
        free(name);
    }
}

// PEFT unties a module that it is told to save. So tied embeddings are not listed, and are written
// under both names, as PEFT writes resized ones.
static void list_replaced(const struct weights_export *export, int32_t unit, struct slices *slices,
                          json_t *saved_modules) {
    const struct model_shape *shape = export->shape;
    struct slices all = slices_of_unit(shape, NULL, unit);
    for (const struct slice *slice = all.items; slice < all.items + all.count; slice++) {
        if (!(export->replaced & module_bit(slice->module)) ||
            (slice->module == MODULE_HEAD && shape->head == HEAD_SCALAR))
            continue;
        ARRAY_PUSH(slices, *slice);
        if (slice->tensor == TENSOR_TOKENS && shape->tied && shape->head == HEAD_LOGITS) {
            struct slice head = *slice;
            head.module = MODULE_HEAD;
            snprintf(head.name, sizeof head.name, LOGITS_HEAD_NAME);
            ARRAY_PUSH(slices, head);
        } else if (text_ends_with(slice->name, ".weight")) {
            char *path = slice_module_path(shape, slice);
            json_array_append_new(saved_modules, json_string(path));
            free(path);
        }
    }
    ARRAY_FREE(&all);
}

static bool fail_to_write(const struct shard *shard, struct error *error) {
    bool full = errno == ENOSPC || errno == EDQUOT;
    error_system(error, "cannot write %s", shard->path);
    if (full)
        error_hint(error, "the file needs %.1f MB: make room on that disk",
                   (double)shard->data_bytes / 1e6);
    return false;
}

static bool create_shard(struct weights_writer *writer, size_t index, bool is_adapter,
                         struct error *error) {
    struct shard *shard = &writer->shards.items[index];
    size_t count = writer->shards.count;
    shard->name = count > 1
                      ? text_format("model-%05zu-of-%05zu.safetensors", index + 1, count)
                      : text_copy(is_adapter ? "adapter_model.safetensors" : "model.safetensors");
    shard->path = path_join(writer->folder, shard->name);
    safetensors_encode(shard->header, &shard->encoded);
    shard->descriptor = open(shard->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (shard->descriptor < 0)
        return fail_to_write(shard, error);
    // Where the file system cannot reserve space, a full disk shows at a later write instead.
    int64_t bytes = (int64_t)shard->encoded.bytes + shard->data_bytes;
    if (fallocate(shard->descriptor, 0, 0, bytes) == 0 ||
        (errno != ENOSPC && errno != EDQUOT && errno != EFBIG))
        return true;
    fail_to_write(shard, error);
    unlink(shard->path); // it may hold all the space that was left
    return false;
}

struct weights_writer *weights_create(const struct weights_export *export, struct error *error) {
    struct weights_writer *writer = NEW(struct weights_writer, 1);
    writer->folder = text_copy(export->folder);
    writer->dtype = export->dtype;
    writer->unit_count = export->shape->layers + 2;
    writer->units = NEW(struct unit_plan, writer->unit_count);
    writer->replaced = NEW(struct unit_plan, writer->unit_count);
    json_t *saved_modules = json_array();
    for (int32_t unit = 0; unit < writer->unit_count; unit++) {
        writer->units[unit].slices = slices_of_unit(export->shape, export->lora, unit);
        list_replaced(export, unit, &writer->replaced[unit].slices, saved_modules);
        plan_slices(writer, export, &writer->units[unit]);
        plan_slices(writer, export, &writer->replaced[unit]);
    }

    bool ok = folder_make(export->folder, error) &&
              (!export->lora || adapter_write_config(export->folder, export->shape, export->lora,
                                                     export->base_model, saved_modules, error));
    json_decref(saved_modules);
    for (size_t i = 0; ok && i < writer->shards.count; i++)
        ok = create_shard(writer, i, export->lora != NULL, error);
    if (ok)
        return writer;
    weights_writer_close(writer);
    return NULL;
}

static bool write_at(const struct shard *shard, int64_t offset, const char *from, int64_t bytes,
                     struct error *error) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pwrite(shard->descriptor, from + done, bytes - done, offset + done);
        if (count < 0 && errno != EINTR)
            return fail_to_write(shard, error);
        done += larger(count, 0);
    }
    return true;
}

// Values go to the file through `arranged` if they need moving, and through `stored` if they need
// converting.
static bool write_slice(const struct weights_writer *writer, const struct unit_plan *plan,
                        size_t index, const struct unit_layout *layout, const char *unit,
                        struct error *error) {
    const struct slice *slice = &plan->slices.items[index];
    enum dtype dtype = slice_tensor(slice, layout).format;
    const char *values = unit + slice_offset(slice, layout);
    const struct shard *shard = &writer->shards.items[plan->places[index].shard];
    struct slice_form form = slice_form(slice);
    int64_t block = form.block_lines * form.length, value_bytes = dtype_bytes(writer->dtype);
    int64_t offset = (int64_t)shard->encoded.bytes + plan->places[index].start;
    char *arranged = form.verbatim ? NULL : memory_new(block, dtype_bytes(dtype));
    char *stored = writer->dtype == dtype ? NULL : memory_new(block, value_bytes);
    bool ok = true;
    for (int64_t first = 0; ok && first < form.lines; first += form.block_lines) {
        int64_t lines = smaller(form.block_lines, form.lines - first);
        int64_t start = first * form.length, count = lines * form.length;
        const char *from = arranged ? arranged : values + start * dtype_bytes(dtype);
        if (arranged)
            slice_extract(slice, first, lines, dtype, arranged, values);
        if (stored)
            dtype_convert(stored, writer->dtype, from, dtype, count);
        ok = write_at(shard, offset + start * value_bytes, stored ? stored : from,
                      count * value_bytes, error);
    }
    free(arranged);
    free(stored);
    return ok;
}

static bool write_slices(const struct weights_writer *writer, struct unit_plan *plan,
                         const struct unit_layout *layout, const void *from, struct error *error) {
    for (size_t i = 0; i < plan->slices.count; i++)
        if (!write_slice(writer, plan, i, layout, from, error))
            return false;
    plan->written = true;
    return true;
}

bool weights_write_unit(struct weights_writer *writer, const struct layout *layout, int32_t unit,
                        const void *from, struct error *error) {
    INVARIANT(unit >= 0 && unit < writer->unit_count);
    return write_slices(writer, &writer->units[unit], layout_unit(layout, unit), from, error);
}

bool weights_write_replaced(struct weights_writer *writer, const struct layout *base, int32_t unit,
                            const void *from, struct error *error) {
    INVARIANT(unit >= 0 && unit < writer->unit_count);
    return write_slices(writer, &writer->replaced[unit], layout_unit(base, unit), from, error);
}

bool weights_flush_some(struct weights_writer *writer) {
    enum { FLUSH_BYTES = 64 << 20 };
    for (size_t i = 0; i < writer->shards.count; i++) {
        struct shard *shard = &writer->shards.items[i];
        if (shard->flushed_bytes >= (int64_t)shard->encoded.bytes + shard->data_bytes)
            continue;
        // The kernel reports a failed write only once, so it is kept for weights_finish.
        if (sync_file_range(shard->descriptor, shard->flushed_bytes, FLUSH_BYTES,
                            SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                                SYNC_FILE_RANGE_WAIT_AFTER) != 0 &&
            (errno == EIO || errno == ENOSPC || errno == EDQUOT))
            shard->flush_errno = errno;
        shard->flushed_bytes += FLUSH_BYTES;
        return true;
    }
    return false;
}

static bool write_index(const struct weights_writer *writer, struct error *error) {
    json_t *map = json_object(), *entry;
    json_int_t bytes = 0;
    for (size_t i = 0; i < writer->shards.count; i++) {
        const struct shard *shard = &writer->shards.items[i];
        const char *name;
        json_object_foreach(shard->header, name, entry) {
            json_object_set_new(map, name, json_string(shard->name));
        }
        bytes += shard->data_bytes;
    }
    json_object_del(map, SAFETENSORS_METADATA);
    bool ok = safetensors_write_index(writer->folder, map, bytes, error);
    json_decref(map);
    return ok;
}

bool weights_finish(struct weights_writer *writer, struct error *error) {
    for (int32_t unit = 0; unit < writer->unit_count; unit++) {
        INVARIANT(writer->units[unit].written || writer->units[unit].slices.count == 0);
        INVARIANT(writer->replaced[unit].written || writer->replaced[unit].slices.count == 0);
    }
    for (size_t i = 0; i < writer->shards.count; i++) {
        const struct shard *shard = &writer->shards.items[i];
        if (!write_at(shard, 0, shard->encoded.data, (int64_t)shard->encoded.bytes, error))
            return false;
        errno = shard->flush_errno;
        if (errno || fsync(shard->descriptor) != 0)
            return fail_to_write(shard, error);
    }
    return writer->shards.count == 1 || write_index(writer, error);
}

static void free_plans(struct unit_plan *plans, int32_t count) {
    for (int32_t unit = 0; unit < count; unit++) {
        ARRAY_FREE(&plans[unit].slices);
        free(plans[unit].places);
    }
    free(plans);
}

void weights_writer_close(struct weights_writer *writer) {
    if (!writer)
        return;
    for (size_t i = 0; i < writer->shards.count; i++) {
        struct shard *shard = &writer->shards.items[i];
        if (shard->descriptor >= 0)
            close(shard->descriptor);
        json_decref(shard->header);
        buffer_free(&shard->encoded);
        free(shard->name);
        free(shard->path);
    }
    ARRAY_FREE(&writer->shards);
    free_plans(writer->units, writer->unit_count);
    free_plans(writer->replaced, writer->unit_count);
    free(writer->folder);
    free(writer);
}
