// The bytes that one step moves between ranks, when every sample is as long as it may be.
#pragma once

#include "coordinator/plan/planner.h"

// What each rank receives, and sends as much of. In a ring that is also what enters each host.
struct traffic {
    int64_t generation; // weights, gathered for it
    int64_t passes;     // weights, streamed through scoring and training
    int64_t gradients;
    int64_t updates; // new weights
};

struct traffic traffic_of_step(const struct job *job, const struct demand *demand);

// What each rank of a group receives for a token of a prompt, or for one that is drawn.
int64_t traffic_of_token(const struct job *job, bool drawn);

// Whether a step takes its samples through the model in a pass that has no backward.
bool traffic_model_scores(const struct job *job, int32_t model);

// What an attachment is sent: at first, and then for each version.
int64_t traffic_of_attachment(const struct job *job, bool first);
