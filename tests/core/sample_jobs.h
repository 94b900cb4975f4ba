// Describes jobs, as coordinator/setup does from a configuration.
#pragma once

#include "coordinator/plan/planner.h"

struct model_shape shape_of(const char *folder);

// A job of one trained model with random weights, which the caller frees. A `lora_rank` of 0 trains
// all of it.
struct job *job_of(struct model_shape shape, int32_t lora_rank);
// Adds the frozen starting policy.
void job_add_reference(struct job *job);

// Leaves every choice to the planner.
struct plan_request free_request(struct demand demand, int64_t device_bytes, int64_t host_bytes);
