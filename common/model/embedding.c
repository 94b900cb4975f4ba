// From token ids to the first layer's input, and back: the token's row, projected if it is narrow,
// plus the position's row if those are learned, normed if the model does that.
#include "common/model/site.h"

static int64_t first_position_row(const struct model_shape *shape) {
    return (int64_t)shape->position_offset * shape->hidden;
}

void pass_embed(struct pass *pass, const struct unit_view *unit) {
    const struct model_shape *shape = &pass->model->shape;
    const struct activations *all = &pass->activations;
    struct site site = site_of(pass, unit, pass->rows);
    struct backend *backend = site.backend;
    void *input = all->first_layer.input;
    void *embedded = shape->embedding_norm ? all->embedded : input;

    backend->gather_rows(backend,
                         &(struct gather_rows){.rows = pass->rows,
                                               .width = shape->embedding_width,
                                               .from = site_weight(&site, TENSOR_TOKENS),
                                               .index = pass->tokens.index,
                                               .to = all->narrow ? all->narrow : embedded});
    if (all->narrow)
        site_project(&site, TENSOR_PROJECT_IN, (struct linear){.x = all->narrow, .y = embedded});
    if (shape->position == POSITION_LEARNED) {
        const char *table = site_weight(&site, TENSOR_POSITIONS);
        table += first_position_row(shape) * dtype_bytes(backend->dtype);
        backend->gather_rows(backend, &(struct gather_rows){.rows = pass->rows,
                                                            .width = shape->hidden,
                                                            .from = table,
                                                            .index = pass->positions.index,
                                                            .to = embedded,
                                                            .accumulate = true});
    }
    if (shape->embedding_norm)
        site_norm(
            &site, TENSOR_EMBEDDING_NORM,
            (struct norm){.x = embedded, .y = input, .statistics = all->embedding_statistics});
    pass->stream = input;
    pass->pending = NULL;
}

static void add_to_table(const struct site *site, float *table, int32_t width, const void *from,
                         struct row_index rows) {
    struct scatter_rows call = {site->rows, width, from, rows.index, rows.order, table, true};
    site->backend->scatter_rows(site->backend, &call);
}

void pass_embed_backward(struct pass *pass, const struct unit_view *unit) {
    if (!unit->gradients)
        return;
    const struct model_shape *shape = &pass->model->shape;
    const struct activations *all = &pass->activations;
    struct site site = site_of(pass, unit, pass->rows);

    if (shape->embedding_norm)
        site_norm_backward(&site, TENSOR_EMBEDDING_NORM,
                           (struct norm_backward){.x = all->embedded,
                                                  .statistics = all->embedding_statistics,
                                                  .dy = all->d_stream,
                                                  .dx = all->d_stream});
    if (shape->position == POSITION_LEARNED)
        add_to_table(&site, site_gradient(&site, TENSOR_POSITIONS) + first_position_row(shape),
                     shape->hidden, all->d_stream, pass->positions);
    if (all->narrow)
        site_project_backward(
            &site, TENSOR_PROJECT_IN,
            (struct linear_backward){.x = all->narrow, .dy = all->d_stream, .dx = all->d_branch});
    add_to_table(&site, site_gradient(&site, TENSOR_TOKENS), shape->embedding_width,
                 all->narrow ? all->d_branch : all->d_stream, pass->tokens);
}
