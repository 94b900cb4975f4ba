// From token ids to the first layer's input, and back: the token's row, projected if it is narrow,
// scaled if the model does that, plus the position's row if those are learned, and normed if
// it does that.
#include "common/model/unit_pass.h"

// The rows of the learned table, from that of position 0.
static struct tensor position_rows(const struct unit_pass *unit) {
    const struct model_shape *shape = &unit->model->shape;
    return tensor_rows(unit->base->tensors[TENSOR_POSITIONS],
                       (struct row_range){shape->position_offset, shape->max_positions});
}

// transformers rounds the scale to the model's dtype, and Gemma was trained so.
static void scale_embeddings(const struct unit_pass *unit, void *rows) {
    float scale = unit->model->shape.embedding_scale, rounded;
    if (scale == 0)
        return;
    dtype_convert(&rounded, unit->model->dtype, &scale, DTYPE_FP32, 1);
    dtype_convert(&scale, DTYPE_FP32, &rounded, unit->model->dtype, 1);
    unit_scale(unit, scale, rows, rows);
}

void pass_embed(struct pass *pass, const struct unit_view *view) {
    const struct model_shape *shape = &pass->model->shape;
    const struct activations *all = &pass->activations;
    struct unit_pass unit = unit_pass_of(pass, 0, view, pass->rows);
    struct backend *backend = unit.backend;
    void *input = all->inputs;
    void *embedded = shape->embedding_norm ? all->embedded : input;

    backend->gather_rows(backend,
                         &(struct gather_rows){.rows = pass->rows,
                                               .width = shape->embedding_width,
                                               .from = unit_weights(&unit, TENSOR_TOKENS),
                                               .index = pass->tokens.index,
                                               .to = all->narrow ? all->narrow : embedded});
    if (all->narrow)
        unit_linear(&unit, TENSOR_PROJECT_IN, (struct linear){.x = all->narrow, .y = embedded});
    scale_embeddings(&unit, embedded);
    if (shape->position == POSITION_LEARNED) {
        const void *table = tensor_weights(position_rows(&unit), view->weights);
        backend->gather_rows(backend, &(struct gather_rows){.rows = pass->rows,
                                                            .width = shape->hidden,
                                                            .from = table,
                                                            .index = pass->positions.index,
                                                            .to = embedded,
                                                            .accumulate = true});
    }
    if (shape->embedding_norm)
        unit_norm(
            &unit, TENSOR_EMBEDDING_NORM,
            (struct norm){.x = embedded, .y = input, .statistics = all->embedding_statistics});
    pass->stream = input;
    pass->pending = NULL;
}

static void add_to_table(const struct unit_pass *unit, float *table, int32_t width,
                         const void *from, struct row_index rows) {
    struct scatter_rows call = {unit->rows, width, from, rows.index, rows.order, table, true};
    unit->backend->scatter_rows(unit->backend, &call);
}

void pass_embed_backward(struct pass *pass, const struct unit_view *view) {
    if (!view->gradients)
        return;
    const struct model_shape *shape = &pass->model->shape;
    const struct activations *all = &pass->activations;
    struct unit_pass unit = unit_pass_of(pass, 0, view, pass->rows);

    if (shape->embedding_norm)
        unit_norm_backward(&unit, TENSOR_EMBEDDING_NORM,
                           (struct norm_backward){.x = all->embedded,
                                                  .statistics = all->embedding_statistics,
                                                  .dy = all->d_stream,
                                                  .dx = all->d_stream});
    if (shape->position == POSITION_LEARNED)
        add_to_table(&unit, tensor_gradients(position_rows(&unit), view->gradients), shape->hidden,
                     all->d_stream, pass->positions);
    scale_embeddings(&unit, all->d_stream);
    if (all->narrow)
        unit_linear_backward(
            &unit, TENSOR_PROJECT_IN,
            (struct linear_backward){.x = all->narrow, .dy = all->d_stream, .dx = all->d_branch});
    add_to_table(&unit, unit_gradients(&unit, TENSOR_TOKENS), shape->embedding_width,
                 all->narrow ? all->d_branch : all->d_stream, pass->tokens);
}
