// The tokens at which a model's text ends.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_END_TOKENS = 16 };

struct end_tokens {
    int32_t count;
    int32_t ids[MAX_END_TOKENS];
};

static inline bool end_tokens_include(const struct end_tokens *tokens, int64_t token) {
    for (int32_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] == token)
            return true;
    return false;
}
