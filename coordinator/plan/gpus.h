// Whether a host's GPUs can run a job, decided before any process starts.
#pragma once

#include <jansson.h>

#include "common/job/job.h"

// What a job may plan for on each of them.
int64_t gpus_budget_bytes(const struct device_info *gpus);

// If other processes hold memory, these say so: in a list of texts, and in the error of a plan that
// does not fit. The second returns false.
void gpus_warn_of_others(const struct device_info *gpus, json_t *warnings);
bool gpus_explain_shortage(const struct device_info *gpus, struct error *error);

// Refuses GPUs of several models.
bool gpus_check_alike(const struct device_info *gpus, struct error *error);

// Refuses a planned job that needs more than the host allows, as in a container by default.
bool gpus_check_plan(const struct device_info *gpus, const struct job *job, struct error *error);
