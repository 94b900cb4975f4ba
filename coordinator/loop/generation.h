// Has the `gend`s complete episodes, during a cycle that the caller has opened.
//
// Every token is reported as it is drawn, so when a worker dies or dawdles, another continues its
// samples from where they stand.
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/loop/episode.h"

struct generation {
    struct engine *engine;
    const struct config_generation *settings;
    const struct tokenizer *tokenizer;
    struct end_tokens end_tokens;
    int64_t step; // with the seed, an episode's row and its number, keys its random numbers
    struct episodes *episodes;

    // The devices are busy, and no episode has finished yet.
    bool (*on_started)(void *context, struct error *error);
    void (*on_finished)(void *context, size_t episode);
    void *context;
};

bool generation_run(const struct generation *generation, struct error *error);

// What logits are multiplied by, for the sampler and for every later log-prob of its samples.
float generation_inverse_temperature(const struct config_generation *settings);
