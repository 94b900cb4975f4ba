// Writes a job's models: final/, and final-adapter/, final-critic/ and final-ema/ where they exist.
#pragma once

#include "coordinator/tasks/run.h"

// Each folder appears whole, or not at all.
bool results_write(struct run *run, struct error *error);

// The name of one that is not there, final/ before any other; or NULL.
const char *results_missing(const struct setup *setup);

// Fails if one of them that is there has lost a file, or has one that is cut short.
bool results_check(const struct setup *setup, struct error *error);
