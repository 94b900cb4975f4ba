// A simple model of a plan's time, by which the planner compares plans. It takes every sample to be
// as long as it may be. Its rates are constants, so a plan does not depend on a measurement.
#pragma once

#include "coordinator/plan/planner.h"

// For one rank, with generation included.
double estimate_step_seconds(const struct job *job, const struct demand *demand);

// The job must have a generator.
double estimate_generation_seconds(const struct job *job, const struct demand *demand);
