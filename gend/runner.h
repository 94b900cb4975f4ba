// Runs on the device what the scheduler has decided: prefill, page copies, and bursts of decoding.
#pragma once

#include "common/control/worker.h"
#include "common/job/workspace.h"
#include "gend/scheduler.h"

// One decoding step for a number of rows. It feeds itself, so it can be replayed back to back.
struct recording {
    int32_t rows;
    struct sampling sampling;
    struct graph *graph;
};

struct runner {
    struct worker *worker;
    struct model model;
    ARRAY(struct recording) recordings;

    // Valid during a lease.
    struct unit_view *units;
    struct generation_workspace device;

    // The host's side of the workspace's arrays.
    int32_t *tokens, *positions, *page_table;
    struct segment *segments;
    uint64_t *keys;
    struct draw *draws;
};

bool runner_open(struct runner *runner, struct worker *worker, struct error *error);
void runner_close(struct runner *runner);

// Finds the weights and the workspace in a lease that has just been taken.
void runner_begin_turn(struct runner *runner);

// Brings the cache of every running sequence up to its last token but one.
void runner_prefill(struct runner *runner, struct scheduler *scheduler);

// How many steps are worth running between two looks at the results.
int32_t runner_burst_steps(const struct runner *runner);

// Leaves each running sequence's ring in `draws`.
bool runner_decode(struct runner *runner, const struct scheduler *scheduler,
                   const struct sampling *sampling, int32_t steps, struct error *error);
