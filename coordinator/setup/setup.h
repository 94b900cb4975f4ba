// Everything that can be done, and found wrong, before a job's first process starts. It writes
// nothing to `output_dir`.
#pragma once

#include "coordinator/data/dataset.h"
#include "coordinator/output/progress.h"
#include "coordinator/plan/planner.h"
#include "coordinator/rewards/rewards.h"
#include "coordinator/setup/cast.h"

struct setup {
    struct config config; // with nothing left auto
    struct job job;
    struct cast cast;
    struct datasets data;
    struct rewards *rewards; // NULL if the task has none
    struct plan_request request;
    struct meter meter;
    ARRAY(void *) blocks; // what `config` points to, beyond the loaded file
};

// Prepares jobs->items[index]. For a mere plan, hardware that the configuration describes need not
// be there, and then neither need the weights.
struct setup *setup_open(const struct config_jobs *jobs, size_t index, bool only_plan,
                         struct error *error);
void setup_close(struct setup *setup); // takes NULL

int64_t setup_steps_in_epoch(const struct setup *setup);
