// Runs trajectories through models without training them.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

enum scores {
    SCORE_REWARDS = 1,   // the reward models, whose values go to the rewards
    SCORE_BASELINES = 2, // the reference, the teacher and the critic, if the job has them
    SCORE_LOGPROBS = 4,  // the policy's own, for completions that it did not sample
    SCORE_EVALUATION = 8 // the teacher, if the job has one, at eval.generation's temperature
};

// Runs the models that give those, in one cycle.
bool scoring_run(struct run *run, struct trajectories *batch, unsigned scores, struct error *error);
