// From prompts to requests, and from the sampler's events to trajectories.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

// Completes the trajectories in one cycle. Each one's rewards start as soon as it has finished.
// With the seed, a trajectory's row and its number, `step` keys its random numbers.
bool rollout_generate(struct run *run, struct trajectories *batch,
                      const struct config_generation *settings, int64_t step, struct error *error);

// What logits are multiplied by, for the sampler and for every later log-prob of its samples.
float rollout_inverse_temperature(const struct config_generation *settings);
