// Turns a row into samples, and fits them to a limit.
#pragma once

#include "coordinator/data/dataset.h"
#include "coordinator/data/row.h"

// Adds the samples that struct example describes. On failure too, the caller frees `example`.
bool encode_row(const struct tokenizer *tokenizer, const struct row *row, enum row_use use,
                struct example *example, struct error *error);

int32_t example_prompt_tokens(const struct example *example); // before any trained token
int32_t example_longest_sample(const struct example *example);

// Cuts each sample to `max_tokens`. The prompt loses its start, alike in both of a pair, until the
// rest fits or it is down to `prompt_tokens`; then a completion loses its end.
void example_truncate(struct example *example, const struct tokenizer *tokenizer, enum row_use use,
                      int32_t max_tokens, int32_t prompt_tokens);
