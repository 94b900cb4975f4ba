// The training half of an RL step: minibatches of trajectories become updates of the policy and the
// critic.
#pragma once

#include "coordinator/tasks/summary.h"

struct policy_metrics {
    struct mean entropy, clipped, value_loss;
    struct mean stale; // of the tokens: sampled before the step began
    double gap;        // the largest between the sampler's log-probs and the trainer's
};

// Makes all of a step's updates, and writes its samples while the devices work on the first.
bool policy_update_run(struct run *run, const struct trajectories *batch,
                       struct step_totals *totals, struct policy_metrics *metrics,
                       struct error *error);
