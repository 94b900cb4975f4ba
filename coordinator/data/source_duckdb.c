// Reads Parquet through DuckDB, for those who name its library or have built without Arrow.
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

enum { DUCKDB_LIST = 24, DUCKDB_STRUCT = 25 };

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
    void *(*column_logical_type)(struct duckdb_result *result, uint64_t column);
    int (*get_type_id)(void *type);
    void *(*list_type_child_type)(void *type);
    uint64_t (*struct_type_child_count)(void *type);
    char *(*struct_type_child_name)(void *type, uint64_t index);
    void *(*struct_type_child_type)(void *type, uint64_t index);
    void (*free)(void *memory);
    void (*destroy_logical_type)(void **type);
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
    SYMBOL(column_logical_type),
    SYMBOL(get_type_id),
    SYMBOL(list_type_child_type),
    SYMBOL(struct_type_child_count),
    SYMBOL(struct_type_child_name),
    SYMBOL(struct_type_child_type),
    SYMBOL(free),
    SYMBOL(destroy_logical_type),
    SYMBOL(destroy_data_chunk),
    SYMBOL(destroy_result),
    SYMBOL(destroy_prepare),
    SYMBOL(disconnect),
    SYMBOL(close),
};

// The library stays loaded: it does not survive being closed and opened again.
static bool load(struct duckdb *duckdb, const char *name, const char *path, struct error *error) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    bool ok = library != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        memcpy((char *)duckdb + symbols[i].offset, &function, sizeof function);
        ok = function != NULL;
    }
    if (ok)
        return true;
    error_set(error, "%s: BATON_DUCKDB needs DuckDB's library: %s", path, dlerror());
    error_hint(error,
               "unset BATON_DUCKDB to use Baton's own reader; or give the path of libduckdb.so "
               "1.x and, for conda-forge's, add its folder to LD_LIBRARY_PATH");
    return false;
}

static bool unreadable(const char *path, const char *cause, struct error *error) {
    cause = cause ? cause : "DuckDB does not start";
    return error_set(error, "%s: not readable as Parquet: %.*s", path, (int)strcspn(cause, "\n"),
                     cause);
}

// Destroys `type`, and gives it in the form that source.h describes.
static json_t *describe_type(const struct duckdb *duckdb, void *type) {
    json_t *description = json_null();
    if (duckdb->get_type_id(type) == DUCKDB_LIST) {
        description = json_pack("[o]", describe_type(duckdb, duckdb->list_type_child_type(type)));
    } else if (duckdb->get_type_id(type) == DUCKDB_STRUCT) {
        description = json_object();
        for (uint64_t i = 0; i < duckdb->struct_type_child_count(type); i++) {
            char *name = duckdb->struct_type_child_name(type, i);
            json_object_set_new(description, name,
                                describe_type(duckdb, duckdb->struct_type_child_type(type, i)));
            duckdb->free(name);
        }
    }
    duckdb->destroy_logical_type(&type);
    return description;
}

// The type of the table's rows, or NULL if they need no change. A file that cannot be read fails
// the next query too.
static json_t *read_row_type(const struct duckdb *duckdb, void *connection, const char *table) {
    char *sql = text_format("SELECT baton_row FROM %s LIMIT 0", table);
    struct duckdb_result result = {0};
    json_t *type = NULL;
    if (duckdb->query(connection, sql, &result) == 0)
        type = describe_type(duckdb, duckdb->column_logical_type(&result, 0));
    duckdb->destroy_result(&result);
    free(sql);
    if (source_may_have_absent_fields(type))
        return type;
    json_decref(type);
    return NULL;
}

static bool take_rows(const struct duckdb *duckdb, struct duckdb_result *result, const json_t *type,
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
            ok = source_take_typed(source, json, rows[i].bytes, type, ++place, error);
        }
        duckdb->destroy_data_chunk(&chunk);
    }
    return ok;
}

static bool read_table(const struct duckdb *duckdb, void *connection, const char *table,
                       struct source *source, struct error *error) {
    json_t *type = read_row_type(duckdb, connection, table);
    char *sql = text_format("SELECT to_json(baton_row) FROM %s", table);
    void *statement = NULL;
    struct duckdb_result result = {0};
    bool ok;
    if (duckdb->prepare(connection, sql, &statement))
        ok = unreadable(source->path, duckdb->prepare_error(statement), error);
    else if (duckdb->execute_prepared_streaming(statement, &result))
        ok = unreadable(source->path, duckdb->result_error(&result), error);
    else
        ok = take_rows(duckdb, &result, type, source, error);
    if (ok && duckdb->result_error(&result)) // damage further in shows only as an early end
        ok = unreadable(source->path, duckdb->result_error(&result), error);
    duckdb->destroy_result(&result);
    duckdb->destroy_prepare(&statement);
    free(sql);
    json_decref(type);
    return ok;
}

bool source_read_with_duckdb(struct source *source, const char *library, struct error *error) {
    struct duckdb duckdb;
    if (!load(&duckdb, library, source->path, error))
        return false;
    int file = open(source->path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return error_system(error, "cannot read %s", source->path);
    // Named by its descriptor, the file's path cannot be taken for SQL, a glob or an address.
    char *table = text_format("read_parquet('/proc/self/fd/%d') AS baton_row", file);
    const char *settings = "SET threads = 1; SET autoinstall_known_extensions = false";
    void *database = NULL, *connection = NULL;
    bool ok;
    if (duckdb.open(NULL, &database) || duckdb.connect(database, &connection) ||
        duckdb.query(connection, settings, NULL))
        ok = unreadable(source->path, NULL, error);
    else
        ok = read_table(&duckdb, connection, table, source, error);
    duckdb.disconnect(&connection);
    duckdb.close(&database);
    free(table);
    close(file);
    return ok;
}
