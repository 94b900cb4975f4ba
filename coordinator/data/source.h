// Data files of any format, read as a stream of rows. Each row comes out as the text of a JSON
// object, so nothing after this knows the format.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/base/memory.h"

enum { ROW_MAX_BYTES = 64 << 20, ROW_MAX_DEPTH = 64 };

struct source {
    const char *path;
    // The keys of this object are the column names that mark a table's header line.
    const json_t *known_columns;
    // Takes a row that starts at `place`. Returning false ends the reading with that error.
    bool (*take)(struct source *source, const char *json, size_t bytes, int64_t place,
                 struct error *error);
    void *context;
    bool satisfied; // set by `take` when it wants no more rows
};

// Empty when zeroed.
struct source_paths {
    char **items;
    size_t count, capacity;
};

// Adds the file of that name, or else those that the glob matches, of which there must be some. A
// folder from `save_to_disk` stands for its files, or for those of its `split`.
bool source_find(const char *pattern, const char *split, struct source_paths *paths,
                 struct error *error);
void source_paths_free(struct source_paths *paths);

// Picks the format by the file's extension.
bool source_read(struct source *source, struct error *error);

// Puts "PATH, line PLACE" before the message, or "row" where the format has no lines.
bool source_blame(const char *path, int64_t place, struct error *error);

// Parses a row's text. NaN and Infinity become null, and integers past 64 bits strings.
json_t *source_parse(const char *json, size_t bytes, struct error *error);

// For the formats.
bool source_read_json(struct source *source, struct error *error);
bool source_read_table(struct source *source, struct error *error);
bool source_read_arrow(struct source *source, struct error *error);
bool source_read_parquet(struct source *source, struct error *error);
bool source_read_with_duckdb(struct source *source, const char *library, struct error *error);
bool source_take_object(struct source *source, const json_t *row, int64_t place,
                        struct error *error);
json_t *source_string(const char *text, size_t bytes, struct error *error);
bool source_row_too_large(struct error *error);

// A Parquet or Arrow row's `type` is an object of types for a struct, a list of one type for a
// list, and null for anything else. The second takes a row without such fields; its `type` may be
// NULL if the first is false.
bool source_may_have_absent_fields(const json_t *type);
bool source_take_typed(struct source *source, const char *json, size_t bytes, const json_t *type,
                       int64_t place, struct error *error);
