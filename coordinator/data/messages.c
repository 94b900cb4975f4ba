// Checks messages, and evens out the ways in which files write them.
#include "coordinator/data/messages.h"

#include <ctype.h>
#include <string.h>

#include "coordinator/data/columns.h"
#include "coordinator/data/source.h"

// Parquet gives every message the keys of all, as nulls, which templates would take for values.
static json_t *without_nulls(const json_t *object) {
    json_t *clean = json_object(), *value;
    const char *key;
    json_object_foreach((json_t *)object, key, value) {
        if (!json_is_null(value) || strcmp(key, "content") == 0)
            json_object_set(clean, key, value);
    }
    return clean;
}

static json_t *usual_role(const char *role, bool share_gpt) {
    char *lower = text_copy(role);
    for (char *letter = lower; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    bool human = share_gpt && strcmp(lower, "human") == 0;
    bool gpt = share_gpt && strcmp(lower, "gpt") == 0;
    json_t *usual = json_string(human ? "user" : gpt ? "assistant" : lower);
    free(lower);
    return usual;
}

// ShareGPT writes {"from": "human", "value"} for {"role": "user", "content"}.
static json_t *read_message(const json_t *item) {
    bool share_gpt = !columns_get(item, "role");
    const char *role = json_string_value(json_object_get(item, share_gpt ? "from" : "role"));
    json_t *content = json_object_get(item, share_gpt ? "value" : "content");
    if (!role ||
        !(json_is_string(content) || json_is_array(content) || columns_get(item, "tool_calls")))
        return NULL;
    json_t *message = without_nulls(item);
    json_object_set_new(message, "role", usual_role(role, share_gpt));
    json_object_set(message, "content", content);
    return message;
}

json_t *messages_read(const json_t *column, const char *name, struct error *error) {
    if (json_array_size(column) == 0) {
        error_set(error, "\"%s\" must be a string or a list of one or more messages", name);
        return NULL;
    }
    json_t *messages = json_array();
    for (size_t i = 0; i < json_array_size(column); i++) {
        if (json_array_append_new(messages, read_message(json_array_get(column, i))) != 0) {
            error_set(error, "item %zu of \"%s\" is not a message", i + 1, name);
            error_hint(error, "a message looks like {\"role\": \"user\", \"content\": \"Hello\"}");
            json_decref(messages);
            return NULL;
        }
    }
    return messages;
}

// Tools differ in shape from row to row, so data sets often keep them as the text of their JSON.
static bool read_structure(const json_t *columns, const char *name, json_type type, json_t **value,
                           struct error *error) {
    json_t *column = columns_get(columns, name);
    *value = NULL;
    if (!column || (json_is_string(column) && json_string_length(column) == 0))
        return true;
    *value = json_is_string(column)
                 ? source_parse(json_string_value(column), json_string_length(column), error)
                 : json_incref(column);
    if (*value && json_typeof(*value) == type)
        return true;
    error_set(error, "\"%s\" must be %s, or the JSON text of one", name,
              type == JSON_ARRAY ? "a list" : "an object");
    return error_hint(error, "the chat template gets this column; if it is not meant to, rename it "
                             "in the file");
}

json_t *messages_variables(const json_t *columns, struct error *error) {
    json_t *kwargs = NULL, *tools = NULL, *variables = NULL;
    if (read_structure(columns, "chat_template_kwargs", JSON_OBJECT, &kwargs, error) &&
        read_structure(columns, "tools", JSON_ARRAY, &tools, error)) {
        variables = without_nulls(kwargs);
        if (json_array_size(tools))
            json_object_set(variables, "tools", tools);
    }
    json_decref(kwargs);
    json_decref(tools);
    return variables;
}
