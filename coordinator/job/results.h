// Writes a job's models: final/, and final-adapter/, final-critic/ and final-ema/ where they exist.
#pragma once

#include "coordinator/tasks/run.h"

// Each folder appears whole, or not at all.
bool results_write(struct run *run, struct error *error);

// Fails if one of them is missing, has lost a file, or has one that is cut short.
bool results_check(const struct setup *setup, struct error *error);
