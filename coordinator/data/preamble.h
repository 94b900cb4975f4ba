// What a row's other columns put before its prompt.
#pragma once

#include "coordinator/data/row.h"

// The history `fits` a prompt that was a string and is now one message; with any other, the row
// gets a notice. In `sft` its answers are trained too.
void preamble_add_history(struct row *row, const json_t *columns, enum row_use use, bool fits);

// A conversation's own system message comes before its row's, and that before the job's, which may
// be NULL.
void preamble_add_system(struct row *row, const json_t *columns, const char *job_system);
