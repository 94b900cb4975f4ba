// Lays out the buffers of a pass.
#include "common/model/activations.h"

#include "common/model/parallel.h"
#include "common/model/sublayer.h"

// Gives buffers of one number of rows, in the model's dtype.
struct row_arena {
    struct arena *arena;
    int64_t column_bytes;
};

static struct row_arena row_arena(struct arena *arena, const struct model *model, int64_t rows) {
    return (struct row_arena){arena, rows * dtype_bytes(model->dtype)};
}

static void *take(struct row_arena rows, int64_t width) {
    return arena_take(rows.arena, rows.column_bytes * width);
}

int32_t activations_output_width(const struct model *model) {
    if (model->shape.head == HEAD_SCALAR)
        return 8;
    return model->base.embedding.tensors[TENSOR_TOKENS].rows;
}

static struct sublayer_memory lay_out_sublayer(struct row_arena rows, const struct activations *all,
                                               const struct model *model,
                                               const struct sublayer *sublayer,
                                               const struct layer_shape *layer) {
    struct sublayer_memory memory = {.scratch.start = (uintptr_t)all->scratch,
                                     .rows = all->sizes.rows,
                                     .column_bytes = rows.column_bytes,
                                     .hidden = model->shape.hidden,
                                     .adapter_rank = model->adapters.adapter_rank,
                                     .backward = all->sizes.retention != RETAIN_NOTHING};
    struct sublayer_memory measured = memory;
    sublayer->measure(&measured, layer);
    memory.saved.start = (uintptr_t)arena_take(rows.arena, measured.saved.peak_bytes);
    memory.scratch.peak_bytes = measured.scratch.peak_bytes;
    return memory;
}

// Where it need not be kept, the result goes straight to `branch`.
static struct unnormed_branch lay_out_branch(struct row_arena rows, const struct activations *all,
                                             const struct model_shape *shape) {
    struct unnormed_branch branch = {.result = all->branch};
    if (shape->branch_norms && all->sizes.retention != RETAIN_NOTHING) {
        branch.result = take(rows, shape->hidden);
        branch.statistics = ARENA_TAKE(rows.arena, float, 2 * all->sizes.rows);
    }
    return branch;
}

// All but `input`. What every type has comes first: where layers lie over one another, one layer's
// `middle` is still being read while the next one's `mixer_input` is written.
static struct layer_activations lay_out_layer(struct arena *arena, const struct activations *all,
                                              const struct model *model, int32_t type) {
    const struct model_shape *shape = &model->shape;
    const struct layer_shape *layer = &shape->types[type];
    struct row_arena rows = row_arena(arena, model, all->sizes.rows);
    struct layer_activations own = {0};
    own.middle = take(rows, shape->hidden);
    own.feed_forward_input = shape->unnormed_inputs ? own.middle : take(rows, shape->hidden);
    if (shape->post_norm)
        own.output = take(rows, shape->hidden);
    else if (!shape->unnormed_inputs)
        own.mixer_input = take(rows, shape->hidden);
    if (all->sizes.retention != RETAIN_NOTHING) {
        own.mixer_statistics = ARENA_TAKE(arena, float, 2 * all->sizes.rows);
        own.feed_forward_statistics = ARENA_TAKE(arena, float, 2 * all->sizes.rows);
    }
    own.mixer_branch = lay_out_branch(rows, all, shape);
    own.feed_forward_branch = lay_out_branch(rows, all, shape);
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        int64_t adapters = layout_adapter_count(&model->adapters.types[type], id);
        if (adapters)
            own.low_rank[id] = take(rows, adapters * model->adapters.adapter_rank);
    }
    own.mixer = lay_out_sublayer(rows, all, model, &mixer_of(layer)->sublayer, layer);
    own.feed_forward = lay_out_sublayer(rows, all, model, feed_forward_of(layer), layer);
    return own;
}

static void lay_out_embedding(struct activations *all, struct row_arena rows,
                              const struct model_shape *shape) {
    if (shape->embedding_width != shape->hidden)
        all->narrow = take(rows, shape->embedding_width);
    if (shape->embedding_norm) {
        all->embedded = take(rows, shape->hidden);
        all->embedding_statistics = ARENA_TAKE(rows.arena, float, 2 * all->sizes.rows);
    }
}

// Returns the size of the largest scratch that a sublayer needs.
static int64_t lay_out_layers(struct activations *all, struct row_arena rows,
                              const struct model *model) {
    const struct model_shape *shape = &model->shape;
    all->branch = take(rows, shape->hidden);
    int64_t input_bytes = round_up(rows.column_bytes * shape->hidden, ARENA_ALIGNMENT);
    all->input_stride = all->sizes.retention == RETAIN_NOTHING ? 0 : input_bytes;
    all->inputs = arena_take(rows.arena, input_bytes + shape->layers * all->input_stride);

    int64_t layers_bytes = 0, scratch_bytes = 0;
    for (int32_t type = 0; type < shape->type_count; type++) {
        struct arena measured = {0};
        struct layer_activations own = lay_out_layer(&measured, all, model, type);
        all->type_bytes[type] = measured.peak_bytes;
        layers_bytes = larger(layers_bytes, measured.peak_bytes);
        scratch_bytes = larger(scratch_bytes, own.mixer.scratch.peak_bytes);
        scratch_bytes = larger(scratch_bytes, own.feed_forward.scratch.peak_bytes);
    }
    if (all->sizes.retention == RETAIN_ALL)
        layers_bytes = shape_sum_layers(shape, all->type_bytes, shape->layers);
    all->layers = arena_take(rows.arena, layers_bytes);
    return scratch_bytes;
}

static void lay_out_head(struct activations *all, struct arena *arena, const struct model *model) {
    const struct model_shape *shape = &model->shape;
    struct row_arena outputs = row_arena(arena, model, all->sizes.outputs);
    bool projected = shape->embedding_width != shape->hidden;
    int64_t logit_count = all->sizes.logit_rows * activations_output_width(model);
    all->selected = take(outputs, shape->hidden);
    all->normed = shape->final_norm ? take(outputs, shape->hidden) : all->selected;
    all->features = projected ? take(outputs, shape->embedding_width) : all->normed;
    all->final_statistics = ARENA_TAKE(arena, float, 2 * all->sizes.outputs);
    all->logits = ARENA_TAKE(arena, float, logit_count);
    if (all->sizes.retention == RETAIN_NOTHING)
        return;
    all->d_logits = arena_take(arena, logit_count * dtype_bytes(model->dtype));
    all->d_normed = take(outputs, shape->hidden);
    all->d_features = projected ? take(outputs, shape->embedding_width) : all->d_normed;
}

struct activations activations_lay_out(struct arena *arena, const struct model *model,
                                       struct activation_sizes sizes) {
    const struct model_shape *shape = &model->shape;
    struct row_arena rows = row_arena(arena, model, sizes.rows);
    struct activations all = {.sizes = sizes};
    if (model->place.degree > 1) {
        struct joined_bytes joined = parallel_joined_bytes(model);
        int64_t share = larger(sizes.rows * joined.largest, sizes.logit_rows * joined.logits);
        all.shares = arena_take(arena, model->place.degree * share);
    }
    all.dequantized = arena_take(arena, layout_dequantized_bytes(&model->base));
    lay_out_embedding(&all, rows, shape);
    int64_t scratch_bytes = lay_out_layers(&all, rows, model);
    if (sizes.retention == RETAIN_NOTHING) {
        lay_out_head(&all, arena, model);
        return all;
    }
    all.d_stream = take(rows, shape->hidden);
    all.d_branch = take(rows, larger(shape->hidden, shape->embedding_width));
    all.d_low_rank = take(rows, (int64_t)MAX_LINEAR_ADAPTERS * model->adapters.adapter_rank);

    int64_t overlaid = arena->used_bytes;
    lay_out_head(&all, arena, model);
    arena->used_bytes = overlaid;
    all.scratch = arena_take(arena, scratch_bytes);
    arena->used_bytes = arena->peak_bytes;
    return all;
}

struct layer_activations activations_of_layer(const struct activations *all,
                                              const struct model *model, int32_t layer) {
    const struct model_shape *shape = &model->shape;
    struct arena arena = {.start = (uintptr_t)all->layers};
    if (all->sizes.retention == RETAIN_ALL)
        arena.used_bytes = shape_sum_layers(shape, all->type_bytes, layer);
    struct layer_activations own = lay_out_layer(&arena, all, model, shape->type_of_layer[layer]);
    own.input = all->inputs + layer * all->input_stride;
    if (shape->post_norm || shape->unnormed_inputs)
        own.mixer_input = own.input;
    return own;
}
