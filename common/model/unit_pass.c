// Norms and linear maps by tensor name, with LoRA's adapters beside the weights that they adapt.
#include "common/model/unit_pass.h"

struct unit_pass unit_pass_of(const struct pass *pass, int32_t unit, const struct unit_view *view,
                              int64_t rows) {
    return (struct unit_pass){.model = pass->model,
                              .backend = pass->model->backend,
                              .base = layout_unit(&pass->model->base, unit),
                              .adapters = layout_unit(&pass->model->adapters, unit),
                              .view = view,
                              .rows = rows,
                              .d_low_rank = pass->activations.d_low_rank};
}

const void *unit_weights(const struct unit_pass *unit, enum tensor_id id) {
    return tensor_weights(unit->base->tensors[id], unit->view->weights);
}

float *unit_gradients(const struct unit_pass *unit, enum tensor_id id) {
    return tensor_gradients(unit->base->tensors[id], unit->view->gradients);
}

static const void *bias_weights(const struct unit_pass *unit, enum tensor_id id) {
    return tensor_weights(layout_bias(unit->base, id), unit->view->weights);
}

static float *bias_gradients(const struct unit_pass *unit, enum tensor_id id) {
    return tensor_gradients(layout_bias(unit->base, id), unit->view->gradients);
}

void unit_norm(const struct unit_pass *unit, enum tensor_id id, struct norm call) {
    const struct model_shape *shape = &unit->model->shape;
    call.kind = shape->norm;
    call.rows = unit->rows;
    call.width = shape->hidden;
    call.epsilon = shape->norm_epsilon;
    call.weight = unit_weights(unit, id);
    call.bias = bias_weights(unit, id);
    unit->backend->norm(unit->backend, &call);
}

void unit_norm_backward(const struct unit_pass *unit, enum tensor_id id,
                        struct norm_backward call) {
    call.kind = unit->model->shape.norm;
    call.rows = unit->rows;
    call.width = unit->model->shape.hidden;
    call.weight = unit_weights(unit, id);
    call.d_weight = unit_gradients(unit, id);
    call.d_bias = bias_gradients(unit, id);
    unit->backend->norm_backward(unit->backend, &call);
}

static bool is_adapted(const struct unit_pass *unit, enum tensor_id id) {
    for (int32_t i = 0; i < unit->adapters->adapter_count; i++)
        if (unit->adapters->adapters[i].target.tensor == id)
            return true;
    return false;
}

// y[:, target] += (scale * x * A^T) * B^T
static void adapt(const struct unit_pass *unit, int32_t index, const struct linear *base) {
    const struct model *model = unit->model;
    const struct adapter *adapter = &unit->adapters->adapters[index];
    int32_t rank = adapter->a.rows;
    struct linear down = {.rows = unit->rows,
                          .inputs = base->inputs,
                          .outputs = rank,
                          .x = base->x,
                          .weight = tensor_weights(adapter->a, unit->view->adapters),
                          .scale = model->adapters.adapter_scale,
                          .y = unit->low_rank[index],
                          .y_stride = rank};
    struct linear up = {.rows = unit->rows,
                        .inputs = rank,
                        .outputs = adapter->rows.count,
                        .x = down.y,
                        .weight = tensor_weights(adapter->b, unit->view->adapters),
                        .scale = 1,
                        .y = (char *)base->y + adapter->rows.first * dtype_bytes(model->dtype),
                        .y_stride = base->y_stride,
                        .accumulate = true};
    unit->backend->linear(unit->backend, &down);
    unit->backend->linear(unit->backend, &up);
}

static void adapt_backward(const struct unit_pass *unit, int32_t index,
                           const struct linear_backward *base) {
    const struct model *model = unit->model;
    const struct unit_view *view = unit->view;
    const struct adapter *adapter = &unit->adapters->adapters[index];
    int32_t rank = adapter->a.rows;
    struct linear_backward up = {.rows = unit->rows,
                                 .inputs = rank,
                                 .outputs = adapter->rows.count,
                                 .x = unit->low_rank[index],
                                 .weight = tensor_weights(adapter->b, view->adapters),
                                 .scale = 1,
                                 .dy = (const char *)base->dy +
                                       adapter->rows.first * dtype_bytes(model->dtype),
                                 .dy_stride = base->dy_stride,
                                 .dx = unit->d_low_rank,
                                 .d_weight = tensor_gradients(adapter->b, view->adapter_gradients)};
    struct linear_backward down = {.rows = unit->rows,
                                   .inputs = base->inputs,
                                   .outputs = rank,
                                   .x = base->x,
                                   .weight = tensor_weights(adapter->a, view->adapters),
                                   .scale = model->adapters.adapter_scale,
                                   .dy = up.dx,
                                   .dy_stride = rank,
                                   .dx = base->dx,
                                   .accumulate = true,
                                   .d_weight =
                                       tensor_gradients(adapter->a, view->adapter_gradients)};
    unit->backend->linear_backward(unit->backend, &up);
    unit->backend->linear_backward(unit->backend, &down);
}

void unit_linear(const struct unit_pass *unit, enum tensor_id id, struct linear call) {
    call.rows = unit->rows;
    call.inputs = unit->base->tensors[id].columns;
    call.outputs = unit->base->tensors[id].rows;
    call.y_stride = call.outputs;
    call.weight = unit_weights(unit, id);
    call.bias = bias_weights(unit, id);
    call.scale = 1;
    if (!is_adapted(unit, id)) {
        unit->backend->linear(unit->backend, &call);
        return;
    }

    // The adapters add to y before the activation sees it, so that cannot be fused.
    int32_t width = call.activation == ACTIVATION_SWIGLU ? call.outputs / 2 : call.outputs;
    struct activate activate = {call.activation, unit->rows, width, call.y, call.activated};
    call.activation = ACTIVATION_NONE;
    call.y_is_scratch = false;
    unit->backend->linear(unit->backend, &call);
    for (int32_t i = 0; i < unit->adapters->adapter_count; i++)
        if (unit->adapters->adapters[i].target.tensor == id)
            adapt(unit, i, &call);
    if (activate.kind != ACTIVATION_NONE)
        unit->backend->activate(unit->backend, &activate);
}

void unit_linear_backward(const struct unit_pass *unit, enum tensor_id id,
                          struct linear_backward call) {
    call.rows = unit->rows;
    call.inputs = unit->base->tensors[id].columns;
    call.outputs = unit->base->tensors[id].rows;
    call.dy_stride = call.outputs;
    call.weight = unit_weights(unit, id);
    call.scale = 1;
    call.d_weight = unit_gradients(unit, id);
    call.d_bias = bias_gradients(unit, id);
    unit->backend->linear_backward(unit->backend, &call);
    for (int32_t i = 0; i < unit->adapters->adapter_count; i++)
        if (unit->adapters->adapters[i].target.tensor == id)
            adapt_backward(unit, i, &call);
}
