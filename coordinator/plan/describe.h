// The plan, for people.
#pragma once

#include <stdio.h>

#include "coordinator/plan/planner.h"

// What `--plan` prints.
void plan_print(FILE *stream, const struct job *job, const struct plan_request *request);

// Whether the cache is so small that generation will run nearly alone. If it is, `warning` says so,
// and what to try.
bool plan_warning(const struct job *job, const struct demand *demand, struct error *warning);

// One line, without its end. The caller frees it.
char *plan_summary(const struct job *job);
