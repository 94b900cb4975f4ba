// Lays out the buffers of a pass.
#include "common/model/activations.h"

// Takes [rows, width] in the model's dtype.
struct carver {
    struct arena *arena;
    int64_t column_bytes;
};

static void *take(struct carver carver, int64_t width) {
    return arena_take(carver.arena, carver.column_bytes * width);
}

int32_t activations_output_width(const struct model *model) {
    if (model->shape.head == HEAD_SCALAR)
        return 8;
    return model->base.tensors[TENSOR_TOKENS].rows;
}

static int32_t adapter_rank(const struct model *model) {
    return model->adapters.adapters[0].a.rows;
}

static void lay_out_layer(struct layer_activations *layer, struct carver rows,
                          const struct model *model, struct activation_sizes sizes) {
    const struct model_shape *shape = &model->shape;
    const struct tensor *tensors = model->base.tensors;
    layer->qkv = take(rows, tensors[TENSOR_QKV].rows);
    layer->attended = take(rows, tensors[TENSOR_OUT].columns);
    layer->middle = take(rows, shape->hidden);
    layer->mlp_input = take(rows, shape->hidden);
    *(shape->post_norm ? &layer->output : &layer->attention_input) = take(rows, shape->hidden);
    layer->up = take(rows, tensors[TENSOR_UP].rows);
    layer->activated =
        shape->activation == ACTIVATION_RELU ? layer->up : take(rows, shape->feed_forward);
    for (int32_t i = 0; i < model->adapters.adapter_count; i++)
        layer->low_rank[i] = take(rows, adapter_rank(model));
    if (sizes.retention == RETAIN_NOTHING)
        return;
    if (shape->qk_norm)
        layer->unnormed = take(rows, (int64_t)(shape->heads + shape->kv_heads) * shape->head_size);
    layer->log_sums = ARENA_TAKE(rows.arena, float, sizes.rows * shape->heads);
    layer->attention_statistics = ARENA_TAKE(rows.arena, float, 2 * sizes.rows);
    layer->mlp_statistics = ARENA_TAKE(rows.arena, float, 2 * sizes.rows);
}

// Makes room for `copies` of what was taken since `start`, and returns the stride between them.
static int64_t repeat(struct arena *arena, int64_t start, int32_t copies) {
    int64_t stride = arena->used_bytes - start;
    arena_take(arena, stride * (copies - 1));
    return copies > 1 ? stride : 0;
}

static void lay_out_body(struct activations *all, struct carver rows, const struct model *model,
                         struct activation_sizes sizes) {
    const struct model_shape *shape = &model->shape;
    struct arena *arena = rows.arena;
    if (shape->embedding_width != shape->hidden)
        all->narrow = take(rows, shape->embedding_width);
    if (shape->embedding_norm) {
        all->embedded = take(rows, shape->hidden);
        all->embedding_statistics = ARENA_TAKE(arena, float, 2 * sizes.rows);
    }
    all->branch = take(rows, shape->hidden);

    int64_t start = arena->used_bytes;
    all->first_layer.input = take(rows, shape->hidden);
    all->input_stride =
        repeat(arena, start, sizes.retention == RETAIN_NOTHING ? 1 : shape->layers + 1);
    start = arena->used_bytes;
    lay_out_layer(&all->first_layer, rows, model, sizes);
    all->layer_stride = repeat(arena, start, sizes.retention == RETAIN_ALL ? shape->layers : 1);
}

static void lay_out_head(struct activations *all, struct arena *arena, const struct model *model,
                         struct activation_sizes sizes) {
    const struct model_shape *shape = &model->shape;
    struct carver outputs = {arena, sizes.outputs * dtype_bytes(model->dtype)};
    bool projected = shape->embedding_width != shape->hidden;
    int64_t logit_count = sizes.logit_rows * activations_output_width(model);
    all->selected = take(outputs, shape->hidden);
    all->normed = shape->final_norm ? take(outputs, shape->hidden) : all->selected;
    all->features = projected ? take(outputs, shape->embedding_width) : all->normed;
    all->final_statistics = ARENA_TAKE(arena, float, 2 * sizes.outputs);
    all->logits = ARENA_TAKE(arena, float, logit_count);
    if (sizes.retention == RETAIN_NOTHING)
        return;
    all->d_logits = arena_take(arena, logit_count * dtype_bytes(model->dtype));
    all->d_normed = take(outputs, shape->hidden);
    all->d_features = projected ? take(outputs, shape->embedding_width) : all->d_normed;
}

struct activations activations_lay_out(struct arena *arena, const struct model *model,
                                       struct activation_sizes sizes) {
    const struct model_shape *shape = &model->shape;
    const struct tensor *tensors = model->base.tensors;
    struct carver rows = {arena, sizes.rows * dtype_bytes(model->dtype)};
    struct activations all = {.retention = sizes.retention};
    lay_out_body(&all, rows, model, sizes);
    if (sizes.retention == RETAIN_NOTHING) {
        lay_out_head(&all, arena, model, sizes);
        return all;
    }
    all.d_stream = take(rows, shape->hidden);
    all.d_branch = take(rows, larger(shape->hidden, shape->embedding_width));
    all.d_low_rank = take(rows, adapter_rank(model));

    int64_t overlaid = arena->used_bytes;
    lay_out_head(&all, arena, model, sizes);

    arena->used_bytes = overlaid;
    all.d_activated = take(rows, shape->feed_forward);
    all.d_up = shape->activation == ACTIVATION_SWIGLU ? take(rows, tensors[TENSOR_UP].rows)
                                                      : all.d_activated;
    arena->used_bytes = overlaid;
    all.d_attended = take(rows, tensors[TENSOR_OUT].columns);
    all.d_qkv = take(rows, tensors[TENSOR_QKV].rows);
    all.attention_scratch = ARENA_TAKE(
        arena, float, sizes.rows * shape->heads * (shape->head_size + ATTENTION_SCRATCH_EXTRA));

    arena->used_bytes = arena->peak_bytes;
    return all;
}

static void *advance(void *buffer, int64_t bytes) {
    return buffer ? (char *)buffer + bytes : NULL;
}

struct layer_activations activations_of_layer(const struct activations *activations,
                                              int32_t layer) {
    const struct layer_activations *first = &activations->first_layer;
    int64_t bytes = layer * activations->layer_stride;
    void *input = advance(first->input, layer * activations->input_stride);
    struct layer_activations own = {
        .input = input,
        .attention_input = first->attention_input ? advance(first->attention_input, bytes) : input,
        .qkv = advance(first->qkv, bytes),
        .unnormed = advance(first->unnormed, bytes),
        .attended = advance(first->attended, bytes),
        .log_sums = advance(first->log_sums, bytes),
        .middle = advance(first->middle, bytes),
        .mlp_input = advance(first->mlp_input, bytes),
        .up = advance(first->up, bytes),
        .activated = advance(first->activated, bytes),
        .output = advance(first->output, bytes),
        .attention_statistics = advance(first->attention_statistics, bytes),
        .mlp_statistics = advance(first->mlp_statistics, bytes),
    };
    for (int i = 0; i < MAX_ADAPTERS; i++)
        own.low_rank[i] = advance(first->low_rank[i], bytes);
    return own;
}
