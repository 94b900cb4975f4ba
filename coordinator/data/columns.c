// Applies data.columns, and finds columns whatever their letter case.
#include "coordinator/data/columns.h"

#include <string.h>
#include <strings.h>

#include "common/base/memory.h"

static const char *const usual_names[] = {
    "messages", "prompt", "prompt_ids", "completion", "chosen",        "rejected", "instruction",
    "input",    "output", "text",       "answer",     "conversations", "tools",
};

json_t *columns_known(const json_t *renames, const struct jinja_template *prompt_template) {
    json_t *known = json_object(), *path;
    for (size_t i = 0; i < COUNT_OF(usual_names); i++)
        json_object_set_new(known, usual_names[i], json_true());
    const char *name;
    json_object_foreach((json_t *)renames, name, path) {
        json_object_set_new(known, json_string_value(path), json_true());
    }
    if (prompt_template)
        jinja_add_names(prompt_template, known);
    return known;
}

// A key of an object, exact if there is one, or an index into a list.
static json_t *find_member(const json_t *parent, const char *name, size_t bytes) {
    if (json_is_array(parent))
        return bytes && strspn(name, "0123456789") == bytes
                   ? json_array_get(parent, strtoul(name, NULL, 10))
                   : NULL;
    json_t *value = json_object_getn(parent, name, bytes);
    if (value)
        return value;
    const char *key;
    json_object_foreach((json_t *)parent, key, value) {
        if (strlen(key) == bytes && strncasecmp(key, name, bytes) == 0)
            return value;
    }
    return NULL;
}

// A name that itself holds dots, as in a flattened table, comes before the path that it spells.
static json_t *find_path(const json_t *parent, const char *path) {
    while (parent) {
        json_t *value = find_member(parent, path, strlen(path));
        const char *dot = strchr(path, '.');
        if (value || !dot)
            return value;
        parent = find_member(parent, path, dot - path);
        path = dot + 1;
    }
    return NULL;
}

void columns_list(const json_t *row, struct buffer *list) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)row, name, value) {
        buffer_printf(list, "%s\"%s\"%s", list->bytes ? ", " : "", name,
                      json_is_null(value) ? " (null)" : "");
    }
    if (!list->bytes)
        buffer_printf(list, "no columns");
}

bool columns_missing(const json_t *row, const char *needed, struct error *error) {
    struct buffer list = {0};
    columns_list(row, &list);
    error_set(error, "the row needs %s, and has %s", needed, list.data);
    buffer_free(&list);
    return error_hint(error, "data.columns says which column is which, such as "
                             "{\"prompt\": \"question\"}");
}

bool columns_rename(json_t *row, const json_t *renames, struct error *error) {
    json_t *added = json_object(), *path; // kept apart, so that two columns can swap names
    const char *name;
    bool ok = true;
    json_object_foreach((json_t *)renames, name, path) {
        if (ok && json_object_set(added, name, find_path(row, json_string_value(path))) != 0) {
            char *needed = text_format("\"%s\" for data.columns.%s", json_string_value(path), name);
            ok = columns_missing(row, needed, error);
            free(needed);
        }
    }
    json_object_update_new(row, added);
    for (size_t i = 0; i < COUNT_OF(usual_names); i++) {
        json_t *value = find_member(row, usual_names[i], strlen(usual_names[i]));
        if (value)
            json_object_set(row, usual_names[i], value);
    }
    return ok;
}

json_t *columns_get(const json_t *row, const char *name) {
    json_t *value = json_object_get(row, name);
    return json_is_null(value) ? NULL : value;
}

json_t *columns_find(const json_t *row, const char *path) {
    json_t *value = find_path(row, path);
    return json_is_null(value) ? NULL : value;
}

bool columns_has_value(const json_t *value) {
    return json_is_number(value) || json_is_boolean(value) ||
           json_string_length(value) + json_array_size(value) + json_object_size(value) > 0;
}

json_t *columns_scalar_text(const json_t *value) {
    char *spelling = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    json_t *string = json_string(spelling);
    free(spelling);
    return string;
}
