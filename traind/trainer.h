// Takes one micro-batch through a model: forward, the loss, and if asked, backward.
#pragma once

#include "common/control/worker.h"
#include "traind/batch.h"

// Fills in `outputs`, one for each of the batch's. Unless this is the last backward pass, the
// device may still be working on it when the call returns.
bool trainer_run(struct worker *worker, const struct model *model, const struct batch *batch,
                 float *outputs, struct pass_result *result, struct error *error);
