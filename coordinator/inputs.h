// Digests of what a job learns from, which tell whether that has changed since an earlier start.
#pragma once

#include "coordinator/setup/setup.h"

// A new object of digests by name: the data that is trained on, and each model that an earlier job
// of `pipeline` has written.
json_t *inputs_digest(const struct setup *setup, const struct config *pipeline,
                      struct error *error);

// Refuses, by name, any that differs.
bool inputs_check(json_t *before, const json_t *now, const char *output_dir, struct error *error);
