// From prompts to requests, and from the sampler's events to trajectories.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

// Completes the batch in one cycle. Each trajectory's rewards start as soon as it has finished.
//
// Those of `lookahead`, which may be NULL, are sampled beside it. If the batch needs T new tokens
// in its longest sample, each of them gains exactly T, or finishes sooner. That is a count and not
// a time, so it is the same in every run.
bool rollout_generate(struct run *run, struct trajectories *batch, struct trajectories *lookahead,
                      const struct config_generation *settings, struct error *error);

// The key of a trajectory's random numbers.
uint64_t rollout_key(const struct run *run, const struct trajectory *trajectory);

// What logits are multiplied by, for the sampler and for every later log-prob of its samples.
float rollout_inverse_temperature(const struct config_generation *settings);
