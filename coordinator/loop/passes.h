// Has every rank's `traind` run workloads through models, all within one cycle.
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/loop/packer.h"

// One workload through one model.
struct sweep {
    int32_t model;
    struct workload workload;
    struct loss loss;
    const struct term *terms; // one for each output; NULL for all zeros
    bool backward;            // a model's backward sweeps are adjacent, and add up to its gradient
    // Work for the time that the devices spend on the sweep; may be NULL. A cycle that is done
    // again calls it again.
    void (*meanwhile)(void *context);
    void *context;

    float *outputs;            // filled in under LOSS_NONE; the caller's memory
    struct pass_result result; // summed over the micro-batches, in their order
};

// Opens a cycle and leaves it open, with the gradients in place, for the caller to close. If a
// `traind` dies, the cycle is given up and done again.
bool passes_run(struct engine *engine, struct sweep *sweeps, size_t count, struct error *error);

// The same, for sweeps with no gradient: it closes the cycle. With no sweeps it opens none.
bool passes_score(struct engine *engine, struct sweep *sweeps, size_t count, struct error *error);
