// The models of a job: found, checked against each other, and described as stores.
#pragma once

#include "common/job/requests.h"
#include "coordinator/config/config.h"
#include "coordinator/setup/first_start.h"
#include "coordinator/text/tokenizer.h"

// A `{"model": ...}` reward.
struct reward_model {
    int reward; // its place in the configuration's list
    int32_t model;
    struct tokenizer *tokenizer;
    bool same_tokens; // it reads the policy's ids as they are
};

struct models {
    int32_t primary; // the configuration's `model`: the policy, or the reward model being trained
    int32_t reference, critic; // any of the three may be NONE
    int reward_model_count;
    struct reward_model reward_models[MAX_MODELS];

    struct tokenizer *tokenizer; // the primary's
    struct end_tokens end_tokens;
};

struct model_search {
    const struct config *config;
    // The jobs before this one in its pipeline, when it is only being checked. Until one has run,
    // its starting model stands in for its result, which has the same shape and tokenizer.
    const struct config *earlier;
    size_t earlier_count;
    bool without_weights; // only configuration and tokenizer files are needed
    const struct hub_progress *progress;
    struct first_start *first_start; // gains the commits of the names that are looked up
    json_t *warnings;                // an array of texts, to add to
};

// The earlier job whose folder holds `path`, or NULL.
const struct config *models_earlier_job(const struct model_search *search, const char *path);

// Adds the models and stores to `job`. Whatever it returns, call models_close.
bool models_open(struct models *models, const struct model_search *search, struct job *job,
                 struct error *error);
void models_close(struct models *models);

// Writes into an existing folder all of a trained model but its weights: its configuration and its
// tokenizer.
bool models_save_settings(const struct models *models, const struct job *job, int32_t model,
                          const char *folder, struct error *error);
