// From trajectories to the rewards' inputs, and from their answers back. Reward models are run by
// scoring.c; all other rewards work beside the devices.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

struct rewarding {
    const struct setup *setup;
    const struct trajectories *batch;
    ARRAY(struct buffer) full_prompts; // one for each group, if any reward reads text
};

// Does all that needs no completion, which includes reading the batch's texts. Whatever it returns,
// call rewarding_free.
bool rewarding_begin(struct rewarding *rewarding, const struct run *run, struct trajectories *batch,
                     struct error *error);
// Starts the rewards of a trajectory that is complete.
void rewarding_submit(const struct rewarding *rewarding, size_t index);
// The same for an episode, with its outcome as agents_next gives it; and for one that has failed.
void rewarding_submit_episode(const struct rewarding *rewarding, size_t index,
                              const json_t *outcome);
void rewarding_skip(const struct rewarding *rewarding, size_t index);
void rewarding_free(struct rewarding *rewarding);

// A new reference to what a reward would be told about a trajectory that has only its prompt.
json_t *rewarding_describe_prompt(const struct rewarding *rewarding, size_t index);

// Begins, submits and frees, for trajectories whose completions came from a file.
bool rewarding_submit_all(const struct run *run, struct trajectories *batch, struct error *error);

// Waits for every reward, and gives the trajectories their values.
bool rewarding_await(struct run *run, struct trajectories *batch, struct error *error);
