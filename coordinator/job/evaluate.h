// --evaluate: a job's evaluation on one model, beside the job, which may be running.
#pragma once

#include "coordinator/config/config.h"

// Prints the lines of eval.jsonl on standard output. `asked` is a model, or NULL for the job's
// newest. Returns the exit status, with `error` filled in unless that is 0.
int evaluate_run(const struct config_jobs *jobs, const char *asked, struct error *error);
