// TensorBoard's event files: a new one in `output_dir`/tensorboard each time that the job starts.
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "common/base/memory.h"

// TensorBoard forgets what earlier files say of `first_step` and later. Close it with fclose.
FILE *tensorboard_open(const char *output_dir, int64_t first_step, struct error *error);

// Writes each number of the line as a scalar, named by line_visit_tags. On failure errno says why.
bool tensorboard_write(FILE *file, const char *prefix, json_t *line);
