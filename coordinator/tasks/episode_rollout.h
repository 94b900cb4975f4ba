// From prompts to episodes, each run by the job's program, and from those to trajectories.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

// For a job with tools, an environment or an agent; in any other they do nothing. They enclose the
// steps of one start, and set run->episodes.
bool episode_service_open(struct run *run, struct error *error);
void episode_service_close(struct run *run);

// Completes the trajectories, while the weights are lent for generation. Each one's rewards start
// as soon as it has ended.
bool episode_rollout_run(struct run *run, struct trajectories *batch,
                         const struct config_generation *settings, struct error *error);
