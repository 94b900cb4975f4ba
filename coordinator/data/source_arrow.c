// Reads Arrow and Parquet files through the module in arrow/.
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/data/arrow/module.h"
#include "coordinator/data/source.h"

// The program's run path leads to it. It stays loaded until the process ends.
static arrow_reader *load_module(struct error *error) {
    void *library = dlopen("libbaton-arrow.so", RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, "baton_arrow_read") : NULL;
    if (!symbol) {
        error_set(error, "this build cannot read Parquet or Arrow: %s", dlerror());
        error_hint(error, "build with -Darrow=enabled, which needs g++ and pip; for Parquet, "
                          "BATON_DUCKDB may name DuckDB's library instead; or use JSON Lines");
    }
    arrow_reader *read;
    memcpy(&read, &symbol, sizeof read);
    return read;
}

struct reading {
    struct source *source;
    int64_t rows;
    bool ok;
    struct error *error;
};

static bool take_row(void *context, const char *json, size_t bytes, const json_t *type) {
    struct reading *reading = context;
    type = source_may_have_absent_fields(type) ? type : NULL;
    reading->ok =
        source_take_typed(reading->source, json, bytes, type, ++reading->rows, reading->error);
    return reading->ok && !reading->source->satisfied;
}

static bool read_file(arrow_reader *read, struct source *source, bool is_parquet,
                      struct error *error) {
    if (!read)
        return error_context(error, "%s", source->path);
    if (access(source->path, R_OK) != 0)
        return error_system(error, "cannot read %s", source->path);
    struct reading reading = {source, 0, true, error};
    struct arrow_request request = {source->path, is_parquet, ROW_MAX_BYTES, take_row, &reading};
    if (read(&request, error))
        return reading.ok;
    error_hint(error, "check that the file was written or downloaded to its end, and is no Git LFS "
                      "pointer");
    return error_context(error, "%s: not readable as %s", source->path,
                         is_parquet ? "Parquet" : "Arrow");
}

bool source_read_arrow(struct source *source, struct error *error) {
    return read_file(load_module(error), source, false, error);
}

bool source_read_parquet(struct source *source, struct error *error) {
    const char *duckdb = getenv("BATON_DUCKDB");
    if (duckdb && duckdb[0])
        return source_read_with_duckdb(source, duckdb, error);
    arrow_reader *read = load_module(error);
    if (!read && dlopen("libduckdb.so", RTLD_NOW | RTLD_LOCAL))
        return source_read_with_duckdb(source, "libduckdb.so", error);
    return read_file(read, source, true, error);
}
