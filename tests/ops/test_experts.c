// The operations of a mixture of experts: their values, and that a row's bits depend on no batch.
#include <math.h>

#include "common/base/random.h"
#include "tests/ops/rig.h"

enum {
    NORMALIZE = 1,
    TIES = 2,   // the logits take few values
    SKEWED = 4, // most rows choose expert 1, and few the last ones
    BY_ROW = 8, // x is read by row, and otherwise dy is
    ACTIVATE = 16,
    NO_Y = 32,
    FROZEN = 64,
    SHARED = 128,
    ACCUMULATE = 256
};

struct experts_case {
    int rows, experts, chosen;
    int inputs, outputs, rank;
    int options;
};

static void label(struct rig *rig, const struct experts_case *c) {
    rig_label(rig, "%d rows to %d of %d experts, %d -> %d, rank %d, options %#x", c->rows,
              c->chosen, c->experts, c->inputs, c->outputs, c->rank, c->options);
}

static struct routing make_routing(struct rig *rig, int64_t rows, int32_t experts, int32_t chosen) {
    struct routing routing = {.rows = rows, .experts = experts, .chosen = chosen};
    routing.choices = rig_garbage(rig, DTYPE_FP32, rows * chosen);
    routing.weights = rig_garbage(rig, DTYPE_FP32, rows * chosen);
    routing.places = rig_garbage(rig, DTYPE_FP32, rows * chosen);
    routing.origins = rig_garbage(rig, DTYPE_FP32, rows * chosen);
    routing.starts = rig_garbage(rig, DTYPE_FP32, experts + 1);
    return routing;
}

// The logits' padding is the largest of all, and so is chosen by whatever reads it.
static struct route run_route(struct rig *rig, const struct experts_case *c) {
    struct route op = {.routing = make_routing(rig, c->rows, c->experts, c->chosen),
                       .stride = (int32_t)round_up(c->experts + 1, 8),
                       .normalize = c->options & NORMALIZE};
    int64_t count = (int64_t)c->rows * op.stride;
    float *logits = NEW(float, count);
    for (int64_t i = 0; i < count; i++) {
        int64_t expert = i % op.stride;
        logits[i] = c->options & TIES ? roundf(random_bell(7, i)) : random_bell(7, i);
        if (c->options & SKEWED)
            logits[i] += expert == 1 ? 2.5F : -4.0F * (float)expert / (float)c->experts;
        if (expert >= c->experts)
            logits[i] = 50;
    }
    op.logits = rig_upload(rig, logits, count * (int64_t)sizeof(float));
    free(logits);
    op.tally = rig_upload(rig, &(struct expert_tally){100, 10}, sizeof *op.tally);
    rig->backend->route(rig->backend, &op);
    return op;
}

static void record_integers(struct rig *rig, const char *name, const int32_t *from, int64_t count) {
    int32_t *integers = rig_download(rig, from, count * (int64_t)sizeof(int32_t));
    float *values = NEW(float, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)integers[i];
    ARRAY_PUSH(&rig->results, (struct result){name, values, count, EXACTLY});
    free(integers);
}

static void run_routing_case(struct rig *rig, const void *parameters) {
    const struct experts_case *c = parameters;
    label(rig, c);
    struct route op = run_route(rig, c);
    int64_t places = routing_places(&op.routing), logits = (int64_t)c->rows * op.stride;
    struct route_backward backward = {op, rig_random(rig, DTYPE_FP32, places, 1),
                                      rig_garbage(rig, rig->dtype, logits)};
    rig->backend->route_backward(rig->backend, &backward);
    record_integers(rig, "choices", op.routing.choices, places);
    record_integers(rig, "places", op.routing.places, places);
    record_integers(rig, "origins", op.routing.origins, places);
    record_integers(rig, "starts", op.routing.starts, c->experts + 1);
    record_integers(rig, "tally", (const int32_t *)op.tally, 4);
    rig_result(rig, "weights", op.routing.weights, DTYPE_FP32, places, roundings(DTYPE_FP32, 4));
    rig_result(rig, "d_logits", backward.d_logits, rig->dtype, logits, roundings(rig->dtype, 2));
}

ON_EACH_DEVICE(routing) {
    static const struct experts_case cases[] = {
        {0, 4, 2, .options = 0},
        {1, 1, 1, .options = 0},
        {5, 3, 3, .options = NORMALIZE},
        {64, 128, 8, .options = NORMALIZE},
        {37, 129, 5, .options = TIES},
        {9, MAX_EXPERTS, MAX_CHOSEN_EXPERTS, .options = TIES | NORMALIZE},
        {2311, 12, 3, .options = SKEWED},
    };
    check_cases(kind, CASES(run_routing_case, cases));
}

static void check_wild_logits(struct rig *rig) {
    enum { ROWS = 4, EXPERTS = 8, CHOSEN = 6 };
    const float logits[ROWS][EXPERTS] = {
        {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN},
        {-NAN, 1, -NAN, -NAN, NAN, 0, -NAN, -NAN},
        {-INFINITY, -INFINITY, -INFINITY, 0, -INFINITY, -INFINITY, -INFINITY, -INFINITY},
        {INFINITY, 0, INFINITY, -INFINITY, NAN, 0, 0, 0}};
    rig_label(rig, "logits that are not finite");
    struct route op = {make_routing(rig, ROWS, EXPERTS, CHOSEN),
                       rig_upload(rig, logits, sizeof logits), EXPERTS, true, NULL};
    rig->backend->route(rig->backend, &op);
    int32_t *choices = rig_download(rig, op.routing.choices, sizeof(int32_t[ROWS][CHOSEN]));
    for (int row = 0; row < ROWS; row++) {
        unsigned seen = 0;
        for (int i = row * CHOSEN; i < (row + 1) * CHOSEN; i++)
            seen |= choices[i] >= 0 && choices[i] < EXPERTS ? 1U << choices[i] : 0;
        cr_expect_eq(__builtin_popcount(seen), CHOSEN, "%s: row %d", rig->label, row);
    }
    free(choices);
}

ON_EACH_DEVICE(routing_of_wild_logits) {
    check_each(kind, check_wild_logits);
}

static void make_results(struct rig *rig, const struct experts_case *c, struct grouped_linear *op) {
    int64_t places = routing_places(&op->routing);
    op->y = c->options & NO_Y ? NULL : rig_garbage(rig, rig->dtype, places * c->outputs);
    if (c->options & ACTIVATE)
        op->activated = rig_garbage(rig, rig->dtype, places * c->outputs / 2);
    op->adapter.low_rank = rig_garbage(rig, rig->dtype, places * c->rank);
}

static struct grouped_linear make_linear(struct rig *rig, const struct experts_case *c,
                                         struct routing routing) {
    int64_t experts = c->experts;
    float deviation = 1 / sqrtf((float)c->inputs);
    struct grouped_linear op = {.routing = routing,
                                .inputs = c->inputs,
                                .outputs = c->outputs,
                                .x_by_row = c->options & BY_ROW,
                                .adapter = {.rank = c->rank, .scale = 0.7F}};
    int64_t x_rows = op.x_by_row ? c->rows : routing_places(&routing);
    op.x = rig_random(rig, rig->dtype, x_rows * c->inputs, 1);
    op.weight = rig_random(rig, rig->dtype, experts * c->outputs * c->inputs, deviation);
    op.adapter.a = rig_random(rig, rig->dtype, experts * c->rank * c->inputs, deviation);
    op.adapter.b = rig_random(rig, rig->dtype, experts * c->outputs * c->rank,
                              0.5F / sqrtf((float)c->rank + 1));
    make_results(rig, c, &op);
    return op;
}

static void run_backward(struct rig *rig, const struct experts_case *c,
                         const struct grouped_linear *forward) {
    enum dtype dtype = rig->dtype;
    int64_t places = routing_places(&forward->routing), experts = c->experts;
    int64_t weights = experts * c->outputs * c->inputs;
    int64_t a_count = experts * c->rank * c->inputs, b_count = experts * c->outputs * c->rank;
    struct grouped_linear_backward op = {.routing = forward->routing,
                                         .inputs = c->inputs,
                                         .outputs = c->outputs,
                                         .x = forward->x,
                                         .x_by_row = forward->x_by_row,
                                         .dy_by_row = !forward->x_by_row,
                                         .weight = forward->weight,
                                         .adapter = forward->adapter};
    op.dy = rig_random(rig, dtype, (op.dy_by_row ? c->rows : places) * c->outputs, 1);
    op.dx = rig_garbage(rig, dtype, places * c->inputs);
    op.d_weight = c->options & FROZEN ? NULL : rig_random(rig, DTYPE_FP32, weights, 1);
    op.adapter.low_rank = rig_random(rig, dtype, places * c->rank, 1);
    op.adapter.d_low_rank = rig_garbage(rig, dtype, places * c->rank);
    if (c->rank) {
        op.adapter.d_a = rig_random(rig, DTYPE_FP32, a_count, 1);
        op.adapter.d_b = rig_random(rig, DTYPE_FP32, b_count, 1);
    }
    rig->backend->grouped_linear_backward(rig->backend, &op);
    rig_result(rig, "dx", op.dx, dtype, places * c->inputs, roundings(dtype, 3));
    rig_result(rig, "d_weight", op.d_weight, DTYPE_FP32, weights, roundings(DTYPE_FP32, 8));
    rig_result(rig, "d_a", op.adapter.d_a, DTYPE_FP32, a_count, roundings(dtype, 8));
    rig_result(rig, "d_b", op.adapter.d_b, DTYPE_FP32, b_count, roundings(DTYPE_FP32, 8));
}

static void run_linear_case(struct rig *rig, const void *parameters) {
    const struct experts_case *c = parameters;
    enum dtype dtype = rig->dtype;
    label(rig, c);
    struct grouped_linear op = make_linear(rig, c, run_route(rig, c).routing);
    int64_t places = routing_places(&op.routing);
    rig->backend->grouped_linear(rig->backend, &op);
    rig_result(rig, "low_rank", op.adapter.low_rank, dtype, places * c->rank, roundings(dtype, 2));
    rig_result(rig, "y", op.y, dtype, places * c->outputs, roundings(dtype, 3));
    rig_result(rig, "activated", op.activated, dtype, places * c->outputs / 2, roundings(dtype, 8));
    run_backward(rig, c, &op);
}

ON_EACH_DEVICE(grouped_linear) {
    static const struct experts_case cases[] = {
        {0, 4, 2, 16, 16, 8, BY_ROW | ACTIVATE},
        {1, 1, 1, 8, 8, 0, 0},
        {3, 8, 2, 136, 80, 8, BY_ROW | ACTIVATE | NO_Y},
        {19, 12, 2, 40, 136, 24, SKEWED | FROZEN},
        {7, 200, 3, 24, 16, 8, BY_ROW | ACTIVATE | NORMALIZE},
        {135, 3, 1, 40, 48, 16, SKEWED | BY_ROW | ACTIVATE},
        {21, 2, 2, 16, 272, 0, ACTIVATE},
        {12, 2, 2, 48, 40, 136, 0},
    };
    check_cases(kind, CASES(run_linear_case, cases));
}

// Too slow for the definitions: the experts of Qwen3-30B-A3B, and more tiles than multiprocessors.
Test(cuda, grouped_linear_at_size) {
    static const struct experts_case cases[] = {
        {16, 8, 3, 2048, 1536, 8, BY_ROW | ACTIVATE | NO_Y | FROZEN},
        {60, 128, 8, 328, 400, 8, SKEWED | BY_ROW | ACTIVATE | NO_Y | FROZEN},
        {100, 96, 4, 392, 648, 0, FROZEN},
        {700, 5, 2, 2048, 1536, 8, SKEWED | BY_ROW | ACTIVATE},
        {1300, 4, 2, 768, 2048, 8, NORMALIZE},
        {2500, 256, 8, 136, 272, 72, SKEWED | BY_ROW | ACTIVATE},
        {3000, 130, 4, 264, 328, 0, 0},
    };
    require_device(DEVICE_CUDA);
    check_cases(DEVICE_CUDA, CASES(run_linear_case, cases));
}

static void run_rows_case(struct rig *rig, const void *parameters) {
    const struct experts_case *c = parameters;
    struct backend *b = rig->backend;
    enum dtype dtype = rig->dtype;
    label(rig, c);
    struct route route = run_route(rig, c);
    int64_t places = routing_places(&route.routing), count = (int64_t)c->rows * c->inputs;

    struct combine sum = {.routing = route.routing,
                          .width = c->inputs,
                          .x = rig_random(rig, dtype, places * c->inputs, 1),
                          .accumulate = c->options & ACCUMULATE,
                          .gates = route.logits + 1,
                          .gate_stride = route.stride};
    sum.y = sum.accumulate ? rig_random(rig, dtype, count, 1) : rig_garbage(rig, dtype, count);
    const void *shared = rig_random(rig, dtype, count, 1);
    sum.shared = c->options & SHARED ? shared : NULL;
    b->combine(b, &sum);
    rig_result(rig, "y", sum.y, dtype, count, roundings(dtype, 2));

    void *d_logits = rig_garbage(rig, dtype, (int64_t)c->rows * route.stride);
    struct combine_backward gate = {.rows = c->rows,
                                    .width = c->inputs,
                                    .shared = shared,
                                    .dy = rig_random(rig, dtype, count, 1),
                                    .gates = sum.gates,
                                    .gate_stride = route.stride,
                                    .d_gates = skip_elements(d_logits, dtype, 1)};
    gate.d_shared = rig_garbage(rig, dtype, count);
    b->combine_backward(b, &gate);
    rig_result(rig, "d_shared", gate.d_shared, dtype, count, roundings(dtype, 2));
    rig_result(rig, "d_gates", d_logits, dtype, (int64_t)c->rows * route.stride,
               roundings(dtype, 2));

    struct grouped_activate_backward activation = {
        .routing = route.routing, .width = c->inputs, .d_activated = sum.x};
    activation.y = rig_random(rig, dtype, 2 * places * c->inputs, 2);
    activation.dy = rig_garbage(rig, dtype, 2 * places * c->inputs);
    activation.d_weights = rig_garbage(rig, DTYPE_FP32, places);
    b->grouped_activate_backward(b, &activation);
    rig_result(rig, "dy", activation.dy, dtype, 2 * places * c->inputs, roundings(dtype, 2));
    rig_result(rig, "d_weights", activation.d_weights, DTYPE_FP32, places,
               roundings(DTYPE_FP32, 8));
}

ON_EACH_DEVICE(combining_and_activation_gradients) {
    static const struct experts_case cases[] = {
        {0, 4, 2, 8, .options = SHARED},
        {1, 2, 1, 8, .options = 0},
        {5, 16, 11, 1064, .options = SHARED | ACCUMULATE},
        {70, 8, 8, 264, .options = ACCUMULATE | NORMALIZE},
    };
    check_cases(kind, CASES(run_rows_case, cases));
}

// A whole feed-forward, with the arrays that it writes.
struct mixture {
    struct route route;
    struct grouped_linear up, down;
    struct combine combine;
};

static const struct experts_case up_case = {333, 6, 3, 200, 272, 8, SKEWED | BY_ROW | ACTIVATE};
static const struct experts_case down_case = {333, 6, 3, 136, 200, 24, 0};

static struct mixture make_mixture(struct rig *rig) {
    struct mixture whole = {.route = run_route(rig, &up_case)};
    whole.up = make_linear(rig, &up_case, whole.route.routing);
    whole.down = make_linear(rig, &down_case, whole.route.routing);
    return whole;
}

static struct mixture some_rows(struct rig *rig, struct mixture part, int64_t first, int64_t rows) {
    struct routing routing = make_routing(rig, rows, up_case.experts, up_case.chosen);
    part.route.routing = part.up.routing = part.down.routing = routing;
    part.route.logits += first * part.route.stride;
    part.up.x = skip_elements(part.up.x, rig->dtype, first * part.up.inputs);
    make_results(rig, &up_case, &part.up);
    make_results(rig, &down_case, &part.down);
    part.down.x = part.up.activated;
    part.combine = (struct combine){.routing = routing,
                                    .width = part.down.outputs,
                                    .x = part.down.y,
                                    .y = rig_garbage(rig, rig->dtype, rows * part.down.outputs)};
    return part;
}

static void run_mixture(struct backend *b, const struct mixture *mixture) {
    b->route(b, &mixture->route);
    b->grouped_linear(b, &mixture->up);
    b->grouped_linear(b, &mixture->down);
    b->combine(b, &mixture->combine);
}

// Where there are graphs, one is recorded and then replayed on rows that choose other experts.
static void run_as_decoding(struct rig *rig, const struct mixture *mixture) {
    struct backend *b = rig->backend;
    if (!b->graph_begin) {
        run_mixture(b, mixture);
        return;
    }
    struct error error;
    struct mixture recorded = *mixture;
    int64_t count = mixture->route.routing.rows * mixture->route.stride;
    float *logits = rig_random(rig, DTYPE_FP32, count, 1);
    recorded.route.logits = logits;
    run_mixture(b, &recorded);
    b->graph_begin(b);
    run_mixture(b, &recorded);
    struct graph *graph = b->graph_end(b, &error);
    assert_ok(graph);
    b->copy(b, LANE_COMPUTE, logits, mixture->route.logits, count * (int64_t)sizeof(float));
    b->graph_replay(b, graph);
    assert_ok(b->finish(b, &error));
    b->graph_free(b, graph);
}

static void check_batches(struct rig *rig) {
    static const struct {
        int first, rows;
    } batches[] = {{0, 1}, {332, 1}, {100, 7}, {31, 20}, {200, 21}, {3, 130}};
    rig_label(rig, "all rows");
    struct mixture inputs = make_mixture(rig), whole = some_rows(rig, inputs, 0, up_case.rows);
    run_mixture(rig->backend, &whole);
    int64_t row_bytes = whole.combine.width * dtype_bytes(rig->dtype);
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        rig_label(rig, "%d rows from %d", batches[i].rows, batches[i].first);
        struct mixture part = some_rows(rig, inputs, batches[i].first, batches[i].rows);
        run_as_decoding(rig, &part);
        expect_same(rig, "y", part.combine.y,
                    (char *)whole.combine.y + batches[i].first * row_bytes,
                    batches[i].rows * row_bytes);
    }
}

// On Hopper few rows are multiplied by mma.sync and many by wgmma, so this holds one to the other.
ON_EACH_DEVICE(experts_in_any_batch) {
    check_each(kind, check_batches);
}
