// What the parts of the planner share: the job whose plan they change, and what was asked for.
#pragma once

#include "coordinator/plan/footprint.h"

// A candidate displaces one that is preferred only if its estimate is better by this ratio.
static const double MARGIN = 1.05;

struct search {
    struct job *job;
    const struct plan_request *request;
};

static inline bool within_budget(const struct search *search) {
    return plan_device_bytes(search->job) <= search->request->device_bytes &&
           plan_host_bytes(search->job) <= search->request->host_bytes;
}
