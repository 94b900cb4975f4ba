// One job from start to end: claims its output folder, starts its processes, runs its steps.
#pragma once

#include "coordinator/engine/outposts.h"
#include "coordinator/setup/setup.h"

// Returns the exit status, with `error` filled in unless that is 0.
int conduct_job(const struct setup *setup, const char *config_path, struct outposts *outposts,
                struct error *error);
