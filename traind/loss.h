// The losses, as pure functions from a pass's outputs to the derivatives by those outputs. They run
// on the host, in double precision, the same for every back end; docs/algorithms.md has the
// formulas.
#pragma once

#include "common/job/requests.h"

// Consecutive outputs of a model: log-probs of target tokens, or a scalar head's values.
struct loss_batch {
    const float *outputs;
    const float *entropies; // zeros for a scalar head
    const struct term *terms;
    float *d_outputs, *d_entropies; // zeros, which become the derivatives times the loss scale
    int64_t count;
    const int32_t *sequence_outputs; // how they divide into sequences, unless the loss is by token
    int64_t sequences;
};

// Whether each output's derivative depends on that output alone, so that any run of them is a
// batch.
bool loss_is_by_token(const struct loss *loss);

// Adds to `totals`.
void loss_evaluate(const struct loss *loss, struct loss_batch batch, struct loss_totals *totals);
