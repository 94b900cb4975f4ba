// Norms and projections by tensor name, with LoRA's adapters beside the weights that they adapt.
#include "common/model/site.h"

struct site site_of(const struct pass *pass, const struct unit_view *unit, int64_t rows) {
    return (struct site){.model = pass->model,
                         .backend = pass->model->backend,
                         .unit = unit,
                         .rows = rows,
                         .d_low_rank = pass->activations.d_low_rank};
}

const void *site_weight(const struct site *site, enum tensor_id id) {
    return model_weight(site->model, site->unit->weights, site->model->base.tensors[id]);
}

float *site_gradient(const struct site *site, enum tensor_id id) {
    return model_gradient(site->unit->gradients, site->model->base.tensors[id]);
}

// A bias follows its weight in `enum tensor_id`; only the embeddings' projections never have one.
static bool may_have_bias(enum tensor_id id) {
    return id != TENSOR_PROJECT_IN && id != TENSOR_PROJECT_OUT;
}

void site_norm(const struct site *site, enum tensor_id id, struct norm call) {
    const struct model_shape *shape = &site->model->shape;
    call.kind = shape->norm;
    call.rows = site->rows;
    call.width = shape->hidden;
    call.epsilon = shape->norm_epsilon;
    call.weight = site_weight(site, id);
    call.bias = site_weight(site, id + 1);
    site->backend->norm(site->backend, &call);
}

void site_norm_backward(const struct site *site, enum tensor_id id, struct norm_backward call) {
    call.kind = site->model->shape.norm;
    call.rows = site->rows;
    call.width = site->model->shape.hidden;
    call.weight = site_weight(site, id);
    call.d_weight = site_gradient(site, id);
    call.d_bias = site_gradient(site, id + 1);
    site->backend->norm_backward(site->backend, &call);
}

static bool is_adapted(const struct model *model, enum tensor_id id) {
    for (int32_t i = 0; i < model->adapters.adapter_count; i++)
        if (model->adapters.adapters[i].target.tensor == id)
            return true;
    return false;
}

// y[:, target] += (scale * x * A^T) * B^T
static void adapt(const struct site *site, int32_t index, const struct linear *base) {
    const struct model *model = site->model;
    const struct adapter *adapter = &model->adapters.adapters[index];
    int32_t rank = adapter->a.rows;
    struct linear down = {.rows = site->rows,
                          .inputs = base->inputs,
                          .outputs = rank,
                          .x = base->x,
                          .weight = model_weight(model, site->unit->adapters, adapter->a),
                          .scale = model->adapters.adapter_scale,
                          .y = site->low_rank[index],
                          .y_stride = rank};
    struct linear up = {.rows = site->rows,
                        .inputs = rank,
                        .outputs = adapter->target.rows,
                        .x = down.y,
                        .weight = model_weight(model, site->unit->adapters, adapter->b),
                        .scale = 1,
                        .y =
                            (char *)base->y + adapter->target.first_row * dtype_bytes(model->dtype),
                        .y_stride = base->y_stride,
                        .accumulate = true};
    site->backend->linear(site->backend, &down);
    site->backend->linear(site->backend, &up);
}

static void adapt_backward(const struct site *site, int32_t index,
                           const struct linear_backward *base) {
    const struct model *model = site->model;
    const struct unit_view *unit = site->unit;
    const struct adapter *adapter = &model->adapters.adapters[index];
    int32_t rank = adapter->a.rows;
    struct linear_backward up = {.rows = site->rows,
                                 .inputs = rank,
                                 .outputs = adapter->target.rows,
                                 .x = site->low_rank[index],
                                 .weight = model_weight(model, unit->adapters, adapter->b),
                                 .scale = 1,
                                 .dy = (const char *)base->dy +
                                       adapter->target.first_row * dtype_bytes(model->dtype),
                                 .dy_stride = base->dy_stride,
                                 .dx = site->d_low_rank,
                                 .d_weight = model_gradient(unit->adapter_gradients, adapter->b)};
    struct linear_backward down = {.rows = site->rows,
                                   .inputs = base->inputs,
                                   .outputs = rank,
                                   .x = base->x,
                                   .weight = model_weight(model, unit->adapters, adapter->a),
                                   .scale = model->adapters.adapter_scale,
                                   .dy = up.dx,
                                   .dy_stride = rank,
                                   .dx = base->dx,
                                   .accumulate = true,
                                   .d_weight = model_gradient(unit->adapter_gradients, adapter->a)};
    site->backend->linear_backward(site->backend, &up);
    site->backend->linear_backward(site->backend, &down);
}

void site_project(const struct site *site, enum tensor_id id, struct linear call) {
    const struct model *model = site->model;
    call.rows = site->rows;
    call.inputs = model->base.tensors[id].columns;
    call.y_stride = call.outputs = model->base.tensors[id].rows;
    call.weight = site_weight(site, id);
    call.bias = may_have_bias(id) ? site_weight(site, id + 1) : NULL;
    call.scale = 1;
    if (!is_adapted(model, id)) {
        site->backend->linear(site->backend, &call);
        return;
    }

    // The adapters add to y before the activation sees it, so that cannot be fused.
    struct activate activate = {call.activation, site->rows, model->shape.feed_forward, call.y,
                                call.activated};
    call.activation = ACTIVATION_NONE;
    call.y_is_scratch = false;
    site->backend->linear(site->backend, &call);
    for (int32_t i = 0; i < model->adapters.adapter_count; i++)
        if (model->adapters.adapters[i].target.tensor == id)
            adapt(site, i, &call);
    if (activate.kind != ACTIVATION_NONE)
        site->backend->activate(site->backend, &activate);
}

void site_project_backward(const struct site *site, enum tensor_id id,
                           struct linear_backward call) {
    const struct model *model = site->model;
    call.rows = site->rows;
    call.inputs = model->base.tensors[id].columns;
    call.dy_stride = call.outputs = model->base.tensors[id].rows;
    call.weight = site_weight(site, id);
    call.scale = 1;
    call.d_weight = site_gradient(site, id);
    call.d_bias = may_have_bias(id) ? site_gradient(site, id + 1) : NULL;
    site->backend->linear_backward(site->backend, &call);
    for (int32_t i = 0; i < model->adapters.adapter_count; i++)
        if (model->adapters.adapters[i].target.tensor == id)
            adapt_backward(site, i, &call);
}
