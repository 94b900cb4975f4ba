// From advantages to the terms of an update's losses. Pure functions.
#pragma once

#include "common/job/requests.h"
#include "coordinator/rl/trajectory.h"

// The samples of one update, and for each of their trained tokens a term of each loss.
struct minibatch {
    ARRAY(const struct sample *) samples;
    ARRAY(struct term) policy_terms;
    ARRAY(struct term) value_terms; // empty without a critic
};

// Of those among the `count` trajectories that are in the loss. It points into them.
// `version` is the policy's.
struct minibatch minibatch_make(const struct trajectory *trajectories, size_t count,
                                const struct config *config, int64_t version);
void minibatch_free(struct minibatch *minibatch);
