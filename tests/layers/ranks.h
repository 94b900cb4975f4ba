// Runs the code of shardd and traind on a job that no config.json can describe, with a thread for
// each rank, in the memory that its plan gives it.
#pragma once

#include "common/control/worker.h"
#include "shardd/holding.h"

struct rank {
    struct worker worker;
    struct holdings holdings; // loaded
    struct model model;       // the job's first, attached
};

typedef bool rank_function(struct rank *rank, void *context, struct error *error);

// Asserts that it succeeds on every rank.
void on_each_rank(const struct job *job, rank_function *function, void *context);
