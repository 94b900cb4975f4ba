// The trainer: has every rank's `traind` run workloads through models, all within one cycle.
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/trainer/packer.h"

// One workload through one model.
struct model_pass {
    int32_t model;
    struct workload workload;
    struct loss loss;
    const struct term *terms; // one for each output; NULL for all zeros
    bool backward;            // a model's backward passes are adjacent, and add up to its gradient

    float *outputs;            // filled in under LOSS_NONE; the caller's memory
    struct pass_result result; // summed over the micro-batches, in their order
};

struct trainer;

struct trainer *trainer_open(struct engine *engine); // which must outlive it
void trainer_close(struct trainer *trainer);         // takes NULL

// Opens a cycle and sends the micro-batches. If it succeeds, the caller may do work of its own
// while the devices do theirs, and must then call trainer_wait.
bool trainer_start(struct trainer *trainer, struct model_pass *passes, size_t count,
                   struct error *error);
// Fills in the passes' results, and leaves the cycle open, with the gradients in place, for the
// caller to close. If a `traind` dies, the cycle is given up and done again.
bool trainer_wait(struct trainer *trainer, struct error *error);

// Both, for passes with no gradient, and it closes the cycle. With no passes it opens none.
bool trainer_score(struct trainer *trainer, struct model_pass *passes, size_t count,
                   struct error *error);
