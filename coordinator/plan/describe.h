// The plan, for people.
#pragma once

#include <stdio.h>

#include "coordinator/plan/planner.h"

// What `--plan` prints.
void plan_print(FILE *stream, const struct job *job, const struct plan_request *request);

// One line, without its end. The caller frees it.
char *plan_summary(const struct job *job);
