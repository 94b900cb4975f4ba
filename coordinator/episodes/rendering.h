// Conversations as tokens, with their calls even under a template that writes none.
#pragma once

#include "coordinator/text/chat.h"
#include "coordinator/text/response.h"

struct renderer {
    const struct tokenizer *tokenizer;
    const struct response_format *format;
};

// As chat_encode. SmolLM3's template asks for calls in Hermes' format, but expects them within a
// message's text, and leaves out "tool_calls". Under such a template they are moved there.
bool renderer_encode(struct renderer renderer, const struct chat_request *request,
                     struct chat_encoding *encoding, struct error *error);
