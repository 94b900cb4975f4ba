// The parts of a message in the form that chat.h describes.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"

// The names under which files and templates keep a message's reasoning, the usual one first.
enum { REASONING_FIELDS = 3 };
extern const char *const reasoning_fields[REASONING_FIELDS];

// Templates know the system's and the tools' messages by several names. The usual one comes first.
enum role_family { FAMILY_USER, FAMILY_ASSISTANT, FAMILY_SYSTEM, FAMILY_TOOL };

struct message_role {
    const char *name;
    enum role_family family;
};

enum { MESSAGE_ROLES = 8 };
extern const struct message_role message_roles[MESSAGE_ROLES];

// The message may be NULL.
const struct message_role *message_role(const json_t *message); // NULL for any other role
bool message_has_role(const json_t *message, const char *role);
bool message_is_of(const json_t *message, enum role_family family);
bool message_is_trained(const json_t *message); // the assistant's, unless its weight is 0

bool message_has_text(const json_t *message);
json_t *message_text(const json_t *message);      // a new string: the content, or its parts joined
json_t *message_reasoning(const json_t *message); // borrowed; NULL if there is none, or it is empty

// Appends reasoning as models write it within their text, up to where the answer starts.
void message_append_thought(struct buffer *text, const json_t *reasoning);

// Between JSON strings and buffers. Anything but a string appends nothing; the buffer is freed.
void string_append(struct buffer *text, const json_t *string);
json_t *string_from_buffer(struct buffer *text);
