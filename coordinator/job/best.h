// Which checkpoint is the best by evaluation, and the link checkpoints/best that names it.
//
// The answer follows from eval.jsonl and the checkpoints that are there, so a job that was killed
// at any moment works it out again.
#pragma once

#include "coordinator/tasks/run.h"

// Refuses a checkpoint.best_by that the latest evaluation shows to be no figure of this job's.
bool best_check(const struct run *run, struct error *error);

// The best of the steps that have a checkpoint, and of those in `coming`; or 0. The earlier of two
// equals wins.
int64_t best_step(const struct run *run, const int64_t *coming, size_t coming_count);

// Points the link at the best that is there, or removes it if there is none.
bool best_link(const struct run *run, struct error *error);
