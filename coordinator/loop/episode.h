// An episode: one prompt, one completion of it, and all that the job learns about the two.
#pragma once

#include "coordinator/data/dataset.h"

struct episode {
    int64_t example;          // in the data set
    int64_t row;              // in the data file
    int32_t number;           // among the samples of its prompt
    struct example_text text; // empty until `episodes_read_texts`
    struct sample sample;     // the prompt, then the completion as trained spans
    int32_t prompt_tokens;
    ARRAY(float) logprobs; // of the completion's tokens

    bool finished;
    bool stopped;   // at an end token or a stop string, rather than at the limit
    int32_t worker; // the rank that drew its last token, or NONE

    double reward;   // NaN if no reward gave a value
    double *rewards; // each one's own value
    json_t *extras;  // as rewards_extras gives them

    // For each token of the completion; NULL where the algorithm has no use for them.
    float *reference, *values, *advantages, *returns;
    bool trained; // it is part of the loss
};

// Each prompt's episodes are adjacent.
struct episodes {
    struct episode *items;
    size_t count, capacity;
    size_t group;
    const struct dataset *dataset;
};

// Adds a group for the data set's example `index`.
bool episodes_add(struct episodes *episodes, int64_t index, struct error *error);
// Parsing the rows is slow and generation needs only their tokens, so it is a step of its own.
bool episodes_read_texts(struct episodes *episodes, struct error *error);
void episodes_free(struct episodes *episodes);
void episode_free(struct episode *episode);

static inline int32_t episode_length(const struct episode *episode) {
    return (int32_t)episode->sample.tokens.count - episode->prompt_tokens;
}

static inline const int32_t *episode_completion(const struct episode *episode) {
    return episode->sample.tokens.items + episode->prompt_tokens;
}

// Appends the completion as rewards and people see it, without special tokens.
void episode_text(const struct episode *episode, const struct tokenizer *tokenizer,
                  struct buffer *text);

// A line of samples.jsonl. `tokenizer` is NULL for a job with no model.
json_t *episode_to_json(const struct episode *episode, int64_t step,
                        const struct tokenizer *tokenizer);
