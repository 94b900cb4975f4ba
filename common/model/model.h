// A transformer, ready to run on a back end. It holds no weights: each call is given a view of the
// unit that it works on, which the caller has under a lease.
#pragma once

#include "common/backend/backend.h"
#include "common/model/layout.h"

// A slice's place in its group. A whole model has rank 0 of 1.
struct parallel_place {
    int32_t rank, degree;
};

struct model {
    struct model_shape shape;
    enum dtype dtype;             // of the activations and the cache
    struct layout base, adapters; // `adapters` is all zeros without LoRA

    struct parallel_place place;

    struct backend *backend;
    float *tables[MAX_LAYER_TYPES]; // each mixer's constants, on the device; NULL for none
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

// A page of the cache holds the layers one after another. This is the size of the first `layers`.
int64_t model_page_bytes(const struct model *model, int32_t layers);
// So does a slot for a sequence's recurrent state. Most models have none, and so a size of 0.
int64_t model_state_bytes(const struct model *model, int32_t layers);
