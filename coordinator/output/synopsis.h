// What a job says of itself before its first step, and after its last.
#pragma once

#include "common/job/job.h"
#include "coordinator/data/dataset.h"

// A new array of [label, text]: the task, the models, the data and the plan.
json_t *synopsis_new(const struct config *config, const struct job *job,
                     const struct datasets *data, const char *plan);
void synopsis_add_data(json_t *synopsis, const struct datasets *data); // the data's lines alone
void synopsis_print(const json_t *synopsis);

// Where the results are, and how to load them.
void synopsis_print_results(const struct config *config, double seconds);
