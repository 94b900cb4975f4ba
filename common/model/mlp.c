// The dense feed-forward: y = DOWN * activation(UP * x).
#include "common/model/parallel.h"
#include "common/model/sublayer.h"

static bool is_gated(const struct mlp_shape *shape) {
    return activation_is_gated(shape->activation);
}

static int32_t up_width(const struct mlp_shape *shape) {
    return is_gated(shape) ? 2 * shape->width : shape->width;
}

static void list_tensors(struct tensor_list *list, const struct layer_shape *layer,
                         int32_t hidden) {
    const struct mlp_shape *shape = &layer->mlp;
    tensor_list_add_matrix(list, TENSOR_UP, up_width(shape), hidden);
    int32_t results = result_width(layer, hidden);
    tensor_list_add_matrix(list, TENSOR_DOWN, results, shape->width * ways_of(layer->ways.mlp));
    if (is_gated(shape)) {
        list->parts[PART_GATE] = (struct row_range){0, shape->width};
        list->parts[PART_UP] = (struct row_range){shape->width, shape->width};
    }
    if (shape->bias) {
        tensor_list_add_vector(list, TENSOR_UP_BIAS, up_width(shape));
        tensor_list_add_vector(list, TENSOR_DOWN_BIAS, results);
    }
}

static void divide(struct layer_shape *layer, int32_t degree) {
    layer->ways.mlp = parallel_ways(degree, layer->mlp.width, 8);
    layer->mlp.width /= layer->ways.mlp;
}

static void list_runs(struct runs *runs, const struct layer_shape *layer, enum tensor_id id) {
    int32_t width = layer->mlp.width;
    if (id == TENSOR_UP && is_gated(&layer->mlp))
        *runs = (struct runs){2, {{0, width}, {width, width}}};
}

// A pair is one buffer wherever the activation can work in place.
struct buffers {
    void *up, *activated;
    void *d_activated, *d_up;
};

static struct buffers take_buffers(struct sublayer_memory *memory,
                                   const struct layer_shape *layer) {
    const struct mlp_shape *shape = &layer->mlp;
    int64_t up_bytes = memory->column_bytes * up_width(shape);
    int64_t activated_bytes = memory->column_bytes * shape->width * ways_of(layer->ways.mlp);
    bool relu = shape->activation == ACTIVATION_RELU;
    struct buffers buffers = {0};
    buffers.up = arena_take(&memory->saved, relu ? activated_bytes : up_bytes);
    buffers.activated = relu ? buffers.up : arena_take(&memory->saved, activated_bytes);
    if (!memory->backward)
        return buffers;
    buffers.d_activated = arena_take(&memory->scratch, activated_bytes);
    buffers.d_up = is_gated(shape) ? arena_take(&memory->scratch, up_bytes) : buffers.d_activated;
    return buffers;
}

static void measure(struct sublayer_memory *memory, const struct layer_shape *layer) {
    take_buffers(memory, layer);
}

static struct buffers buffers_of(const struct sublayer_pass *sublayer) {
    struct sublayer_memory memory = sublayer->memory;
    return take_buffers(&memory, sublayer->shape);
}

static void forward(const struct sublayer_pass *sublayer, void *y) {
    struct buffers buffers = buffers_of(sublayer);
    unit_linear(&sublayer->unit, TENSOR_UP,
                (struct linear){.x = sublayer->x,
                                .y = buffers.up,
                                .activation = sublayer->shape->mlp.activation,
                                .activated = buffers.activated,
                                .y_is_scratch = !sublayer->memory.backward});
    unit_join(&sublayer->unit, buffers.activated, sublayer->unit.rows, sublayer->shape->mlp.width,
              sublayer->shape->ways.mlp);
    if (y)
        unit_linear(&sublayer->unit, TENSOR_DOWN, (struct linear){.x = buffers.activated, .y = y});
}

static void backward(const struct sublayer_pass *sublayer, struct sublayer_gradients gradients) {
    const struct unit_pass *unit = &sublayer->unit;
    struct buffers buffers = buffers_of(sublayer);
    unit_linear_backward(unit, TENSOR_DOWN,
                         (struct linear_backward){.x = buffers.activated,
                                                  .dy = gradients.dy,
                                                  .dx = buffers.d_activated,
                                                  .activation = sublayer->shape->mlp.activation,
                                                  .unactivated = buffers.up,
                                                  .d_unactivated = buffers.d_up});
    unit_linear_backward(unit, TENSOR_UP,
                         (struct linear_backward){.x = sublayer->x,
                                                  .dy = buffers.d_up,
                                                  .dx = gradients.dx,
                                                  .accumulate = gradients.accumulate});
}

const struct sublayer mlp_feed_forward = {list_tensors, measure, forward,
                                          backward,     divide,  list_runs};
