// What a model's folder has beside its language model: a vision tower, a predictor of further
// tokens, a processor's settings. Baton computes nothing with them, and exports them as they were.
#pragma once

#include "common/base/error.h"
#include "common/model/shape.h"

struct carried;

// Reads the processor's files, and opens those with the tensors, so that the folder may go. It may
// be a checkpoint. Gives NULL on failure.
struct carried *carried_open(const char *folder, const struct model_shape *shape, bool with_weights,
                             struct error *error);

// Adds it all to a checkpoint, or to a folder whose other weights are complete.
bool carried_write(struct carried *carried, const char *folder, struct error *error);

bool carried_has_tensors(const struct carried *carried);

void carried_close(struct carried *carried); // takes NULL
