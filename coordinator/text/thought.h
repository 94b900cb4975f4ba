// Puts back the reasoning of a last turn, under a template that writes none.
#pragma once

#include "coordinator/text/turns.h"

// DeepSeek-R1's template cuts the reasoning from every turn, since it is meant only for prompts.
// The turn is then written as it would be sampled: the generation prompt, the thought, and the rest
// as the template has it. Changes the text and the last of `turns`, and gives the reasoning's marks
// a place; or changes nothing, where none is missing or the prompt allows none.
bool thought_restore(struct rendered *rendered, const struct chat_request *request,
                     struct turns *turns, struct error *error);
