// Starting values for weights that no file provides, as a pure function of the seed.
#pragma once

#include "common/backend/backend.h"
#include "common/model/layout.h"

struct initial_weights {
    const struct model_shape *shape;
    const struct lora *lora;     // NULL for a model's own weights
    const struct layout *layout; // of those, in the formats that are wanted
    uint64_t seed;               // the job's
};

// Queues the filling of a whole unit, padding included, on the compute lane. Matrices are
// bell-shaped with the shape's deviation, norms multiply by 1, and other vectors are 0
// unless the architecture's `start_vector` says otherwise. An adapter's A is uniform in
// +-1 / sqrt(inputs) and its B is 0. A scalar head has the deviation 1 / sqrt(width + 1).
void initial_unit(struct backend *backend, const struct initial_weights *weights, int32_t unit,
                  void *to);

// Gives the scalar head within `head_unit` those same values, and leaves the rest of the unit.
void initial_scalar_head(struct backend *backend, const struct initial_weights *weights,
                         void *head_unit);
