// A unit within a pass, and the norms and projections that are applied with its weights.
#pragma once

#include "common/model/pass.h"

struct site {
    const struct model *model;
    struct backend *backend;
    const struct unit_view *unit;
    int64_t rows;
    void *const *low_rank; // the layer's, where adapters apply
    void *d_low_rank;
};

struct site site_of(const struct pass *pass, const struct unit_view *unit, int64_t rows);

const void *site_weight(const struct site *site, enum tensor_id id);
float *site_gradient(const struct site *site, enum tensor_id id);

// Each completes its operation's arguments from the tensor `id`, its bias and its adapters.
void site_norm(const struct site *site, enum tensor_id id, struct norm call);
void site_norm_backward(const struct site *site, enum tensor_id id, struct norm_backward call);
void site_project(const struct site *site, enum tensor_id id, struct linear call);
void site_project_backward(const struct site *site, enum tensor_id id, struct linear_backward call);
