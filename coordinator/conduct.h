// One job from start to end: claims its output folder, starts its processes, runs its steps.
#pragma once

#include "coordinator/setup/setup.h"

// Returns the exit status, with `error` filled in unless that is 0. `jobs` is what the file at
// `config_path` holds.
int conduct_job(const struct setup *setup, const struct config_jobs *jobs, const char *config_path,
                struct error *error);
