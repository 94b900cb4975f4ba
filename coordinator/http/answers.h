// Choices, usage and errors in the shapes of OpenAI's API. Each function returns a new reference.
#pragma once

#include "coordinator/http/parameters.h"

// How much of a choice its client has been sent.
struct choice_cursor {
    size_t content_bytes, reasoning_bytes, tokens, characters;
    bool begun, ended;
};

struct choice_source {
    const struct parameters *parameters;
    const struct tokenizer *tokenizer;
    const struct exchange *exchange;
    const json_t *prompt; // as the client gave it; NULL for messages
    int32_t choice;       // of the exchange
    int32_t index;        // in the answer
};

// An item of "choices" with all that lies past the cursor, which moves on; NULL if nothing does.
json_t *answer_choice(const struct choice_source *source, struct choice_cursor *cursor);

json_t *answer_prompt_ids(const struct exchange *exchange);
json_t *answer_usage(struct exchange *const *exchanges, size_t count);
json_t *answer_error(int status, const char *code, const char *parameter,
                     const struct error *error);
