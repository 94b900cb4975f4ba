// Turns a conversation into samples, with the loss on the assistant's turns.
#pragma once

#include "coordinator/data/encode.h"

// Adds the samples of the row's prompt followed by `completion`, which is NULL for a prompt alone.
// That is one sample, except in `sft`: there a turn that the template writes differently once
// others follow it ends a sample of its own, so that it is trained as it would be sampled.
bool turns_encode(struct encoder *encoder, const json_t *completion);
