// Softmax attention as a token mixer: y = OUT * attend(QKV * x).
#include "common/model/parallel.h"
#include "common/model/positions.h"
#include "common/model/sublayer.h"

static int32_t query_width(const struct attention_shape *shape) {
    return shape->heads * shape->head_size;
}

static int32_t key_width(const struct attention_shape *shape) {
    return shape->kv_heads * shape->head_size;
}

// With their gates.
static int32_t projected_query_width(const struct attention_shape *shape) {
    return (shape->gated ? 2 : 1) * query_width(shape);
}

static void list_tensors(struct tensor_list *list, const struct layer_shape *layer,
                         int32_t hidden) {
    const struct attention_shape *shape = &layer->attention;
    int32_t queries = projected_query_width(shape), keys = key_width(shape);
    tensor_list_add_matrix(list, TENSOR_QKV, queries + 2 * keys, hidden);
    list->parts[PART_QUERY] = (struct row_range){0, queries};
    list->parts[PART_KEY] = (struct row_range){queries, keys};
    list->parts[PART_VALUE] = (struct row_range){queries + keys, keys};
    if (shape->qkv_bias)
        tensor_list_add_vector(list, TENSOR_QKV_BIAS, queries + 2 * keys);
    if (shape->qk_norm) {
        bool across = shape->qk_norm_across_heads;
        tensor_list_add_vector(list, TENSOR_Q_NORM, across ? query_width(shape) : shape->head_size);
        tensor_list_add_vector(list, TENSOR_K_NORM, across ? keys : shape->head_size);
    }
    int32_t results = result_width(layer, hidden);
    tensor_list_add_matrix(list, TENSOR_OUT, results,
                           query_width(shape) * ways_of(layer->ways.mixer));
    if (shape->out_bias)
        tensor_list_add_vector(list, TENSOR_OUT_BIAS, results);
}

// A norm across the heads needs them all.
static void divide(struct layer_shape *layer, int32_t degree) {
    struct attention_shape *shape = &layer->attention;
    int32_t ways =
        shape->qk_norm_across_heads ? 1 : parallel_head_ways(degree, shape->heads, shape->kv_heads);
    layer->ways.mixer = ways;
    shape->heads /= ways;
    shape->kv_heads = (int32_t)divide_up(shape->kv_heads, ways);
}

static void list_runs(struct runs *runs, const struct layer_shape *layer, enum tensor_id id) {
    int32_t queries = projected_query_width(&layer->attention), keys = key_width(&layer->attention);
    if (id == TENSOR_QKV)
        *runs = (struct runs){3, {{0, queries}, {queries, keys}, {queries + keys, keys}}};
}

// As `struct attention` and `struct attention_backward` describe them.
struct buffers {
    void *qkv, *attended, *unnormed;
    float *log_sums;
    void *d_attended, *d_qkv;
    float *scratch;
};

static struct buffers take_buffers(struct sublayer_memory *memory,
                                   const struct layer_shape *layer) {
    const struct attention_shape *shape = &layer->attention;
    int64_t queries = query_width(shape), keys = key_width(shape);
    int64_t projected = projected_query_width(shape) + 2 * keys;
    int64_t column_bytes = memory->column_bytes, head_rows = memory->rows * shape->heads;
    struct buffers buffers = {0};
    buffers.qkv = arena_take(&memory->saved, column_bytes * projected);
    buffers.attended =
        arena_take(&memory->saved, column_bytes * queries * ways_of(layer->ways.mixer));
    if (!memory->backward)
        return buffers;
    if (shape->qk_norm)
        buffers.unnormed = arena_take(&memory->saved, column_bytes * (queries + keys));
    buffers.log_sums = ARENA_TAKE(&memory->saved, float, head_rows);
    buffers.d_attended = arena_take(&memory->scratch, column_bytes * queries);
    buffers.d_qkv = arena_take(&memory->scratch, column_bytes * projected);
    int64_t row_floats = attention_scratch_floats(shape->heads, shape->kv_heads, shape->head_size);
    buffers.scratch = ARENA_TAKE(&memory->scratch, float, (memory->rows * row_floats));
    return buffers;
}

static void measure(struct sublayer_memory *memory, const struct layer_shape *layer) {
    take_buffers(memory, layer);
}

static struct buffers buffers_of(const struct sublayer_pass *sublayer) {
    struct sublayer_memory memory = sublayer->memory;
    return take_buffers(&memory, sublayer->shape);
}

static struct attention attention_call(const struct sublayer_pass *sublayer,
                                       const struct buffers *buffers) {
    const struct pass *pass = sublayer->pass;
    const struct attention_shape *shape = &sublayer->shape->attention;
    bool alibi = pass->model->shape.position == POSITION_ALIBI;
    int64_t share = parallel_share(pass->model->place, ways_of(sublayer->shape->ways.mixer));
    return (struct attention){.rows = pass->rows,
                              .heads = shape->heads,
                              .kv_heads = shape->kv_heads,
                              .head_size = shape->head_size,
                              .window = shape->window,
                              .scale = shape->score_scale,
                              .slopes = alibi ? sublayer->table + share * shape->heads : NULL,
                              .gated = shape->gated,
                              .q_norm = unit_weights(&sublayer->unit, TENSOR_Q_NORM),
                              .k_norm = unit_weights(&sublayer->unit, TENSOR_K_NORM),
                              .norm_across_heads = shape->qk_norm_across_heads,
                              .norm_offset = shape->qk_norm_offset,
                              .epsilon = pass->model->shape.norm_epsilon,
                              .rotations = alibi ? NULL : sublayer->table,
                              .rotary_size = attention_rotary_size(shape),
                              .query_growth = shape->query_growth,
                              .query_growth_period = shape->query_growth_period,
                              .positions = pass->positions.index,
                              .segments = pass->segments,
                              .host_segments = pass->host_segments,
                              .segment_count = pass->segment_count,
                              .cache = sublayer->cache,
                              .qkv = buffers->qkv,
                              .y = buffers->attended,
                              .log_sums = buffers->log_sums,
                              .unnormed = buffers->unnormed};
}

static void forward(const struct sublayer_pass *sublayer, void *y) {
    const struct unit_pass *unit = &sublayer->unit;
    struct buffers buffers = buffers_of(sublayer);
    struct attention call = attention_call(sublayer, &buffers);
    unit_linear(unit, TENSOR_QKV, (struct linear){.x = sublayer->x, .y = buffers.qkv});
    if (call.segments)
        unit->backend->attention(unit->backend, &call);
    else
        unit->backend->attention_decode(unit->backend, &call);
    unit_join(unit, buffers.attended, unit->rows, query_width(&sublayer->shape->attention),
              sublayer->shape->ways.mixer);
    unit_linear(unit, TENSOR_OUT, (struct linear){.x = buffers.attended, .y = y});
}

static void backward(const struct sublayer_pass *sublayer, struct sublayer_gradients gradients) {
    const struct unit_pass *unit = &sublayer->unit;
    struct buffers buffers = buffers_of(sublayer);
    unit_linear_backward(unit, TENSOR_OUT,
                         (struct linear_backward){
                             .x = buffers.attended, .dy = gradients.dy, .dx = buffers.d_attended});
    struct attention_backward call = {.forward = attention_call(sublayer, &buffers),
                                      .dy = buffers.d_attended,
                                      .d_qkv = buffers.d_qkv,
                                      .d_q_norm = unit_gradients(unit, TENSOR_Q_NORM),
                                      .d_k_norm = unit_gradients(unit, TENSOR_K_NORM),
                                      .scratch = buffers.scratch};
    unit->backend->attention_backward(unit->backend, &call);
    unit_linear_backward(unit, TENSOR_QKV,
                         (struct linear_backward){.x = sublayer->x,
                                                  .dy = buffers.d_qkv,
                                                  .dx = gradients.dx,
                                                  .accumulate = gradients.accumulate});
}

static int64_t page_bytes(const struct layer_shape *layer, enum dtype dtype) {
    return (int64_t)2 * PAGE_TOKENS * key_width(&layer->attention) * dtype_bytes(dtype);
}

static float *make_table(const struct model_shape *model, const struct layer_shape *layer,
                         int32_t positions, int64_t *count) {
    const struct attention_shape *shape = &layer->attention;
    if (model->position == POSITION_ALIBI) {
        *count = (int64_t)shape->heads * ways_of(layer->ways.mixer);
        return alibi_slopes((int32_t)*count);
    }
    if (shape->rotary_base == 0)
        return NULL;
    *count = (int64_t)positions * attention_rotary_size(shape);
    return rotary_table(shape, positions);
}

const struct mixer attention_mixer = {
    .sublayer = {list_tensors, measure, forward, backward, divide, list_runs},
    .page_bytes = page_bytes,
    .make_table = make_table,
};
