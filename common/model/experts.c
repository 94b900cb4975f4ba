// A mixture of experts. Each row chooses some of them by the router's logits, and
//
//   y = the sum over those of DOWN[e] * (weight * SwiGLU(UP[e] * x))  +  sigmoid(gate) * mlp(x)
//
// The last term is the shared expert's, if there is one. Its gate is one more row of the router.
#include "common/base/number.h"
#include "common/model/parallel.h"
#include "common/model/sublayer.h"

static int32_t router_rows(const struct experts_shape *shape) {
    return (int32_t)round_up(shape->count + shape->shared, 8);
}

static void list_tensors(struct tensor_list *list, const struct layer_shape *layer,
                         int32_t hidden) {
    const struct experts_shape *shape = &layer->experts;
    tensor_list_add_matrix(list, TENSOR_ROUTER, router_rows(shape), hidden);
    tensor_list_add_stack(list, TENSOR_EXPERTS_UP, shape->count, 2 * shape->width, hidden);
    tensor_list_add_stack(list, TENSOR_EXPERTS_DOWN, shape->count, result_width(layer, hidden),
                          shape->width * ways_of(layer->ways.experts));
    list->parts[PART_ROUTER] = (struct row_range){0, shape->count};
    list->parts[PART_EXPERT_GATE] = (struct row_range){0, shape->width};
    list->parts[PART_EXPERT_UP] = (struct row_range){shape->width, shape->width};
    if (shape->shared) {
        list->parts[PART_SHARED_GATE] = (struct row_range){shape->count, 1};
        mlp_feed_forward.list_tensors(list, layer, hidden);
    }
}

// Every rank has a share of every expert, so all have the same work whatever the rows choose.
static void divide(struct layer_shape *layer, int32_t degree) {
    layer->ways.experts = parallel_ways(degree, layer->experts.width, 8);
    layer->experts.width /= layer->ways.experts;
    if (layer->experts.shared)
        mlp_feed_forward.divide(layer, degree);
}

static void list_runs(struct runs *runs, const struct layer_shape *layer, enum tensor_id id) {
    int32_t width = layer->experts.width;
    if (id == TENSOR_EXPERTS_UP)
        *runs = (struct runs){2, {{0, width}, {width, width}}};
    mlp_feed_forward.list_runs(runs, layer, id);
}

// P is the number of places, T * chosen.
struct buffers {
    float *logits; // [T, router rows]
    struct routing routing;
    void *up, *activated;              // [P, 2 * width], kept only for backward, and [P, width]
    void *up_low_rank, *down_low_rank; // [P, rank]
    void *results;                     // [P, H]: the experts' y, and in backward their dx
    void *shared;                      // [T, H]: the shared expert's y
    void *d_logits, *d_up, *d_activated, *d_low_rank, *d_shared;
    float *d_weights;
};

static struct routing take_routing(struct sublayer_memory *memory,
                                   const struct experts_shape *shape) {
    int64_t places = memory->rows * shape->chosen;
    struct routing routing = {.experts = shape->count, .chosen = shape->chosen};
    routing.choices = ARENA_TAKE(&memory->saved, int32_t, places);
    routing.weights = ARENA_TAKE(&memory->saved, float, places);
    routing.places = ARENA_TAKE(&memory->saved, int32_t, places);
    routing.origins = ARENA_TAKE(&memory->saved, int32_t, places);
    routing.starts = ARENA_TAKE(&memory->saved, int32_t, shape->count + 1);
    return routing;
}

// The shared expert takes its own from what is left of `memory`.
static struct buffers take_buffers(struct sublayer_memory *memory,
                                   const struct layer_shape *layer) {
    const struct experts_shape *shape = &layer->experts;
    struct arena *saved = &memory->saved, *scratch = &memory->scratch;
    int64_t place_bytes = memory->column_bytes * shape->chosen;
    int64_t shared_bytes = shape->shared ? memory->column_bytes * memory->hidden : 0;
    struct buffers buffers = {.routing = take_routing(memory, shape)};
    buffers.logits = ARENA_TAKE(saved, float, memory->rows *router_rows(shape));
    buffers.activated =
        arena_take(saved, place_bytes * shape->width * ways_of(layer->ways.experts));
    buffers.up_low_rank = arena_take(saved, place_bytes * memory->adapter_rank);
    buffers.down_low_rank = arena_take(saved, place_bytes * memory->adapter_rank);
    buffers.shared = arena_take(saved, shared_bytes);
    buffers.results = arena_take(memory->backward ? scratch : saved, place_bytes * memory->hidden);
    if (!memory->backward)
        return buffers;
    buffers.up = arena_take(saved, place_bytes * 2 * shape->width);
    buffers.d_logits = arena_take(scratch, memory->column_bytes * router_rows(shape));
    buffers.d_up = arena_take(scratch, place_bytes * 2 * shape->width);
    buffers.d_activated = arena_take(scratch, place_bytes * shape->width);
    buffers.d_low_rank = arena_take(scratch, place_bytes * memory->adapter_rank);
    buffers.d_shared = arena_take(scratch, shared_bytes);
    buffers.d_weights = ARENA_TAKE(scratch, float, memory->rows * shape->chosen);
    return buffers;
}

static void measure(struct sublayer_memory *memory, const struct layer_shape *layer) {
    take_buffers(memory, layer);
    if (layer->experts.shared)
        mlp_feed_forward.measure(memory, layer);
}

// The sublayer within one pass.
struct mixture {
    const struct experts_shape *shape;
    struct buffers buffers;
    struct route route;
    struct sublayer_pass shared; // the shared expert's
};

static struct mixture mixture_of(const struct sublayer_pass *sublayer) {
    struct mixture mixture = {.shape = &sublayer->shape->experts, .shared = *sublayer};
    mixture.buffers = take_buffers(&mixture.shared.memory, sublayer->shape);
    mixture.buffers.routing.rows = sublayer->unit.rows;
    mixture.route = (struct route){.routing = mixture.buffers.routing,
                                   .logits = mixture.buffers.logits,
                                   .stride = router_rows(mixture.shape),
                                   .normalize = mixture.shape->normalize,
                                   .tally = sublayer->pass->expert_tally};
    return mixture;
}

static void forward(const struct sublayer_pass *sublayer, void *y) {
    const struct unit_pass *unit = &sublayer->unit;
    struct mixture mixture = mixture_of(sublayer);
    const struct buffers *buffers = &mixture.buffers;
    if (mixture.shape->shared)
        mlp_feed_forward.forward(&mixture.shared, buffers->shared);
    unit_linear(unit, TENSOR_ROUTER,
                (struct linear){.x = sublayer->x, .y = buffers->logits, .wide = true});
    unit->backend->route(unit->backend, &mixture.route);
    unit_grouped_linear(unit, TENSOR_EXPERTS_UP,
                        (struct grouped_linear){.routing = buffers->routing,
                                                .x = sublayer->x,
                                                .x_by_row = true,
                                                .adapter.low_rank = buffers->up_low_rank,
                                                .y = buffers->up,
                                                .activated = buffers->activated});
    unit_join(unit, buffers->activated, routing_places(&buffers->routing), mixture.shape->width,
              sublayer->shape->ways.experts);
    unit_grouped_linear(unit, TENSOR_EXPERTS_DOWN,
                        (struct grouped_linear){.routing = buffers->routing,
                                                .x = buffers->activated,
                                                .adapter.low_rank = buffers->down_low_rank,
                                                .y = y ? buffers->results : NULL});
    if (!y)
        return;
    struct combine sum = {.routing = buffers->routing,
                          .width = result_width(sublayer->shape, sublayer->memory.hidden),
                          .x = buffers->results,
                          .y = y,
                          .shared = mixture.shape->shared ? buffers->shared : NULL,
                          .gates = buffers->logits + mixture.shape->count,
                          .gate_stride = mixture.route.stride};
    unit->backend->combine(unit->backend, &sum);
}

// From dy to `results` and `d_logits`.
static void experts_backward(const struct sublayer_pass *sublayer, const struct mixture *mixture,
                             const void *dy) {
    const struct unit_pass *unit = &sublayer->unit;
    const struct buffers *buffers = &mixture->buffers;
    unit_grouped_linear_backward(
        unit, TENSOR_EXPERTS_DOWN,
        (struct grouped_linear_backward){
            .routing = buffers->routing,
            .x = buffers->activated,
            .dy = dy,
            .dy_by_row = true,
            .adapter = {.low_rank = buffers->down_low_rank, .d_low_rank = buffers->d_low_rank},
            .dx = buffers->d_activated});
    struct grouped_activate_backward activation = {.routing = buffers->routing,
                                                   .width = mixture->shape->width,
                                                   .y = buffers->up,
                                                   .d_activated = buffers->d_activated,
                                                   .dy = buffers->d_up,
                                                   .d_weights = buffers->d_weights};
    unit->backend->grouped_activate_backward(unit->backend, &activation);
    unit_grouped_linear_backward(
        unit, TENSOR_EXPERTS_UP,
        (struct grouped_linear_backward){
            .routing = buffers->routing,
            .x = sublayer->x,
            .x_by_row = true,
            .dy = buffers->d_up,
            .adapter = {.low_rank = buffers->up_low_rank, .d_low_rank = buffers->d_low_rank},
            .dx = buffers->results});
    struct route_backward route = {mixture->route, buffers->d_weights, buffers->d_logits};
    unit->backend->route_backward(unit->backend, &route);
}

// From dy to `d_shared` and the gate's column of `d_logits`.
static void gate_backward(const struct sublayer_pass *sublayer, const struct mixture *mixture,
                          const void *dy) {
    const struct unit_pass *unit = &sublayer->unit;
    const struct buffers *buffers = &mixture->buffers;
    int64_t column = mixture->shape->count;
    struct combine_backward call = {.rows = unit->rows,
                                    .width = sublayer->memory.hidden,
                                    .shared = buffers->shared,
                                    .dy = dy,
                                    .gates = buffers->logits + column,
                                    .gate_stride = mixture->route.stride,
                                    .d_shared = buffers->d_shared,
                                    .d_gates = (char *)buffers->d_logits +
                                               column * dtype_bytes(unit->model->dtype)};
    unit->backend->combine_backward(unit->backend, &call);
}

static void backward(const struct sublayer_pass *sublayer, struct sublayer_gradients gradients) {
    const struct unit_pass *unit = &sublayer->unit;
    struct mixture mixture = mixture_of(sublayer);
    const struct buffers *buffers = &mixture.buffers;
    experts_backward(sublayer, &mixture, gradients.dy);
    if (mixture.shape->shared) {
        gate_backward(sublayer, &mixture, gradients.dy);
        gradients.dy = buffers->d_shared;
        mlp_feed_forward.backward(&mixture.shared, gradients);
        gradients.accumulate = true;
    }
    unit_linear_backward(unit, TENSOR_ROUTER,
                         (struct linear_backward){.x = sublayer->x,
                                                  .dy = buffers->d_logits,
                                                  .dx = gradients.dx,
                                                  .accumulate = gradients.accumulate});
    struct combine sum = {.routing = buffers->routing,
                          .width = sublayer->memory.hidden,
                          .x = buffers->results,
                          .y = gradients.dx,
                          .accumulate = true};
    unit->backend->combine(unit->backend, &sum);
}

const struct sublayer experts_feed_forward = {list_tensors, measure, forward,
                                              backward,     divide,  list_runs};
