// Going once through a data set without training: the tasks `generate` and `score`, and the
// evaluation of an RL job.
#pragma once

#include "coordinator/tasks/run.h"

extern const struct task_functions inference_task;

bool inference_evaluate_policy(struct run *run, const struct eval_set *set, json_t *line,
                               struct error *error);
