// Gated DeltaNet as a token mixer: y = DELTA_OUT * delta(DELTA_IN * x).
#include "common/model/parallel.h"
#include "common/model/sublayer.h"

static int32_t value_width(const struct delta_shape *shape) {
    return shape->value_heads * shape->value_size;
}

static void list_tensors(struct tensor_list *list, const struct layer_shape *layer,
                         int32_t hidden) {
    const struct delta_shape *shape = &layer->delta;
    struct delta_columns columns = delta_columns_of(*shape);
    tensor_list_add_matrix(list, TENSOR_DELTA_IN, columns.width, hidden);
    list->parts[PART_DELTA_QKV] = (struct row_range){0, columns.z};
    list->parts[PART_DELTA_Z] = (struct row_range){columns.z, value_width(shape)};
    list->parts[PART_DELTA_B] = (struct row_range){columns.b, shape->value_heads};
    list->parts[PART_DELTA_A] = (struct row_range){columns.a, shape->value_heads};
    tensor_list_add_matrix(list, TENSOR_DELTA_TAPS, columns.z, DELTA_TAPS);
    // The alignment of tensors gives these two the padding that the operation wants.
    tensor_list_add_vector(list, TENSOR_DELTA_LOG_RATES, shape->value_heads);
    tensor_list_add_vector(list, TENSOR_DELTA_STEP_BIASES, shape->value_heads);
    tensor_list_add_vector(list, TENSOR_DELTA_NORM, shape->value_size);
    tensor_list_add_matrix(list, TENSOR_DELTA_OUT, result_width(layer, hidden),
                           value_width(shape) * ways_of(layer->ways.mixer));
}

static void divide(struct layer_shape *layer, int32_t degree) {
    struct delta_shape *shape = &layer->delta;
    layer->ways.mixer = parallel_head_ways(degree, shape->value_heads, shape->key_heads);
    shape->value_heads /= layer->ways.mixer;
    shape->key_heads = (int32_t)divide_up(shape->key_heads, layer->ways.mixer);
}

// The convolution has the first three: q, k and v.
static void list_runs(struct runs *runs, const struct layer_shape *layer, enum tensor_id id) {
    struct delta_columns at = delta_columns_of(layer->delta);
    int32_t values = value_width(&layer->delta), heads = layer->delta.value_heads;
    if (id == TENSOR_DELTA_IN || id == TENSOR_DELTA_TAPS)
        *runs = (struct runs){id == TENSOR_DELTA_IN ? 6 : 3,
                              {{0, at.keys},
                               {at.keys, at.keys},
                               {at.values, values},
                               {at.z, values},
                               {at.b, heads},
                               {at.a, heads}}};
}

// As `struct delta` and `struct delta_backward` describe them.
struct buffers {
    void *projected, *gated, *scratch;
    void *d_gated, *d_projected;
};

static struct buffers take_buffers(struct sublayer_memory *memory,
                                   const struct layer_shape *layer) {
    const struct delta_shape *shape = &layer->delta;
    int64_t projected_bytes = memory->column_bytes * delta_columns_of(*shape).width;
    int64_t gated_bytes = memory->column_bytes * value_width(shape) * ways_of(layer->ways.mixer);
    struct delta_scratch scratch =
        delta_scratch_of(*shape, memory->rows, memory->column_bytes / memory->rows);
    struct buffers buffers = {0};
    buffers.projected = arena_take(&memory->saved, projected_bytes);
    buffers.gated = arena_take(&memory->saved, gated_bytes);
    if (!memory->backward) { // then all layers share their saved buffers
        buffers.scratch = arena_take(&memory->saved, scratch.forward_bytes);
        return buffers;
    }
    buffers.scratch = arena_take(&memory->scratch, scratch.backward_bytes);
    buffers.d_gated = arena_take(&memory->scratch, gated_bytes);
    buffers.d_projected = arena_take(&memory->scratch, projected_bytes);
    return buffers;
}

static void measure(struct sublayer_memory *memory, const struct layer_shape *layer) {
    take_buffers(memory, layer);
}

static struct buffers buffers_of(const struct sublayer_pass *sublayer) {
    struct sublayer_memory memory = sublayer->memory;
    return take_buffers(&memory, sublayer->shape);
}

static struct delta delta_call(const struct sublayer_pass *sublayer,
                               const struct buffers *buffers) {
    const struct pass *pass = sublayer->pass;
    const struct unit_pass *unit = &sublayer->unit;
    return (struct delta){.rows = pass->rows,
                          .shape = sublayer->shape->delta,
                          .taps = unit_weights(unit, TENSOR_DELTA_TAPS),
                          .log_rates = unit_weights(unit, TENSOR_DELTA_LOG_RATES),
                          .step_biases = unit_weights(unit, TENSOR_DELTA_STEP_BIASES),
                          .norm = unit_weights(unit, TENSOR_DELTA_NORM),
                          .epsilon = pass->model->shape.norm_epsilon,
                          .positions = pass->positions.index,
                          .segments = pass->segments,
                          .host_segments = pass->host_segments,
                          .segment_count = pass->segment_count,
                          .states = sublayer->states,
                          .projected = buffers->projected,
                          .y = buffers->gated,
                          .scratch = buffers->scratch};
}

static void forward(const struct sublayer_pass *sublayer, void *y) {
    const struct unit_pass *unit = &sublayer->unit;
    struct buffers buffers = buffers_of(sublayer);
    struct delta call = delta_call(sublayer, &buffers);
    unit_linear(unit, TENSOR_DELTA_IN, (struct linear){.x = sublayer->x, .y = buffers.projected});
    if (call.segments)
        unit->backend->delta(unit->backend, &call);
    else
        unit->backend->delta_decode(unit->backend, &call);
    unit_join(unit, buffers.gated, unit->rows, value_width(&call.shape),
              sublayer->shape->ways.mixer);
    unit_linear(unit, TENSOR_DELTA_OUT, (struct linear){.x = buffers.gated, .y = y});
}

static void backward(const struct sublayer_pass *sublayer, struct sublayer_gradients gradients) {
    const struct unit_pass *unit = &sublayer->unit;
    struct buffers buffers = buffers_of(sublayer);
    unit_linear_backward(
        unit, TENSOR_DELTA_OUT,
        (struct linear_backward){.x = buffers.gated, .dy = gradients.dy, .dx = buffers.d_gated});
    struct delta_backward call = {.forward = delta_call(sublayer, &buffers),
                                  .dy = buffers.d_gated,
                                  .d_projected = buffers.d_projected,
                                  .d_taps = unit_gradients(unit, TENSOR_DELTA_TAPS),
                                  .d_log_rates = unit_gradients(unit, TENSOR_DELTA_LOG_RATES),
                                  .d_step_biases = unit_gradients(unit, TENSOR_DELTA_STEP_BIASES),
                                  .d_norm = unit_gradients(unit, TENSOR_DELTA_NORM)};
    unit->backend->delta_backward(unit->backend, &call);
    unit_linear_backward(unit, TENSOR_DELTA_IN,
                         (struct linear_backward){.x = sublayer->x,
                                                  .dy = buffers.d_projected,
                                                  .dx = gradients.dx,
                                                  .accumulate = gradients.accumulate});
}

static int64_t state_bytes(const struct layer_shape *layer, enum dtype dtype) {
    return round_up(delta_state_layout_of(layer->delta, dtype_bytes(dtype)).bytes, ARENA_ALIGNMENT);
}

const struct mixer delta_mixer = {
    .sublayer = {list_tensors, measure, forward, backward, divide, list_runs},
    .state_bytes = state_bytes,
};
