// Respells messages for a template.
#include "coordinator/text/dialect.h"

// Returns the forms that the content may have. A role that the template leaves out goes by another
// name of its family, the first that the template takes; any other is spelled as the user's.
static unsigned spell_role(const struct dialect *dialect, json_t *message) {
    const struct message_role *role = message_role(message);
    if (!role)
        return dialect->content[0];
    unsigned forms = dialect->content[role - message_roles];
    for (size_t other = 0; !forms && other < MESSAGE_ROLES; other++) {
        forms = message_roles[other].family == role->family ? dialect->content[other] : 0;
        if (forms)
            json_object_set_new(message, "role", json_string(message_roles[other].name));
    }
    return forms ? forms : dialect->content[0];
}

static enum form form_of(const json_t *value) {
    if (!value)
        return FORM_ABSENT;
    if (json_is_null(value))
        return FORM_NULL;
    if (json_is_string(value))
        return FORM_STRING;
    if (!json_object_get(json_array_get(value, 0), "text"))
        return FORM_DATA;
    return json_array_size(value) == 1 ? FORM_ONE_PART : FORM_PARTS;
}

static json_t *json_text_of(const json_t *value) {
    struct buffer text = {0};
    struct error ignored; // a value too large or deep for this fails again in the template
    jinja_append_json(&text, (json_t *)value, &ignored);
    return string_from_buffer(&text);
}

static json_t *text_part(json_t *text) {
    return json_pack("{ss so}", "type", "text", "text", text);
}

static void spell_content(unsigned forms, json_t *message) {
    const json_t *content = json_object_get(message, "content");
    enum form form = form_of(content);
    if (!forms || (forms & form))
        return;
    json_t *text = form == FORM_DATA ? json_text_of(content) : message_text(message);
    json_object_set_new(message, "content",
                        forms & FORM_STRING ? text : json_pack("[o]", text_part(text)));
}

static void spell_no_text(const struct dialect *dialect, unsigned content_forms, json_t *message) {
    unsigned forms = dialect->no_text;
    enum form form = form_of(json_object_get(message, "content"));
    if (!(form & (FORM_NULL | FORM_ABSENT)))
        form = FORM_STRING;
    if (forms && !(forms & form))
        form = 1U << __builtin_ctz(forms);
    if (form == FORM_ABSENT)
        json_object_del(message, "content");
    else if (form == FORM_NULL)
        json_object_set_new(message, "content", json_null());
    else
        spell_content(content_forms, message);
}

static void spell_arguments(unsigned forms, json_t *function) {
    const json_t *arguments = json_object_get(function, "arguments");
    if (!forms || !arguments || (forms & (json_is_string(arguments) ? FORM_STRING : FORM_DATA)))
        return;
    if (!json_is_string(arguments)) {
        json_object_set_new(function, "arguments", json_text_of(arguments));
        return;
    }
    size_t bytes = json_string_length(arguments);
    json_t *decoded = bytes ? json_loadb(json_string_value(arguments), bytes, JSON_ALLOW_NUL, NULL)
                            : json_object();
    if (json_is_object(decoded))
        json_object_set(function, "arguments", decoded);
    json_decref(decoded);
}

static void spell_calls(const struct dialect *dialect, json_t *message) {
    json_t *calls = json_array(), *given;
    size_t index;
    json_array_foreach(json_object_get(message, "tool_calls"), index, given) {
        json_t *call = json_copy(given), *function = json_copy(json_object_get(given, "function"));
        spell_arguments(dialect->arguments, function);
        if (dialect->flat_calls) {
            json_object_del(call, "function");
            json_object_update_new(call, function);
        } else {
            json_object_set_new(call, "function", function);
        }
        json_array_append_new(calls, call);
    }
    json_object_set_new(message, "tool_calls", calls);
}

static void spell_reasoning(enum reasoning_form form, json_t *message) {
    json_t *reasoning = json_incref(message_reasoning(message));
    if (!reasoning)
        return;
    for (size_t index = 0; index < REASONING_FIELDS; index++) {
        if (form == REASONING_FIELD)
            json_object_set(message, reasoning_fields[index], reasoning);
        else
            json_object_del(message, reasoning_fields[index]);
    }
    if (form == REASONING_PART) {
        json_t *parts = json_pack("[{ss sO}]", "type", "thinking", "thinking", reasoning);
        if (message_has_text(message))
            json_array_append_new(parts, text_part(message_text(message)));
        json_object_set_new(message, "content", parts);
    } else if (form == REASONING_INLINE) {
        struct buffer text = {0};
        json_t *answer = message_text(message);
        message_append_thought(&text, reasoning);
        string_append(&text, answer);
        json_object_set_new(message, "content", string_from_buffer(&text));
        json_decref(answer);
    }
    json_decref(reasoning);
}

json_t *dialect_spell(const struct dialect *dialect, const json_t *given) {
    json_t *message = json_copy((json_t *)given);
    unsigned forms = spell_role(dialect, message);
    bool has_calls = json_array_size(json_object_get(message, "tool_calls")) > 0;
    if (has_calls)
        spell_calls(dialect, message);
    if (has_calls && !message_has_text(message))
        spell_no_text(dialect, forms, message);
    else
        spell_content(forms, message);
    spell_reasoning(dialect->reasoning, message);
    return message;
}

json_t *dialect_spell_variables(const struct dialect *dialect, const json_t *given) {
    json_t *variables = given ? json_copy((json_t *)given) : json_object();
    json_t *schemas = json_object_get(variables, "tools"), *schema;
    if (dialect->flat_tools || !json_is_array(schemas))
        return variables;
    json_t *tools = json_array();
    size_t index;
    json_array_foreach(schemas, index, schema) {
        bool flat = json_object_get(schema, "name") && !json_object_get(schema, "function");
        json_array_append_new(tools,
                              flat ? json_pack("{ss sO}", "type", "function", "function", schema)
                                   : json_incref(schema));
    }
    json_object_set_new(variables, "tools", tools);
    return variables;
}
