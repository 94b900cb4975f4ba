// A trajectory: a sequence of tokens, the spans of it that are trained, and all that a step learns
// about it.
//
// The trained spans need not be adjacent, nor end the sequence. Every array "by trained token" has
// one entry for each token in them, in order, and none for the tokens between.
#pragma once

#include "coordinator/data/dataset.h"
#include "coordinator/sampler/sampler.h"

// Each part of a step fills in its own fields, and changes none above them.
struct trajectory {
    // The data set.
    int64_t example;
    int64_t row;              // in the data file
    int32_t number;           // among the samples of its prompt
    struct example_text text; // empty until `trajectories_read_texts`

    // The rollout, or else the file.
    struct sample sample;
    ARRAY(float) logprobs; // by trained token
    enum finish finish;    // FINISH_NONE if it was not sampled
    int32_t worker;        // the rank that drew its last token, or NONE

    // The rewards.
    double reward;   // NaN if no reward gave a value
    double *rewards; // each one's own value
    json_t *extras;  // as rewards_extras gives them

    // Scoring, by trained token: the reference's log-probs and the critic's values, or NULL.
    float *reference, *values;

    // The advantages.
    bool in_loss;
    float *advantages, *returns; // by trained token; `returns` only with a critic
};

// Each prompt's trajectories are adjacent.
struct trajectories {
    struct trajectory *items;
    size_t count, capacity;
    size_t group;
    const struct dataset *dataset;
};

// Adds a group for the data set's example `index`.
bool trajectories_add(struct trajectories *batch, int64_t index, struct error *error);
// Parsing the rows is slow and generation needs only their tokens, so it is a step of its own.
bool trajectories_read_texts(struct trajectories *batch, struct error *error);
// Moves the group that starts at `first` to the end of `to`, and leaves empty ones in its place.
void trajectories_move_group(struct trajectories *from, size_t first, struct trajectories *to);
void trajectories_free(struct trajectories *batch);

// Appends the event's tokens, as trained ones.
void trajectory_extend(struct trajectory *trajectory, const struct sample_event *event);
void trajectory_free(struct trajectory *trajectory);

static inline int32_t trajectory_trained_tokens(const struct trajectory *trajectory) {
    return sample_trained_tokens(&trajectory->sample);
}

struct token_range {
    const int32_t *ids;
    int32_t count;
};

// The tokens before the first trained one, which are all of them if none is.
struct token_range trajectory_prompt(const struct trajectory *trajectory);
// From the first trained token to the last.
struct token_range trajectory_completion(const struct trajectory *trajectory);

// Appends the completion as rewards and people see it, without special tokens.
void trajectory_text(const struct trajectory *trajectory, const struct tokenizer *tokenizer,
                     struct buffer *text);
