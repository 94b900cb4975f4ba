// One update: backward passes, and then the gradients of all their models are applied, or of none.
#pragma once

#include "coordinator/tasks/run.h"

// As trainer_start: if it succeeds, update_finish must follow, with the same passes.
bool update_start(struct run *run, struct model_pass *passes, size_t count, struct error *error);
bool update_finish(struct run *run, const struct model_pass *passes, size_t count,
                   struct step_totals *totals, struct error *error);
