// The text of a conversation, which the engine itself needs only on the way to tokens.
#pragma once

#include "coordinator/text/parts.h"

static inline bool chat_render(const struct tokenizer *tokenizer, const json_t *messages,
                               enum chat_ending ending, struct buffer *text, struct error *error) {
    struct jinja_output output = {0};
    bool ok = chat_template_render(tokenizer, messages, NULL, ending, &output, error);
    if (ok)
        buffer_append(text, output.text.data, output.text.bytes);
    jinja_output_free(&output);
    return ok;
}
