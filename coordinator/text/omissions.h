// Checks that a rendering holds all that its conversation says.
#pragma once

#include "coordinator/text/marks.h"

// Sets `omitted` and `partial` in the encoding. A dialect with no place for reasoning has taken it
// out of the rendered messages, so the request's own are looked at too.
void omissions_find(const struct rendered *rendered, const struct chat_request *request,
                    struct chat_encoding *encoding);

// Whether the template has left out any reasoning of the message.
bool omits_reasoning(const struct rendered *rendered, size_t message);
