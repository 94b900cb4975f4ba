// From a pass's features to its outputs and its loss, and back to the features' gradient. Logits
// exist for one chunk of outputs at a time.
#pragma once

#include "common/control/worker.h"
#include "traind/batch.h"

struct objective {
    struct worker *worker;
    const struct batch *batch;
    const struct training_workspace *workspace;
    struct pass *pass;
    const struct head_view *view;
    const int32_t *targets; // on the device

    float *outputs; // on the host, filled in
    struct loss_totals totals;
};

bool objective_run(struct objective *objective, struct error *error);
