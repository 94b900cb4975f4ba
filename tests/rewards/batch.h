// Runs rewards as the coordinator's event loop does.
#pragma once

#include "coordinator/rewards/rewards.h"

// Submits a sample given as {"prompt", "completion", "completion_ids", "row"}, each optional. With
// its special tokens, the prompt reads <s>PROMPT and the completion COMPLETION</s>.
void batch_submit(struct rewards *rewards, int64_t slot, const json_t *sample);

bool batch_wait(struct rewards *rewards, struct error *error);

// Checks the rows, submits all the samples at step 7 and epoch 1.75, last first, and waits.
bool batch_run(struct rewards *rewards, const json_t *samples, int64_t group_size,
               struct error *error);
