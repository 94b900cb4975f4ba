// What a reward model reads of a trajectory.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/setup/setup.h"

// The trajectory, ending with the model's end token, and losing its start if it has more tokens
// than the model has positions. The score is read at its last token. The caller frees `input`.
bool reward_model_input(const struct setup *setup, const struct reward_model *model,
                        const struct trajectory *trajectory, bool evaluates, struct sample *input,
                        struct error *error);
