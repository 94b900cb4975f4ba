// The tasks that learn from a file alone: `sft`, `reward` and `dpo`.
#pragma once

#include "coordinator/loop/run.h"

extern const struct task_parts supervised_task;

// Examples from a data set, and the sweep that trains on them.
struct lesson {
    ARRAY(struct example) examples;
    ARRAY(const struct sample *) samples;
    struct term *terms;
    struct sweep sweep;
    int64_t tokens;
    int64_t count; // what the loss is a mean over: trained tokens, or pairs
};

// Takes the next `rows` examples, with `weight` times their mean as the loss. Whatever it returns,
// call lesson_free.
bool lesson_prepare(struct lesson *lesson, struct run *run, enum loss_kind kind,
                    const struct dataset *dataset, struct cursor *cursor, int64_t rows,
                    double weight, struct error *error);
void lesson_free(struct lesson *lesson);
