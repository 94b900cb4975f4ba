// A job with real workers, for a test program that stands where the coordinator would.
#pragma once

#include "coordinator/tasks/run.h"

struct live_job {
    struct config_jobs jobs;
    struct setup *setup;
    struct remotes remotes;
    struct run run;
};

// Returns once the workers of that run.json are serving. `job` must not move.
void live_job_start(struct live_job *job, const char *config_path);
void live_job_stop(struct live_job *job);
