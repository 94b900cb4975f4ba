// Runs on the device what the scheduler has decided: prefill, copies, and bursts of decoding.
#pragma once

#include "common/control/worker.h"
#include "common/job/workspace.h"
#include "gend/scheduler.h"

// All that the kernels of a decoding step depend on. The rest, each row's sampling included, is
// data on the device.
struct step_shape {
    int32_t rows;
    bool any_top_k, any_top_p, any_min_p;
};

// A step feeds itself, so it can be replayed back to back.
struct recording {
    struct step_shape shape;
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
    struct sequence_slots *slots;
    struct sampling *sampling;
    struct draw *draws;
    struct expert_tally expert_tally; // of the last burst
};

bool runner_open(struct runner *runner, struct worker *worker, struct error *error);
void runner_close(struct runner *runner);

// Finds the weights and the workspace in a lease that has just been taken.
void runner_begin_lease(struct runner *runner);

// Queues the pass, and does not wait for it.
void runner_prefill(struct runner *runner, const struct scheduler *scheduler,
                    const struct prefill *prefill);

// How many steps are worth running between two looks at the results.
int32_t runner_burst_steps(const struct runner *runner);

// Leaves each row's ring in `draws`.
bool runner_decode(struct runner *runner, const struct scheduler *scheduler, struct burst burst,
                   struct error *error);
