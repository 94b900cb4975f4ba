// The models of a job: found, checked against each other, and described as stores.
#pragma once

#include "common/job/requests.h"
#include "common/weights/carried.h"
#include "common/weights/model_config.h"
#include "coordinator/data/dataset.h"
#include "coordinator/setup/scoring_position.h"

// A `{"model": ...}` reward.
struct reward_model {
    int reward; // its place in the configuration's list
    int32_t model;
    struct tokenizer *tokenizer;
    bool same_tokens; // it reads the policy's ids as they are
    struct scoring_position position;
};

// What goes into an export of a model from the files that it started as.
struct model_origin {
    struct model_config config;
    struct carried *carried;
    enum config_score_at score_at; // to be recorded, unless it is auto
};

struct models {
    int32_t primary; // the configuration's `model`: the policy, or the reward model being trained
    int32_t reference, teacher, critic; // any of the four may be NONE
    int reward_model_count;
    struct reward_model reward_models[MAX_MODELS];

    struct tokenizer *tokenizer; // the primary's
    struct end_tokens end_tokens;
    struct model_origin origins[MAX_MODELS]; // of the primary and the critic
};

// Adds the models and stores to `job`. Whatever it returns, call models_close.
bool models_open(struct models *models, const struct model_search *search, struct job *job,
                 struct error *error);
void models_close(struct models *models);

// If these rows train the token that ends a turn, makes it an end token, so that a model which had
// no chat training before stops there.
bool models_learn_end_of_turn(struct models *models, const struct model_search *search,
                              const struct job *job, const struct dataset *rows,
                              struct error *error);

// Warns of each model to which the job's plan gives LongRoPE's long factors.
void models_warn_of_long_factors(const struct job *job, json_t *warnings);

// Writes into an existing folder all of the primary or the critic but the weights that it
// computes with: its configuration, its tokenizer and what it carries, as they were when the job
// was prepared.
bool models_save_settings(const struct models *models, const struct job *job, int32_t model,
                          const char *folder, struct error *error);
// The same for a folder of its adapters.
bool models_save_adapter_settings(const struct models *models, const struct job *job, int32_t model,
                                  const char *folder, struct error *error);
