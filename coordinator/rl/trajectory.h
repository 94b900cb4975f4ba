// A trajectory: a sequence of tokens, the spans of it that are trained, and all that a step learns
// about it.
//
// The trained spans need not be adjacent, nor end the sequence. Every array "by trained token" has
// one entry for each token in them, in order, and none for the tokens between.
//
// An episode is one trajectory, however many branches it has. Its trained tokens are those of its
// branches, one after another, so it has one reward and counts once in its group.
#pragma once

#include <math.h>

#include "coordinator/data/dataset.h"
#include "coordinator/episodes/episode.h"

// What a trajectory has if a program has run it.
struct episode_result {
    char *failure; // why it is left out, or NULL; it then has no branches
    struct branches branches;
    const struct branch *latest; // which rewards see, and the trajectory's `sample` is a copy of
    int32_t turns, tool_calls, tool_errors;
};

// Each part of a step fills in its own fields, and changes none above them.
struct trajectory {
    // The data set.
    int64_t example;
    int64_t row;              // in the data file
    int32_t number;           // among the samples of its prompt
    int64_t sampling_key;     // with the seed, its row and its number, keys its random numbers
    struct example_text text; // empty until `trajectories_read_texts`

    // The rollout, or else the file.
    struct sample sample;
    ARRAY(float) logprobs;          // by trained token
    enum finish finish;             // FINISH_NONE if it is unfinished, or from the file
    int32_t worker;                 // the rank that drew its last token, or NONE
    struct episode_result *episode; // NULL for a single turn

    // The rewards.
    double reward;   // NaN if no reward gave a value
    double *rewards; // each one's own value
    json_t *extras;  // as rewards_extras gives them

    // Scoring, by trained token: the reference's and the teacher's log-probs, and the critic's
    // values. Each may be NULL.
    float *reference, *teacher, *values;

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
bool trajectories_add(struct trajectories *batch, int64_t index, int64_t sampling_key,
                      struct error *error);
// Parsing the rows is slow and generation needs only their tokens, so it is a step of its own.
bool trajectories_read_texts(struct trajectories *batch, struct error *error);
// Moves the group that starts at `first` to the end of `to`, and leaves empty ones in its place.
void trajectories_move_group(struct trajectories *from, size_t first, struct trajectories *to);
// Moves that many groups from its start to the end of `to`.
void trajectories_move_first(struct trajectories *from, size_t groups, struct trajectories *to);
// Of trajectories that have come no further than the rollout, and whose texts have not been read.
struct trajectories trajectories_copy(const struct trajectories *batch);
void trajectories_free(struct trajectories *batch);

// Appends the event's tokens, as trained ones.
void trajectory_extend(struct trajectory *trajectory, const struct sample_event *event);
// Takes back the last tokens of a sample, so that it has this many trained ones and is unfinished.
void trajectory_truncate(struct trajectory *trajectory, int32_t trained_tokens);
// For an episode that has ended: with at least one turn, or in failure.
void trajectory_take_episode(struct trajectory *trajectory, const struct episode *episode);
void trajectory_fail(struct trajectory *trajectory, const char *cause);
void trajectory_free(struct trajectory *trajectory);

static inline bool trajectory_has_failed(const struct trajectory *trajectory) {
    return trajectory->episode && trajectory->episode->failure;
}

static inline bool trajectory_is_rewarded(const struct trajectory *trajectory) {
    return !isnan(trajectory->reward);
}

// What goes through the models: its one sample, or those of its branches.
static inline size_t trajectory_sample_count(const struct trajectory *trajectory) {
    return trajectory->episode ? trajectory->episode->branches.count : 1;
}

static inline const struct sample *trajectory_sample(const struct trajectory *trajectory,
                                                     size_t index) {
    return trajectory->episode ? &trajectory->episode->branches.items[index].sample
                               : &trajectory->sample;
}

int32_t trajectory_trained_tokens(const struct trajectory *trajectory);
// The trained tokens that were sampled by a version before this one.
int32_t trajectory_stale_tokens(const struct trajectory *trajectory, int64_t version);

struct token_range {
    const int32_t *ids;
    int32_t count;
};

// The tokens before the first trained one, which are all of them if none is. For an episode,
// this and the next are of its latest branch, and the prompt is what precedes that one's turns.
struct token_range trajectory_prompt(const struct trajectory *trajectory);
// From the first trained token to the last.
struct token_range trajectory_completion(const struct trajectory *trajectory);

// Appends the completion as rewards and people see it, without special tokens.
void trajectory_text(const struct trajectory *trajectory, const struct tokenizer *tokenizer,
                     struct buffer *text);
