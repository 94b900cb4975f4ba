// Everything that can be done, and found wrong, before a job's first process starts. It writes
// nothing to `output_dir`.
#pragma once

#include "coordinator/agents/agents.h"
#include "coordinator/data/dataset.h"
#include "coordinator/output/progress.h"
#include "coordinator/plan/planner.h"
#include "coordinator/rewards/rewards.h"
#include "coordinator/setup/models.h"

struct setup {
    struct config config; // with nothing left auto
    struct first_start first_start;
    const char *parent; // of a fork, or NULL; see parent.h
    struct device_info gpus;
    struct job job;
    struct models models;
    struct datasets data;
    const struct config_data *local_data; // config.data with hub files as paths; NULL with no data
    struct rewards *rewards;              // NULL if the task has none
    struct agents *agents;                // NULL unless the job has episodes
    struct plan_request request;
    struct meter meter;
    json_t *warnings;     // texts: what the models and rows say that the job does not use
    ARRAY(void *) blocks; // what `config` points to, beyond the loaded file
};

enum setup_aim {
    SETUP_TO_RUN,
    SETUP_TO_CHECK, // what earlier jobs of the pipeline will write need not be there
    SETUP_TO_PLAN,  // nor rows or tokenizers; nor hardware that is described, and then nor weights
    SETUP_TO_PREVIEW, // only the tokenizer, the limits and the data: no hardware, rewards or plan
};

// Prepares jobs->items[index]. To plan, it also prints the warnings.
struct setup *setup_open(const struct config_jobs *jobs, size_t index, enum setup_aim aim,
                         struct error *error);
void setup_print_warnings(const struct setup *setup);
void setup_close(struct setup *setup); // takes NULL

// The most tokens in a sequence of an evaluation, or else of a step, which evaluations leave alone.
static inline int32_t setup_positions(const struct setup *setup, bool evaluates) {
    return evaluates ? setup->job.plan.max_positions : setup->request.demand.max_positions;
}
