// A sample: token ids, and the spans that say which of them are trained.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/memory.h"

enum { VERSION_NONE = -1 };

// Tokens [start, end). A trained token is predicted from those before it, so token 0 never is.
struct span {
    int32_t start, end;
    bool trained;
    int64_t version; // of the policy that sampled them; VERSION_NONE for text from a file
};

static inline int32_t span_first_trained(struct span span) {
    return span.start ? span.start : 1;
}

// The spans are in order, and cover the tokens.
struct sample {
    ARRAY(int32_t) tokens;
    ARRAY(struct span) spans;
};

// Adds tokens as a new span; no tokens, no span.
void sample_append(struct sample *sample, const int32_t *tokens, size_t count, bool trained,
                   int64_t version);
int32_t sample_trained_tokens(const struct sample *sample);
struct sample sample_copy(const struct sample *sample);
void sample_free(struct sample *sample);
