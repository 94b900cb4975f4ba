// From the residual stream to logits or scalars, and back. Only the rows that are outputs come
// here.
#include "common/model/parallel.h"
#include "common/model/unit_pass.h"

struct output_matrix {
    const void *weight;
    float *gradient;
};

static struct output_matrix output_matrix(const struct model *model, const struct head_view *view) {
    const void *weights = view->head.weights;
    float *gradients = view->head.gradients;
    struct tensor tensor = model->base.head.tensors[TENSOR_OUTPUT];
    if (model->adapters.head.tensors[TENSOR_OUTPUT].rows) {
        weights = view->head.adapters;
        gradients = view->head.adapter_gradients;
        tensor = model->adapters.head.tensors[TENSOR_OUTPUT];
    } else if (!tensor.rows) {
        weights = view->embedding.weights;
        gradients = view->embedding.gradients;
        int32_t ways = ways_of(model->shape.logit_ways);
        tensor = tensor_share(model->base.embedding.tensors[TENSOR_TOKENS],
                              parallel_share(model->place, ways), ways);
    }
    return (struct output_matrix){tensor_weights(tensor, weights),
                                  tensor_gradients(tensor, gradients)};
}

static void select_outputs(const struct pass *pass, const void *from, bool accumulate) {
    struct gather_rows call = {.rows = pass->output_count,
                               .width = pass->model->shape.hidden,
                               .from = from,
                               .index = pass->outputs.index,
                               .to = pass->activations.selected,
                               .accumulate = accumulate};
    pass->model->backend->gather_rows(pass->model->backend, &call);
}

// Dividing the features does what dividing the logits would, on far fewer values.
static void divide_for_logits(const struct unit_pass *unit, void *rows) {
    const struct model_shape *shape = &unit->model->shape;
    if (shape->logits_divisor && shape->head == HEAD_LOGITS)
        unit_scale(unit, 1 / shape->logits_divisor, rows, rows);
}

void pass_features(struct pass *pass, const struct head_view *view) {
    const struct model_shape *shape = &pass->model->shape;
    const struct activations *all = &pass->activations;
    struct unit_pass unit = unit_pass_of(pass, shape->layers + 1, &view->head, pass->output_count);
    struct norm norm = {.x = all->selected, .y = all->normed, .statistics = all->final_statistics};

    if (shape->final_norm && pass->pending && !pass->outputs.index) {
        norm.x = pass->stream;
        norm.addend = pass->pending;
        norm.sum = all->selected;
    } else {
        select_outputs(pass, pass->stream, false);
        if (pass->pending)
            select_outputs(pass, pass->pending, true);
    }
    if (shape->final_norm)
        unit_norm(&unit, TENSOR_FINAL_NORM, norm);
    divide_for_logits(&unit, all->normed);
    if (all->features != all->normed)
        unit_linear(&unit, TENSOR_PROJECT_OUT,
                    (struct linear){.x = all->normed, .y = all->features});
}

void pass_features_backward(struct pass *pass, const struct head_view *view) {
    const struct model_shape *shape = &pass->model->shape;
    const struct activations *all = &pass->activations;
    struct unit_pass unit = unit_pass_of(pass, shape->layers + 1, &view->head, pass->output_count);
    struct backend *backend = unit.backend;

    if (all->features != all->normed)
        unit_linear_backward(
            &unit, TENSOR_PROJECT_OUT,
            (struct linear_backward){.x = all->normed, .dy = all->d_features, .dx = all->d_normed});
    divide_for_logits(&unit, all->d_normed);
    if (shape->final_norm)
        unit_norm_backward(&unit, TENSOR_FINAL_NORM,
                           (struct norm_backward){.x = all->selected,
                                                  .statistics = all->final_statistics,
                                                  .dy = all->d_normed,
                                                  .dx = all->d_normed});
    backend->zero(backend, all->d_stream, pass->rows * shape->hidden * dtype_bytes(backend->dtype));
    backend->scatter_rows(backend, &(struct scatter_rows){.rows = pass->output_count,
                                                          .width = shape->hidden,
                                                          .from = all->d_normed,
                                                          .index = pass->outputs.index,
                                                          .order = pass->outputs.order,
                                                          .to = all->d_stream});
}

static void *chunk_of(const struct model *model, void *features, struct chunk chunk) {
    return (char *)features +
           chunk.first * model->shape.embedding_width * dtype_bytes(model->dtype);
}

void pass_logits(struct pass *pass, const struct head_view *view, struct chunk chunk) {
    const struct model *model = pass->model;
    int32_t width = activations_output_width(model) / ways_of(model->shape.logit_ways);
    struct linear call = {.rows = chunk.count,
                          .inputs = model->shape.embedding_width,
                          .outputs = width,
                          .x = chunk_of(model, pass->activations.features, chunk),
                          .weight = output_matrix(model, view).weight,
                          .scale = 1,
                          .y = pass->activations.logits,
                          .y_stride = width,
                          .wide = true};
    model->backend->linear(model->backend, &call);
    struct unit_pass unit = unit_pass_of(pass, model->shape.layers + 1, &view->head, chunk.count);
    int32_t elements_in_a_logit = (int32_t)(sizeof(float) / dtype_bytes(model->dtype));
    unit_join(&unit, call.y, chunk.count, width * elements_in_a_logit, model->shape.logit_ways);
}

void pass_logits_backward(struct pass *pass, const struct head_view *view, struct chunk chunk) {
    const struct model *model = pass->model;
    struct output_matrix matrix = output_matrix(model, view);
    int32_t width = activations_output_width(model);
    struct linear_backward call = {.rows = chunk.count,
                                   .inputs = model->shape.embedding_width,
                                   .outputs = width,
                                   .x = chunk_of(model, pass->activations.features, chunk),
                                   .weight = matrix.weight,
                                   .scale = 1,
                                   .dy = pass->activations.d_logits,
                                   .dy_stride = width,
                                   .dx = chunk_of(model, pass->activations.d_features, chunk),
                                   .d_weight = matrix.gradient};
    model->backend->linear_backward(model->backend, &call);
}
