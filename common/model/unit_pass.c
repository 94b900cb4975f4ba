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
                              .d_low_rank = pass->activations.d_low_rank,
                              .dequantized = pass->activations.dequantized,
                              .shares = pass->activations.shares};
}

const void *unit_weights(const struct unit_pass *unit, enum tensor_id id) {
    return tensor_weights(unit->base->tensors[id], unit->view->weights);
}

float *unit_gradients(const struct unit_pass *unit, enum tensor_id id) {
    return tensor_gradients(unit->base->tensors[id], unit->view->gradients);
}

// A matrix in the model's dtype. One that is quantised lasts until the next is asked for.
static const void *matrix_values(const struct unit_pass *unit, enum tensor_id id) {
    struct tensor tensor = unit->base->tensors[id];
    if (!tensor.quantized)
        return unit_weights(unit, id);
    struct dequantize call = {tensor_elements(tensor), tensor_nf4(tensor, unit->view->weights),
                              unit->dequantized};
    unit->backend->dequantize(unit->backend, &call);
    return unit->dequantized;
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
    call.zero_centered = shape->zero_centered_norms;
    call.weight = unit_weights(unit, id);
    call.bias = bias_weights(unit, id);
    unit->backend->norm(unit->backend, &call);
}

void unit_norm_backward(const struct unit_pass *unit, enum tensor_id id,
                        struct norm_backward call) {
    call.kind = unit->model->shape.norm;
    call.rows = unit->rows;
    call.width = unit->model->shape.hidden;
    call.zero_centered = unit->model->shape.zero_centered_norms;
    call.weight = unit_weights(unit, id);
    call.d_weight = unit_gradients(unit, id);
    call.d_bias = bias_gradients(unit, id);
    unit->backend->norm_backward(unit->backend, &call);
}

void unit_scale(const struct unit_pass *unit, float scale, const void *x, void *y) {
    struct add_scaled call = {.rows = unit->rows,
                              .width = unit->model->shape.hidden,
                              .addend = x,
                              .scale = scale,
                              .y = y};
    unit->backend->add_scaled(unit->backend, &call);
}

void unit_join(const struct unit_pass *unit, void *data, int64_t rows, int32_t width,
               int32_t ways) {
    if (ways < 2)
        return;
    int64_t bytes = width * dtype_bytes(unit->model->dtype);
    int64_t repeats = unit->model->place.degree / ways;
    unit->backend->all_gather(unit->backend, LANE_COMPUTE, unit->shares, data, rows * bytes);
    struct copy_strided call = {.bytes = bytes,
                                .counts = {rows, ways},
                                .from = unit->shares,
                                .from_strides = {bytes, repeats * rows * bytes},
                                .to = data,
                                .to_strides = {ways * bytes, bytes}};
    unit->backend->copy_strided(unit->backend, &call);
}

static struct linear_adapters adapters_of(const struct unit_pass *unit, enum tensor_id id) {
    const struct layout *layout = &unit->model->adapters;
    const struct unit_view *view = unit->view;
    struct linear_adapters adapters = {.rank = layout->adapter_rank,
                                       .scale = layout->adapter_scale,
                                       .d_low_rank = unit->d_low_rank};
    for (int32_t i = 0; i < unit->adapters->adapter_count; i++) {
        const struct adapter *adapter = &unit->adapters->adapters[i];
        if (adapter->target.tensor != id)
            continue;
        INVARIANT(adapters.count < MAX_LINEAR_ADAPTERS);
        adapters.low_rank = unit->low_rank[id];
        adapters.items[adapters.count++] =
            (struct linear_adapter){.first = adapter->rows.first,
                                    .outputs = adapter->b.rows,
                                    .a = tensor_weights(adapter->a, view->adapters),
                                    .b = tensor_weights(adapter->b, view->adapters),
                                    .d_a = tensor_gradients(adapter->a, view->adapter_gradients),
                                    .d_b = tensor_gradients(adapter->b, view->adapter_gradients)};
    }
    return adapters;
}

void unit_linear(const struct unit_pass *unit, enum tensor_id id, struct linear call) {
    struct linear_adapters adapters = adapters_of(unit, id);
    call.rows = unit->rows;
    call.inputs = unit->base->tensors[id].columns;
    call.outputs = unit->base->tensors[id].rows;
    call.y_stride = call.outputs;
    call.quantized = tensor_nf4(unit->base->tensors[id], unit->view->weights);
    call.weight = call.quantized.codes ? unit->dequantized : unit_weights(unit, id);
    call.bias = bias_weights(unit, id);
    call.scale = 1;
    call.adapters = adapters.count ? &adapters : NULL;
    unit->backend->linear(unit->backend, &call);
}

void unit_linear_backward(const struct unit_pass *unit, enum tensor_id id,
                          struct linear_backward call) {
    struct linear_adapters adapters = adapters_of(unit, id);
    call.rows = unit->rows;
    call.inputs = unit->base->tensors[id].columns;
    call.outputs = unit->base->tensors[id].rows;
    call.dy_stride = call.outputs;
    call.weight = matrix_values(unit, id);
    call.scale = 1;
    call.d_weight = unit_gradients(unit, id);
    call.d_bias = bias_gradients(unit, id);
    call.adapters = adapters.count ? &adapters : NULL;
    unit->backend->linear_backward(unit->backend, &call);
}

// Completes `given`, which has the buffers. An expert's matrix has one adapter at most.
static struct grouped_adapter grouped_adapter_of(const struct unit_pass *unit, enum tensor_id id,
                                                 struct grouped_adapter given) {
    struct linear_adapters adapters = adapters_of(unit, id);
    if (adapters.count == 0)
        return (struct grouped_adapter){0};
    given.rank = adapters.rank;
    given.scale = adapters.scale;
    given.a = adapters.items[0].a;
    given.b = adapters.items[0].b;
    given.d_a = adapters.items[0].d_a;
    given.d_b = adapters.items[0].d_b;
    return given;
}

void unit_grouped_linear(const struct unit_pass *unit, enum tensor_id id,
                         struct grouped_linear call) {
    call.inputs = unit->base->tensors[id].columns;
    call.outputs = unit->base->tensors[id].rows / call.routing.experts;
    call.weight = matrix_values(unit, id);
    call.adapter = grouped_adapter_of(unit, id, call.adapter);
    unit->backend->grouped_linear(unit->backend, &call);
}

void unit_grouped_linear_backward(const struct unit_pass *unit, enum tensor_id id,
                                  struct grouped_linear_backward call) {
    call.inputs = unit->base->tensors[id].columns;
    call.outputs = unit->base->tensors[id].rows / call.routing.experts;
    call.weight = matrix_values(unit, id);
    call.d_weight = unit_gradients(unit, id);
    call.adapter = grouped_adapter_of(unit, id, call.adapter);
    unit->backend->grouped_linear_backward(unit->backend, &call);
}
