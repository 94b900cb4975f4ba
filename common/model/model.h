// A transformer, ready to run on a back end. It holds no weights: each call is given a view of the
// unit that it works on, which the caller has under a lease.
#pragma once

#include "common/backend/backend.h"
#include "common/model/layout.h"

struct model {
    struct model_shape shape;
    enum dtype dtype;
    struct layout base, adapters; // `adapters` is all zeros without LoRA

    struct backend *backend;
    float *slopes, *rotations; // on the device, as `struct attention` takes them
};

// One unit. Gradients are NULL for whatever is frozen.
struct unit_view {
    const void *weights, *adapters;
    float *gradients, *adapter_gradients;
};

// Gives a described model its back end, and its tables for positions below `positions`.
bool model_attach(struct model *model, struct backend *backend, int32_t positions,
                  struct error *error);
void model_detach(struct model *model);

// Both give NULL for a tensor that is absent, or in a unit that is NULL.
const void *model_weight(const struct model *model, const void *unit, struct tensor tensor);
float *model_gradient(float *unit, struct tensor tensor);
