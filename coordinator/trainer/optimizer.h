// The coordinator's part in an update: from the gradients' norms to what each `shardd` is told to
// apply. Pure functions.
#pragma once

#include "common/job/requests.h"
#include "coordinator/config/config.h"

struct loss_scale {
    double value; // 1 unless the dtype is fp16
    int64_t clean_updates, overflows;
};

struct loss_scale loss_scale_initial(const struct config *config);

struct gradient {
    int32_t model;
    double sum_of_squares; // with the loss scale still in it
    double learning_rate;
    double norm; // filled in, before clipping
};

// `versions` count each model's updates so far. If any gradient is not finite, no model is updated
// and only the loss scale changes. Fails when fp16 overflows at the least scale, or, with a fixed
// scale, when ten steps in a row have been skipped.
bool optimizer_decide(const struct config *config, const int64_t *versions,
                      struct gradient *gradients, size_t count, struct loss_scale *scale,
                      struct close_request *request, struct error *error);
