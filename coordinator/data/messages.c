// Checks messages, and evens out the ways in which files write them.
#include "coordinator/data/messages.h"

#include <ctype.h>
#include <strings.h>

#include "common/base/text.h"
#include "coordinator/data/columns.h"
#include "coordinator/data/source.h"
#include "coordinator/text/message.h"

#define SPACE " \t\r\n"
#define ROLE_OF_CALLS "function_call" // LLaMA-Factory's, for a turn whose text is its calls as JSON

static const struct {
    const char *given, *usual;
} role_names[] = {
    {"human", "user"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"bot", "assistant"},
    {"model", "assistant"},
    {"ai", "assistant"},
    {"tool_call", ROLE_OF_CALLS},
    {"function", "tool"},
    {"function_response", "tool"},
    {"tool_response", "tool"},
};

// What a part of the content can be, and the member that holds its text.
static const struct part_kind {
    const char *type, *member;
    bool is_reasoning;
} part_kinds[] = {
    {"text", "text", false},        {"input_text", "text", false}, {"output_text", "text", false},
    {"refusal", "refusal", false},  {"text", "value", false},      {"text", "content", false},
    {"thinking", "thinking", true}, {"thinking", "text", true},    {"reasoning", "text", true},
    {"reasoning", "value", true},
};

// The members that say whether a turn is trained: OpenAI's, Axolotl's two, and verl's.
static const char *const weight_names[] = {"weight", "training", "train", "loss_mask"};

json_t *structure_read(const json_t *value) {
    const char *text = json_string_value(value);
    const char *first = text ? text + strspn(text, SPACE) : "";
    struct error ignored;
    json_t *structure = *first == '[' || *first == '{'
                            ? source_parse(text, json_string_length(value), &ignored)
                            : NULL;
    return structure ? structure : json_incref((json_t *)value);
}

bool structure_opens(const char *text) {
    text += strspn(text, SPACE);
    if (*text != '[' && *text != '{')
        return false;
    char next = text[1 + strspn(text + 1, SPACE)];
    return next && strchr(*text == '[' ? "{]\"'" : "\"'", next);
}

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

static bool looks_like_message(const json_t *item) {
    return json_is_string(json_object_get(item, "role")) ||
           (json_is_string(json_object_get(item, "from")) && json_object_get(item, "value"));
}

static bool is_python(const char *text) {
    static const char *const starts[] = {"[{'role':", "[{'content':", "[{'from':"};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (text_starts_with(text, starts[i]))
            return true;
    return false;
}

bool messages_are_spelled(const json_t *string) {
    if (!json_is_string(string))
        return false;
    json_t *list = structure_read(string);
    bool spelled = looks_like_message(json_array_get(list, 0));
    json_decref(list);
    return spelled || is_python(json_string_value(string));
}

static void read_role(json_t *message) {
    bool share_gpt = !json_object_get(message, "role");
    char *role =
        text_copy(json_string_value(json_object_get(message, share_gpt ? "from" : "role")));
    for (char *letter = role; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    // Under "role", GLM's templates know this name themselves.
    const char *usual = share_gpt && strcmp(role, "observation") == 0 ? "tool" : role;
    for (size_t i = 0; i < COUNT_OF(role_names); i++)
        if (strcmp(role, role_names[i].given) == 0)
            usual = role_names[i].usual;
    json_object_set_new(message, "role", json_string(usual));
    if (!columns_get(message, "content"))
        json_object_set(message, "content", json_object_get(message, "value"));
    free(role);
}

static const struct part_kind *kind_of_part(const json_t *part) {
    const char *type = json_string_value(json_object_get(part, "type"));
    for (const struct part_kind *kind = part_kinds; kind < part_kinds + COUNT_OF(part_kinds);
         kind++)
        if (strcmp(type ? type : "text", kind->type) == 0 &&
            json_is_string(json_object_get(part, kind->member)))
            return kind;
    return NULL;
}

static bool is_media(const json_t *part) {
    const char *type = json_string_value(json_object_get(part, "type"));
    return type && (strstr(type, "image") || strstr(type, "audio") || strstr(type, "video"));
}

static bool refuse_part(const json_t *part, size_t index, struct error *error) {
    const char *type = json_string_value(json_object_get(part, "type"));
    if (!type)
        error_set(error, "part %zu of its content has no \"text\"", index + 1);
    else
        error_set(error, "part %zu of its content is of type \"%.40s\", and %s", index + 1, type,
                  is_media(part) ? "Baton takes no images, audio or video" : "has no text");
    return error_hint(error, "a part looks like {\"type\": \"text\", \"text\": \"Hello\"}");
}

// Leaves the parts of text in the content, and moves those of reasoning to their member.
static bool read_parts(json_t *message, const json_t *given, struct error *error) {
    json_t *parts = json_array();
    struct buffer reasoning = {0};
    string_append(&reasoning, message_reasoning(message));
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(given); i++) {
        json_t *part = json_array_get(given, i);
        const struct part_kind *kind = kind_of_part(part);
        json_t *text = kind ? json_object_get(part, kind->member) : part;
        if (!json_is_string(text))
            ok = refuse_part(part, i, error);
        else if (kind && kind->is_reasoning)
            string_append(&reasoning, text);
        else
            json_array_append_new(parts, json_pack("{ss sO}", "type", "text", "text", text));
    }
    if (reasoning.bytes)
        json_object_set_new(message, "reasoning_content", string_from_buffer(&reasoning));
    json_t *nothing = json_object_get(message, "tool_calls") ? json_null() : json_string("");
    json_object_set(message, "content", json_array_size(parts) ? parts : nothing);
    json_decref(nothing);
    buffer_free(&reasoning);
    json_decref(parts);
    return ok;
}

// A tool's result may be any JSON. It is parts only if it says so.
static bool is_tool_data(const json_t *message, const json_t *content) {
    bool typed = json_array_size(content) > 0;
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        typed = typed && json_object_get(part, "type") && (kind_of_part(part) || is_media(part));
    }
    return message_is_of(message, FAMILY_TOOL) && !typed;
}

static bool read_content(json_t *message, struct error *error) {
    json_t *content = columns_get(message, "content"),
           *refusal = json_object_get(message, "refusal");
    if (json_is_string(refusal) && !message_has_text(message))
        return json_object_set(message, "content", refusal) == 0;
    if (json_is_string(content) || (!content && json_object_get(message, "tool_calls")))
        return true;
    if (!content && message_reasoning(message))
        return json_object_set_new(message, "content", json_string("")) == 0;
    if (!content) {
        error_set(error, "its content is null or missing, and it has no tool calls");
        return error_hint(error, "give it a text, even an empty one, or remove the message");
    }
    if (!json_is_array(content) && !json_is_object(content))
        return json_object_set_new(message, "content", columns_scalar_text(content)) == 0;
    if (is_tool_data(message, content))
        return true;
    json_t *parts = json_is_array(content) ? json_incref(content) : json_pack("[O]", content);
    bool ok = read_parts(message, parts, error);
    json_decref(parts);
    return ok;
}

// A call is {"type", "function": {"name", "arguments"}}, or that function alone.
static json_t *read_call(const json_t *given) {
    json_t *decoded = structure_read(given), *call = without_nulls(decoded);
    json_t *inner = structure_read(json_object_get(call, "function"));
    json_t *function = without_nulls(inner ? inner : call);
    if (!inner) {
        json_object_del(function, "id");
        json_object_del(function, "type");
        json_object_del(call, "name");
        json_object_del(call, "arguments");
    }
    if (!json_object_get(function, "arguments")) {
        json_t *parameters = json_object_get(function, "parameters"); // Llama's word
        json_object_set_new(function, "arguments",
                            parameters ? json_incref(parameters) : json_object());
        json_object_del(function, "parameters");
    }
    if (!json_object_get(call, "type"))
        json_object_set_new(call, "type", json_string("function"));
    bool named = json_string_length(json_object_get(function, "name")) > 0;
    json_object_set_new(call, "function", function);
    json_decref(inner);
    json_decref(decoded);
    if (named)
        return call;
    json_decref(call);
    return NULL;
}

// The calls are the turn's text, after any thought.
static void take_calls_from_text(json_t *message) {
    json_t *content = message_text(message);
    const char *text = json_string_value(content), *close = strstr(text, THINK_CLOSE);
    bool has_thought = close && text_starts_with(text + strspn(text, SPACE), THINK_OPEN);
    size_t start = has_thought ? close - text + strlen(THINK_CLOSE) : 0;
    start += has_thought ? strspn(text + start, SPACE) : 0;
    if (json_string_length(content))
        json_object_set_new(message, "tool_calls", json_string(text + start));
    else
        json_object_set(message, "tool_calls", json_object_get(message, "content"));
    json_object_set_new(message, "content", json_stringn(text, start));
    json_object_set_new(message, "role", json_string("assistant"));
    json_decref(content);
}

static bool read_calls(json_t *message, struct error *error) {
    if (message_has_role(message, ROLE_OF_CALLS))
        take_calls_from_text(message);
    json_t *given = structure_read(json_object_get(message, "tool_calls"));
    if (!columns_has_value(given)) {
        json_decref(given);
        given = structure_read(json_object_get(message, "function_call")); // OpenAI's older form
    }
    json_t *list = json_is_array(given) ? json_incref(given) : json_array(), *calls = json_array();
    if (!json_is_array(given) && columns_has_value(given))
        json_array_append(list, given);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        if (json_array_append_new(calls, read_call(json_array_get(list, i))) == 0)
            continue;
        error_set(error, "its tool call %zu names no function", i + 1);
        ok =
            error_hint(error, "a call looks like {\"type\": \"function\", \"function\": {\"name\": "
                              "\"add\", \"arguments\": {\"a\": 1}}}");
    }
    json_object_del(message, "function_call");
    if (json_array_size(calls))
        json_object_set(message, "tool_calls", calls);
    else
        json_object_del(message, "tool_calls");
    json_decref(calls);
    json_decref(list);
    json_decref(given);
    return ok;
}

// A new number, or NULL. Rows that were made from a table may have it as text.
static json_t *weight_of(const json_t *value) {
    const char *text = json_is_string(value) ? json_string_value(value) : "";
    if (json_is_true(value) || strcasecmp(text, "true") == 0)
        return json_integer(1);
    if (json_is_false(value) || strcasecmp(text, "false") == 0)
        return json_integer(0);
    json_t *number = *text ? json_loads(text, JSON_DECODE_ANY, NULL) : json_incref((json_t *)value);
    if (json_is_number(number))
        return number;
    json_decref(number);
    return NULL;
}

static void read_weight(json_t *message) {
    for (size_t i = 0; i < COUNT_OF(weight_names); i++) {
        json_t *weight = weight_of(json_object_get(message, weight_names[i]));
        if (weight) {
            json_object_set_new(message, "weight", weight);
            return;
        }
    }
}

static json_t *read_message(const json_t *item, struct error *error) {
    json_t *message = without_nulls(item);
    read_role(message);
    read_weight(message);
    if (!read_calls(message, error) || !read_content(message, error)) {
        json_decref(message);
        return NULL;
    }
    json_object_set(message, "reasoning_content", message_reasoning(message));
    return message;
}

static bool append_message(json_t *messages, const json_t *given, const char *name,
                           struct error *error) {
    size_t number = json_array_size(messages) + 1;
    json_t *item = structure_read(given);
    const json_t *role = columns_get(item, "role");
    bool ok = json_is_string(role ? role : json_object_get(item, "from"));
    if (!ok) {
        error_set(error, "item %zu of \"%s\" is not a message", number, name);
        error_hint(error, "a message looks like {\"role\": \"user\", \"content\": \"Hello\"}");
    } else if (json_array_append_new(messages, read_message(item, error)) != 0) {
        ok = error_context(error, "message %zu of \"%s\"", number, name);
    }
    json_decref(item);
    return ok;
}

static bool refuse_value(const json_t *value, const char *name, struct error *error) {
    const char *text = json_string_value(value);
    if (!text)
        return error_set(error, "\"%s\" must be a string or a list of one or more messages", name);
    if (is_python(text))
        error_set(error, "\"%s\" holds messages in Python's notation", name);
    else
        error_set(error, "\"%s\" is a string, and not the JSON of a list of messages", name);
    return error_hint(error, "write them as a list, or with json.dumps");
}

json_t *messages_read(const json_t *value, const char *name, struct error *error) {
    json_t *given = structure_read(value), *messages = json_array();
    json_t *list = looks_like_message(given) ? json_pack("[O]", given) : json_incref(given);
    bool ok = json_array_size(list) > 0 || refuse_value(list, name, error);
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = append_message(messages, json_array_get(list, i), name, error);
    json_decref(list);
    json_decref(given);
    if (ok)
        return messages;
    json_decref(messages);
    return NULL;
}

// Tools differ in shape from row to row, so data sets often keep them as the text of their JSON.
static bool read_variable(const json_t *columns, const char *name, json_type type, json_t **value,
                          struct error *error) {
    json_t *column = columns_get(columns, name);
    *value = columns_has_value(column) ? structure_read(column) : NULL;
    if (!*value || json_typeof(*value) == type)
        return true;
    error_set(error, "\"%s\" must be %s, or the JSON text of one", name,
              type == JSON_ARRAY ? "a list" : "an object");
    return error_hint(error, "the chat template gets this column; if it is not meant to, rename it "
                             "in the file");
}

// "functions" is OpenAI's older form: schemas that are not within "function".
static json_t *read_tools(const json_t *tools, const json_t *columns) {
    json_t *functions = structure_read(columns_get(columns, "functions")), *list = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++)
        json_array_append_new(list, structure_read(json_array_get(tools, i)));
    for (size_t i = 0; !json_array_size(tools) && i < json_array_size(functions); i++)
        if (json_object_get(json_array_get(functions, i), "name"))
            json_array_append_new(list, json_pack("{ss sO}", "type", "function", "function",
                                                  json_array_get(functions, i)));
    json_decref(functions);
    return list;
}

json_t *messages_variables(const json_t *columns, struct error *error) {
    json_t *kwargs = NULL, *given = NULL, *variables = NULL;
    if (read_variable(columns, "chat_template_kwargs", JSON_OBJECT, &kwargs, error) &&
        read_variable(columns, "tools", JSON_ARRAY, &given, error)) {
        variables = without_nulls(kwargs);
        json_t *tools = read_tools(given, columns);
        json_t *documents = structure_read(columns_get(columns, "documents"));
        json_t *thinking = columns_get(columns, "enable_thinking");
        if (json_array_size(tools))
            json_object_set(variables, "tools", tools);
        if (json_is_object(json_array_get(documents, 0)))
            json_object_set(variables, "documents", documents);
        if (json_is_boolean(thinking) && !json_object_get(variables, "enable_thinking"))
            json_object_set(variables, "enable_thinking", thinking);
        json_decref(documents);
        json_decref(tools);
    }
    json_decref(kwargs);
    json_decref(given);
    return variables;
}
