// A Parquet or Arrow column has one type, so each tool call in it has the arguments of all the
// others, as nulls. This takes them out again, so that a template writes the call as it was given.
#include <strings.h>

#include "coordinator/data/source.h"

// Where a value lies. Messages and tools come in lists, under any column's name.
enum scope { ANYWHERE, IN_LIST, RENDERED };

// Templates write out all that lies below these keys. Elsewhere a null stays, as a reward written
// for TRL or verl expects.
static const struct {
    const char *key;
    enum scope within;
} rendered_keys[] = {
    {"chat_template_kwargs", ANYWHERE},
    {"function_call", ANYWHERE},
    {"functions", ANYWHERE},
    {"tool_calls", ANYWHERE},
    {"tools", ANYWHERE},
    {"arguments", IN_LIST},
    {"content", IN_LIST},
    {"function", IN_LIST},
    {"parameters", IN_LIST},
};

static enum scope scope_of_field(enum scope scope, const char *key) {
    for (size_t i = 0; i < COUNT_OF(rendered_keys); i++)
        if (scope >= rendered_keys[i].within && strcasecmp(key, rendered_keys[i].key) == 0)
            return RENDERED;
    return scope;
}

static enum scope scope_of_item(enum scope scope) {
    return scope == ANYWHERE ? IN_LIST : scope;
}

static bool has_rendered_struct(const json_t *type, enum scope scope) {
    if (json_is_array(type))
        return has_rendered_struct(json_array_get(type, 0), scope_of_item(scope));
    const char *key;
    json_t *field_type;
    json_object_foreach((json_t *)type, key, field_type) {
        if (scope == RENDERED || has_rendered_struct(field_type, scope_of_field(scope, key)))
            return true;
    }
    return false;
}

bool source_may_have_absent_fields(const json_t *type) {
    return has_rendered_struct(type, ANYWHERE);
}

// Only a struct's fields go: in a map, or in a column of JSON, a null was written on purpose.
static bool drop_nulls(json_t *value, const json_t *type, enum scope scope) {
    bool dropped = false;
    for (size_t i = 0; json_is_array(type) && i < json_array_size(value); i++)
        if (drop_nulls(json_array_get(value, i), json_array_get(type, 0), scope_of_item(scope)))
            dropped = true;
    const char *key;
    json_t *field_type;
    json_object_foreach((json_t *)type, key, field_type) {
        json_t *field = json_object_get(value, key);
        if (scope == RENDERED && json_is_null(field)) {
            json_object_del(value, key);
            dropped = true;
        } else if (field && drop_nulls(field, field_type, scope_of_field(scope, key))) {
            dropped = true;
        }
    }
    return dropped;
}

bool source_take_typed(struct source *source, const char *json, size_t bytes, const json_t *type,
                       int64_t place, struct error *error) {
    if (bytes > ROW_MAX_BYTES)
        return source_row_too_large(error) || source_blame(source->path, place, error);
    json_t *row = type ? source_parse(json, bytes, error) : NULL;
    bool ok = row && drop_nulls(row, type, ANYWHERE)
                  ? source_take_object(source, row, place, error)
                  : source->take(source, json, bytes, place, error);
    json_decref(row);
    return ok;
}
