// Conversations as data files hold them, made fit for a chat template.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

// A new list of {"role", "content"} from the column `name`, or NULL.
json_t *messages_read(const json_t *column, const char *name, struct error *error);

// A new object of what the columns "tools" and "chat_template_kwargs" tell the template, or NULL.
json_t *messages_variables(const json_t *columns, struct error *error);
