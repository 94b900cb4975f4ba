// The token at which a reward model's score is read. Baton trains a score at the end token. TRL
// trains it where transformers reads it: at the last token of the rendering that is not padding.
#pragma once

#include "coordinator/data/sample.h"
#include "coordinator/setup/model_files.h"

// A file of its own, since a key of config.json would outlast training by another program.
#define SCORE_AT_FILE "reward_config.json"

// How to get from dataset_reward_sample's tokens to those that the model was trained on.
struct scoring_position {
    bool at_last_token; // if not, they are the same
    // A conversation loses so many tokens from its end, and gains the template's own ending.
    int32_t surplus;
    ARRAY(int32_t) ending;
    int32_t padding; // the token, or TOKEN_NONE
};

// What a model's folder records, or SCORE_AT_AUTO if it records nothing.
bool score_at_read(const struct store *top, enum config_score_at *score_at, struct error *error);
bool score_at_write(const char *folder, enum config_score_at score_at, struct error *error);

// Follows the configuration, or else the model's record. Without either it takes the end token, and
// warns if the last token is another. Whatever it returns, call scoring_position_free.
bool scoring_position_choose(struct scoring_position *position, const struct model_search *search,
                             const struct model_spec *spec, const struct model_files *files,
                             const struct tokenizer *tokenizer, struct error *error);
void scoring_position_free(struct scoring_position *position);

// As dataset_reward_sample, with the token to be scored last.
bool scoring_position_sample(const struct scoring_position *position,
                             const struct tokenizer *tokenizer, const json_t *prompt,
                             const struct buffer *completion, int32_t max_tokens,
                             struct sample *sample, struct error *error);
