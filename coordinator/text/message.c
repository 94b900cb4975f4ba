// Reads the parts of messages.
#include "coordinator/text/message.h"

#include <string.h>

const char *const reasoning_fields[REASONING_FIELDS] = {"reasoning_content", "thinking",
                                                        "reasoning"};

const struct message_role message_roles[MESSAGE_ROLES] = {
    {"user", FAMILY_USER},        {"assistant", FAMILY_ASSISTANT}, {"system", FAMILY_SYSTEM},
    {"developer", FAMILY_SYSTEM}, {"tool", FAMILY_TOOL},           {"ipython", FAMILY_TOOL},
    {"environment", FAMILY_TOOL}, {"observation", FAMILY_TOOL},
};

bool message_has_role(const json_t *message, const char *role) {
    const char *actual = json_string_value(json_object_get(message, "role"));
    return actual && strcmp(actual, role) == 0;
}

const struct message_role *message_role(const json_t *message) {
    for (const struct message_role *role = message_roles; role < message_roles + MESSAGE_ROLES;
         role++)
        if (message_has_role(message, role->name))
            return role;
    return NULL;
}

bool message_is_of(const json_t *message, enum role_family family) {
    const struct message_role *role = message_role(message);
    return role && role->family == family;
}

bool message_is_trained(const json_t *message) {
    const json_t *weight = json_object_get(message, "weight");
    return message_has_role(message, "assistant") &&
           (!json_is_number(weight) || json_number_value(weight) != 0);
}

bool message_has_text(const json_t *message) {
    const json_t *content = json_object_get(message, "content");
    for (size_t index = 0; index < json_array_size(content); index++)
        if (json_string_length(json_object_get(json_array_get(content, index), "text")))
            return true;
    return json_string_length(content) > 0;
}

json_t *message_text(const json_t *message) {
    json_t *content = json_object_get(message, "content");
    if (json_is_string(content))
        return json_incref(content);
    struct buffer text = {0};
    for (size_t index = 0; index < json_array_size(content); index++)
        string_append(&text, json_object_get(json_array_get(content, index), "text"));
    return string_from_buffer(&text);
}

json_t *message_reasoning(const json_t *message) {
    for (size_t index = 0; index < REASONING_FIELDS; index++) {
        json_t *reasoning = json_object_get(message, reasoning_fields[index]);
        if (json_string_length(reasoning))
            return reasoning;
    }
    return NULL;
}

void message_append_thought(struct buffer *text, const json_t *reasoning) {
    buffer_printf(text, THINK_OPEN "\n");
    string_append(text, reasoning);
    buffer_printf(text, "\n" THINK_CLOSE "\n\n");
}

void string_append(struct buffer *text, const json_t *string) {
    buffer_append(text, json_string_value(string), json_string_length(string));
}

json_t *string_from_buffer(struct buffer *text) {
    json_t *string = json_stringn_nocheck(text->bytes ? text->data : "", text->bytes);
    buffer_free(text);
    return string;
}
