// Whether a remote may work for a job, and what an attachment is to run. Pure functions.
#pragma once

#include "common/control/remote_protocol.h"
#include "coordinator/plan/planner.h"

// With `mixed`, numbers that may differ from the job's are no reason to refuse.
bool admit_node(const struct job *job, bool mixed, const struct remote_info *node,
                struct error *error);

// Makes `replica`: a job of one rank that has the generator alone, frozen, with a plan of its own.
bool admit_attachment(const struct job *job, const struct plan_request *request, bool mixed,
                      const struct remote_info *attachment, struct job *replica,
                      struct error *error);
