// Conversations as files and callers write them, brought to the one form that text/chat.h
// describes.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

// A new list of messages from `value`, or NULL. That is a list of them, or one, or the JSON text of
// either, in the spelling of OpenAI, ShareGPT, LLaMA-Factory, Axolotl or TRL. Errors call it
// `name`.
json_t *messages_read(const json_t *value, const char *name, struct error *error);

// Whether a string is the text of a list of messages, in JSON or in Python's notation.
bool messages_are_spelled(const json_t *string);

// A new object of what the members "tools", "chat_template_kwargs" and the like tell the template,
// or NULL.
json_t *messages_variables(const json_t *columns, struct error *error);

// A new reference to the value, or to what it spells if it is the JSON text of a list or an object.
json_t *structure_read(const json_t *value);

// Whether the text starts as a list or an object does in JSON or Python, however it goes on.
bool structure_opens(const char *text);
