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
void rewarding_free(struct rewarding *rewarding);

// All three, for trajectories whose completions came from a file.
bool rewarding_submit_all(const struct run *run, struct trajectories *batch, struct error *error);

// Waits for every reward, and gives the trajectories their values.
bool rewarding_await(struct run *run, struct trajectories *batch, struct error *error);
