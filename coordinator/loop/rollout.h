// The first parts of a step, which evaluation shares: generate, reward, score.
#pragma once

#include "coordinator/loop/episode.h"
#include "coordinator/loop/run.h"

// Completes the episodes in one cycle. Each one's rewards start as soon as it has finished.
bool rollout_generate(struct run *run, struct episodes *episodes,
                      const struct config_generation *settings, int64_t step, struct error *error);

// Instead of that, for episodes whose completions came from a file: starts their rewards.
bool rollout_adopt(struct run *run, struct episodes *episodes, struct error *error);

enum scores {
    SCORE_REWARDS = 1,   // the reward models, and the wait for all the other rewards
    SCORE_BASELINES = 2, // the reference's log-probs and the critic's values, if the job has them
    SCORE_LOGPROBS = 4   // the policy's own, for completions that it did not sample
};

// Runs the models that give those, in one cycle.
bool rollout_score(struct run *run, struct episodes *episodes, unsigned scores,
                   struct error *error);

// Writes the first `count` to samples.jsonl.
void rollout_log(struct run *run, const struct episodes *episodes, int64_t step, int64_t count);
