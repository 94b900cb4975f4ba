// The loop that every task shares: evaluate, step, report, and at the end write the models.
#pragma once

#include "coordinator/job/checkpoints.h"

int64_t steps_in_all(const struct config *config);
bool steps_end_in_a_model(const struct config *config);

// Evaluates each set that has no line for the run's step.
bool steps_evaluate(struct run *run, struct error *error);

enum run_outcome {
    RUN_FINISHED,
    RUN_STOPPED, // by a signal, with nothing lost that a checkpoint could keep
    RUN_FAILED
};

// From run->at to the end of the job, on an engine that has started. SIGINT and SIGTERM end it
// early, with a checkpoint: a step that has applied an update is finished, and any other abandoned.
enum run_outcome steps_run(struct run *run, struct checkpoints *checkpoints, struct error *error);
