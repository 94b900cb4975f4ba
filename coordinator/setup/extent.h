// How long sequences may be, and from that and the data, the worst case that the plan must meet.
#pragma once

#include "coordinator/data/dataset.h"
#include "coordinator/plan/planner.h"
#include "coordinator/setup/models.h"

// Fits the token limits that are auto to the models' positions, and refuses any that exceed them.
bool extent_settle_limits(struct config *config, const struct job *job, const struct models *models,
                          struct error *error);

// Data that is not open, as a plan may lack it, is taken to reach the limits.
struct demand extent_demand(const struct config *config, const struct job *job,
                            const struct models *models, const struct datasets *data);

// The steps of training; 0 if the job has none, or if they follow from data that is not open.
int64_t extent_steps(const struct config *config, const struct dataset *train);
