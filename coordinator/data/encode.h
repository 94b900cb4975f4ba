// Turns a row into samples, and fits them to a limit.
#pragma once

#include "coordinator/data/dataset.h"
#include "coordinator/data/row.h"

// Of all a row's samples together, which can grow with the square of a conversation's length.
enum { EXAMPLE_MAX_TOKENS = 1 << 24 };

struct encoder {
    const struct tokenizer *tokenizer;
    const struct row_rules *rules;
    struct row *row; // gains notices
    // A row of several samples stops at the first that has more tokens than this.
    int32_t max_tokens;
    bool truncates;
    struct example *example;
    int64_t tokens; // of its conversations so far
    struct error *error;
};

// Adds the samples that struct example describes. On failure too, the caller frees the example.
bool encode_row(struct encoder *encoder);

// Adds ids [start, end) as a span, if there are any.
void encode_append(struct sample *sample, const int32_t *ids, size_t start, size_t end,
                   bool trained);

int32_t example_prompt_tokens(const struct example *example); // before any trained token
int32_t example_longest_sample(const struct example *example);

// Cuts each sample to `max_tokens`. The prompt loses its start, alike in both of a pair, until the
// rest fits or it is down to `prompt_tokens`; then a completion loses its end.
void example_truncate(struct example *example, const struct tokenizer *tokenizer, enum row_use use,
                      int32_t max_tokens, int32_t prompt_tokens);
