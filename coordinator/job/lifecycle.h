// One job from start to end: claims its output folder, starts its processes, runs its steps.
#pragma once

#include "coordinator/engine/remotes.h"
#include "coordinator/setup/setup.h"

// Returns the exit status, with `error` filled in unless that is 0.
int lifecycle_run(const struct setup *setup, const char *config_path, struct remotes *remotes,
                  struct error *error);
