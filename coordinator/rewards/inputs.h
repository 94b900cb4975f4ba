// What a reward is told about a sample, its row and the job.
#pragma once

#include "coordinator/rewards/rewards.h"

// What all the samples of a batch share.
struct reward_context {
    const struct config *config;
    json_t *columns; // an array of the names that any row has; shared, so replaced and not changed
    bool has_answers;
    int64_t step;
    double epoch;
};

struct reward_context reward_context_new(const struct config *config);
void reward_context_add_columns(struct reward_context *context, const json_t *columns);
void reward_context_free(struct reward_context *context);

// Whether a row can fill the column or parameter `name`.
bool reward_check_column(const json_t *columns, const char *name, struct error *error);

// A new item for the samples of a `struct call`.
json_t *reward_describe(const struct reward_context *context, const struct reward_input *input);
