// Finds files, chooses their format, reads plain text, and holds what the formats share.
#include "coordinator/data/source.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/glob.h"
#include "coordinator/data/saved_folder.h"
#include "coordinator/data/stream.h"

bool source_find(const char *pattern, const char *split, struct source_paths *paths,
                 struct error *error) {
    struct path_list found = {0};
    bool ok = glob_find(pattern, &found, error), any = found.count > 0;
    for (size_t i = 0; ok && i < found.count; i++) {
        if (saved_folder_is(found.items[i]))
            ok = saved_folder_find(found.items[i], split, paths, error);
        else
            ARRAY_PUSH(paths, text_copy(found.items[i]));
    }
    path_list_free(&found);
    if (!ok || any)
        return ok;
    error_set(error, "no file matches %s", pattern);
    return error_hint(error, "a relative path starts at the folder of the configuration file, or "
                             "from Python at the working directory; a "
                             "data set on the hub is hf://datasets/OWNER/NAME");
}

void source_paths_free(struct source_paths *paths) {
    for (size_t i = 0; i < paths->count; i++)
        free(paths->items[i]);
    ARRAY_FREE(paths);
}

static bool read_lines(struct source *source, struct error *error) {
    struct stream stream;
    if (!stream_open(&stream, source->path, error))
        return false;
    struct buffer line = {0};
    bool ok = true;
    while (ok && !source->satisfied) {
        int64_t place = stream.line;
        enum line_result result = stream_read_line(&stream, &line, error);
        if (result != LINE_READ) {
            ok = result == LINE_NONE;
            break;
        }
        if (strspn(line.data, " \t") == line.bytes)
            continue;
        json_t *text = source_string(line.data, line.bytes, error);
        json_t *row = json_pack("{so*}", "text", text);
        ok = text ? source_take_object(source, row, place, error)
                  : source_blame(source->path, place, error);
        json_decref(row);
    }
    buffer_free(&line);
    return stream_close(&stream, ok, error);
}

// The first that matches, whatever the letter case.
static const struct format {
    const char *pattern, *unit;
    bool (*read)(struct source *source, struct error *error);
} formats[] = {
    {"*.parquet", "row", source_read_parquet},
    {"*.@(arrow|arrows|feather|ipc)", "row", source_read_arrow},
    {"*.[ct]sv?(.gz)", "line", source_read_table},
    {"*.txt?(.gz)", "line", read_lines},
    {"*", "line", source_read_json},
};

static const struct format *format_of(const char *path) {
    const struct format *format = formats;
    while (fnmatch(format->pattern, path, FNM_CASEFOLD | FNM_EXTMATCH) != 0)
        format++;
    return format;
}

bool source_read(struct source *source, struct error *error) {
    if (path_is_folder(source->path)) {
        error_set(error, "%s is a folder, and not one from save_to_disk", source->path);
        return error_hint(error, "name its files with a glob, such as %s/*.jsonl", source->path);
    }
    return format_of(source->path)->read(source, error);
}

bool source_blame(const char *path, int64_t place, struct error *error) {
    return error_context(error, "%s, %s %" PRId64, path, format_of(path)->unit, place);
}

bool source_take_object(struct source *source, const json_t *row, int64_t place,
                        struct error *error) {
    char *json = json_dumps(row, JSON_COMPACT);
    INVARIANT(json);
    bool ok = source->take(source, json, strlen(json), place, error);
    free(json);
    return ok;
}

json_t *source_string(const char *text, size_t bytes, struct error *error) {
    bool has_nul = memchr(text, '\0', bytes) != NULL;
    json_t *string = has_nul ? NULL : json_stringn(text, bytes);
    if (!string) {
        error_set(error, has_nul ? "the text has a NUL byte" : "the text is not UTF-8");
        error_hint(error, "save the file as plain text in UTF-8");
    }
    return string;
}

bool source_row_too_large(struct error *error) {
    error_set(error, "the row is larger than the limit of %d MiB", ROW_MAX_BYTES >> 20);
    return error_hint(error, "split it, or look for a quote or bracket that is never closed");
}
