// A unit within a pass, and the norms and linear maps that are applied with its weights.
#pragma once

#include "common/model/pass.h"

struct unit_pass {
    const struct model *model;
    struct backend *backend;
    const struct unit_layout *base, *adapters;
    const struct unit_view *view;
    int64_t rows;
    void *const *low_rank; // the layer's, by tensor
    void *d_low_rank, *dequantized, *shares;
};

struct unit_pass unit_pass_of(const struct pass *pass, int32_t unit, const struct unit_view *view,
                              int64_t rows);

const void *unit_weights(const struct unit_pass *unit, enum tensor_id id);
float *unit_gradients(const struct unit_pass *unit, enum tensor_id id);

// y = scale * x, for rows of the hidden width. `y` may be `x`.
void unit_scale(const struct unit_pass *unit, float scale, const void *x, void *y);

// In a slice, `data` has the rank's share of some columns, [rows, width], and gets all `ways` of
// them side by side. Every rank of the group must do the same.
void unit_join(const struct unit_pass *unit, void *data, int64_t rows, int32_t width, int32_t ways);

// Each completes its operation's arguments from the tensor `id`, its bias and its adapters.
void unit_norm(const struct unit_pass *unit, enum tensor_id id, struct norm call);
void unit_norm_backward(const struct unit_pass *unit, enum tensor_id id, struct norm_backward call);
void unit_linear(const struct unit_pass *unit, enum tensor_id id, struct linear call);
void unit_linear_backward(const struct unit_pass *unit, enum tensor_id id,
                          struct linear_backward call);
void unit_grouped_linear(const struct unit_pass *unit, enum tensor_id id,
                         struct grouped_linear call);
void unit_grouped_linear_backward(const struct unit_pass *unit, enum tensor_id id,
                                  struct grouped_linear_backward call);
