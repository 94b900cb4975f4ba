// The tasks that learn from a file alone: `sft`, `reward` and `dpo`.
#pragma once

#include "coordinator/tasks/run.h"

extern const struct task_functions supervised_task;

// Examples from a data set, and the pass that trains on them.
struct supervised_batch {
    ARRAY(struct example) examples;
    ARRAY(const struct sample *) samples;
    struct term *terms;
    struct model_pass pass;
    int64_t tokens;
    int64_t chosen_tokens; // in DPO: those of the chosen sides that are trained
    int64_t count;         // what the loss is a mean over: trained tokens, or pairs
};

// Takes the next `rows` examples, with `weight` times their mean as the loss. Whatever it returns,
// call supervised_batch_free.
bool supervised_batch_take(struct supervised_batch *batch, struct run *run, enum loss_kind kind,
                           const struct dataset *dataset, struct cursor *cursor, int64_t rows,
                           double weight, struct error *error);
void supervised_batch_free(struct supervised_batch *batch);
