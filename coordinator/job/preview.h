// `--preview`: a job's first rows as its model will see them. It reads no weights and writes no
// file of the job's.
#pragma once

#include "coordinator/config/config.h"

enum { PREVIEW_USUAL_ROWS = 3 };

// Prints the rows of jobs->items[index] on standard output, and the warnings on standard error.
bool preview_print(const struct config_jobs *jobs, size_t index, int64_t rows, struct error *error);
