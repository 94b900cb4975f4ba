// Separates a row's prompt from its completions, which may repeat it or be all that there is.
#pragma once

#include "coordinator/data/row.h"

// For a row of strings. Returns whether the prompt is something said to the model, rather than the
// start of a text. `paired` says that the completions are "chosen" and perhaps "rejected".
bool prompt_separate_strings(struct row *row, bool paired, enum row_use use);

// Turns every string of the row into messages.
void prompt_make_messages(struct row *row);

// For a row of messages that has a completion.
void prompt_separate_messages(struct row *row);

// Whether the completions hold a prompt of their own, of which `prompt` can only be a copy.
bool prompt_is_within(const struct row *row, const json_t *prompt);
