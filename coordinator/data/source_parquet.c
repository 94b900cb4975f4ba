// Reads Parquet through DuckDB, loaded at run time so that only those who use it need it.
#include <dlfcn.h>
#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/data/source.h"

// What is used of the C interface of DuckDB 1.x. Handles are opaque, and a status of 0 is success.
struct duckdb_result {
    void *opaque[6];
};

struct duckdb_string {
    uint32_t bytes;
    char text[12]; // the text if it fits; otherwise its first four bytes, then a pointer to it
};

struct duckdb {
    int (*open)(const char *path, void **database);
    int (*connect)(void *database, void **connection);
    int (*query)(void *connection, const char *sql, struct duckdb_result *result);
    int (*prepare)(void *connection, const char *sql, void **statement);
    const char *(*prepare_error)(void *statement);
    int (*execute_prepared_streaming)(void *statement, struct duckdb_result *result);
    const char *(*result_error)(struct duckdb_result *result);
    void *(*fetch_chunk)(struct duckdb_result result);
    uint64_t (*data_chunk_get_size)(void *chunk);
    void *(*data_chunk_get_vector)(void *chunk, uint64_t column);
    const struct duckdb_string *(*vector_get_data)(void *vector);
    void (*destroy_data_chunk)(void **chunk);
    void (*destroy_result)(struct duckdb_result *result);
    void (*destroy_prepare)(void **statement);
    void (*disconnect)(void **connection);
    void (*close)(void **database);
};

#define SYMBOL(name) \
    { "duckdb_" #name, offsetof(struct duckdb, name) }
static const struct {
    const char *name;
    size_t offset;
} symbols[] = {
    SYMBOL(open),
    SYMBOL(connect),
    SYMBOL(query),
    SYMBOL(prepare),
    SYMBOL(prepare_error),
    SYMBOL(execute_prepared_streaming),
    SYMBOL(result_error),
    SYMBOL(fetch_chunk),
    SYMBOL(data_chunk_get_size),
    SYMBOL(data_chunk_get_vector),
    SYMBOL(vector_get_data),
    SYMBOL(destroy_data_chunk),
    SYMBOL(destroy_result),
    SYMBOL(destroy_prepare),
    SYMBOL(disconnect),
    SYMBOL(close),
};

// The library stays loaded: it does not survive being closed and opened again.
static bool load(struct duckdb *duckdb, const char *path, struct error *error) {
    const char *name = getenv("BATON_DUCKDB");
    void *library = dlopen(name && *name ? name : "libduckdb.so", RTLD_NOW | RTLD_LOCAL);
    bool ok = library != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        memcpy((char *)duckdb + symbols[i].offset, &function, sizeof function);
        ok = function != NULL;
    }
    if (ok)
        return true;
    error_set(error, "%s: reading Parquet needs DuckDB's library: %s", path, dlerror());
    error_hint(error, "install libduckdb 1.x, and set BATON_DUCKDB to the path of libduckdb.so or, "
                      "for conda-forge's, add its folder to LD_LIBRARY_PATH; or use JSON Lines");
    return false;
}

static bool unreadable(const char *path, const char *cause, struct error *error) {
    cause = cause ? cause : "DuckDB does not start";
    return error_set(error, "%s: not readable as Parquet: %.*s", path, (int)strcspn(cause, "\n"),
                     cause);
}

static bool take_rows(const struct duckdb *duckdb, struct duckdb_result *result,
                      struct source *source, struct error *error) {
    int64_t place = 0;
    bool ok = true;
    for (void *chunk; ok && !source->satisfied && (chunk = duckdb->fetch_chunk(*result));) {
        const struct duckdb_string *rows =
            duckdb->vector_get_data(duckdb->data_chunk_get_vector(chunk, 0));
        uint64_t count = duckdb->data_chunk_get_size(chunk);
        for (uint64_t i = 0; ok && !source->satisfied && i < count; i++) {
            const char *json = rows[i].text;
            if (rows[i].bytes > sizeof rows[i].text)
                memcpy(&json, rows[i].text + 4, sizeof json);
            place++;
            if (rows[i].bytes > ROW_MAX_BYTES)
                ok = source_row_too_large(error) || source_blame(source->path, place, error);
            else
                ok = source->take(source, json, rows[i].bytes, place, error);
        }
        duckdb->destroy_data_chunk(&chunk);
    }
    return ok;
}

bool source_read_parquet(struct source *source, struct error *error) {
    struct duckdb duckdb;
    if (!load(&duckdb, source->path, error))
        return false;
    int file = open(source->path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return error_system(error, "cannot read %s", source->path);
    // Named by its descriptor, the file's path cannot be taken for SQL, a glob or an address.
    char *sql = text_format(
        "SELECT to_json(baton_row) FROM read_parquet('/proc/self/fd/%d') AS baton_row", file);
    const char *settings = "SET threads = 1; SET autoinstall_known_extensions = false";
    void *database = NULL, *connection = NULL, *statement = NULL;
    struct duckdb_result result = {0};
    bool ok;
    if (duckdb.open(NULL, &database) || duckdb.connect(database, &connection) ||
        duckdb.query(connection, settings, NULL))
        ok = unreadable(source->path, NULL, error);
    else if (duckdb.prepare(connection, sql, &statement))
        ok = unreadable(source->path, duckdb.prepare_error(statement), error);
    else if (duckdb.execute_prepared_streaming(statement, &result))
        ok = unreadable(source->path, duckdb.result_error(&result), error);
    else
        ok = take_rows(&duckdb, &result, source, error);
    if (ok && duckdb.result_error(&result)) // damage further in shows only as an early end
        ok = unreadable(source->path, duckdb.result_error(&result), error);
    duckdb.destroy_result(&result);
    duckdb.destroy_prepare(&statement);
    duckdb.disconnect(&connection);
    duckdb.close(&database);
    free(sql);
    close(file);
    return ok;
}
