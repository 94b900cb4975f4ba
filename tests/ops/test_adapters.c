// Linear layers with LoRA's adapters: their values, and that for any number of rows they have the
// bits of the separate products.
#include <math.h>

#include "tests/ops/rig.h"

enum { BIAS = 1, STRIDED = 2, ACCUMULATE = 4, NO_DX = 8, FROZEN = 16 };

struct adapted_case {
    int rows, inputs, outputs, rank;
    struct {
        int first, outputs;
    } parts[MAX_LINEAR_ADAPTERS];
    enum activation after, before; // of y, and the one that made x
    int options;
};

static const struct adapted_case odd_cases[] = {
    {0, 64, 24, 8, {{0, 24}}, ACTIVATION_GELU, ACTIVATION_GELU, BIAS},
    {1, 8, 8, 8, {{0, 8}}, ACTIVATION_NONE, ACTIVATION_NONE, 0},
    {3, 128, 120, 16, {{0, 72}, {72, 24}, {96, 24}}, ACTIVATION_NONE, ACTIVATION_NONE, BIAS},
    {5, 72, 200, 24, {{160, 40}, {0, 88}}, ACTIVATION_NONE, ACTIVATION_NONE, STRIDED | ACCUMULATE},
    {17, 64, 80, 8, {{0, 40}, {40, 40}}, ACTIVATION_SWIGLU, ACTIVATION_NONE, NO_DX},
    {33, 264, 48, 16, {{24, 24}}, ACTIVATION_SWIGLU, ACTIVATION_SWIGLU, BIAS},
    {40, 64, 536, 32, {{0, 520}, {520, 8}, {528, 8}}, ACTIVATION_RELU, ACTIVATION_RELU, BIAS},
    {70, 40, 56, 72, {{0, 56}}, ACTIVATION_GELU, ACTIVATION_GELU, FROZEN},
    {21, 64, 32, 136, {{0, 16}, {16, 16}}, ACTIVATION_NONE, ACTIVATION_SWIGLU, 0},
    {35, 128, 96, 16, {{0, 48}, {48, 48}}, ACTIVATION_GEGLU, ACTIVATION_GEGLU, 0},
    {301, 24, 40, 16, {{0, 40}}, ACTIVATION_NONE, ACTIVATION_SWIGLU, STRIDED},
    {19, 64, 152, 16, {{0, 96}, {96, 40}, {136, 8}, {144, 8}}, .options = 0},
    {290, 64, 152, 8, {{0, 96}, {96, 40}, {136, 8}, {144, 8}}, .options = 0},
};

// Too slow for the definitions: Qwen2.5-1.5B, and partial sums that overflow the workspace.
static const struct adapted_case real_cases[] = {
    {2051, 1536, 2048, 16, {{0, 1536}, {1536, 256}, {1792, 256}}, .options = BIAS},
    {256, 1536, 17920, 16, {{0, 8960}, {8960, 8960}}, ACTIVATION_SWIGLU, ACTIVATION_NONE, 0},
    {515, 8960, 1536, 64, {{0, 1536}}, ACTIVATION_NONE, ACTIVATION_SWIGLU, 0},
    {310001, 8, 24, 16, {{0, 8}, {8, 8}, {16, 8}}, .options = 0},
};

static int32_t input_parts(enum activation kind) {
    return activation_is_gated(kind) ? 2 : 1;
}

static int64_t stacked_rank(const struct linear_adapters *adapters) {
    return (int64_t)adapters->count * adapters->rank;
}

static struct linear_adapters make_adapters(struct rig *rig, const struct adapted_case *c) {
    struct linear_adapters all = {.rank = c->rank, .scale = 0.7F};
    for (; all.count < MAX_LINEAR_ADAPTERS && c->parts[all.count].outputs; all.count++) {
        struct linear_adapter *adapter = &all.items[all.count];
        adapter->first = c->parts[all.count].first;
        adapter->outputs = c->parts[all.count].outputs;
        adapter->a =
            rig_random(rig, rig->dtype, (int64_t)c->rank * c->inputs, 1 / sqrtf((float)c->inputs));
        adapter->b = rig_random(rig, rig->dtype, (int64_t)adapter->outputs * c->rank,
                                0.5F / sqrtf((float)c->rank));
    }
    all.low_rank = rig_garbage(rig, rig->dtype, c->rows * stacked_rank(&all));
    return all;
}

static struct linear make_linear(struct rig *rig, const struct adapted_case *c) {
    struct linear op = {.rows = c->rows,
                        .inputs = c->inputs,
                        .outputs = c->outputs,
                        .scale = 1,
                        .y_stride = c->outputs + (c->options & STRIDED ? 24 : 0),
                        .activation = c->after};
    op.x = rig_random(rig, rig->dtype, op.rows * op.inputs, 1);
    op.weight =
        rig_random(rig, rig->dtype, (int64_t)op.outputs * op.inputs, 1 / sqrtf((float)op.inputs));
    op.bias = c->options & BIAS ? rig_random(rig, rig->dtype, op.outputs, 1) : NULL;
    op.y = rig_garbage(rig, rig->dtype, op.rows * op.y_stride);
    if (op.activation)
        op.activated = rig_garbage(rig, rig->dtype, op.rows * op.outputs / input_parts(c->after));
    return op;
}

static void run_backward(struct rig *rig, const struct adapted_case *c, const struct linear *op) {
    struct backend *b = rig->backend;
    enum dtype dtype = rig->dtype;
    struct linear_adapters all = *op->adapters;
    int64_t inputs = op->rows * op->inputs, unactivated = inputs * input_parts(c->before);
    int64_t a_count = (int64_t)all.rank * op->inputs;
    all.low_rank = rig_random(rig, dtype, op->rows * stacked_rank(&all), 1);
    all.d_low_rank = rig_garbage(rig, dtype, op->rows * stacked_rank(&all));
    for (int i = 0; i < all.count && !(c->options & FROZEN); i++) {
        all.items[i].d_a = rig_random(rig, DTYPE_FP32, a_count, 1);
        all.items[i].d_b = rig_random(rig, DTYPE_FP32, (int64_t)all.items[i].outputs * all.rank, 1);
    }

    struct linear_backward back = {.rows = op->rows,
                                   .inputs = op->inputs,
                                   .outputs = op->outputs,
                                   .x = op->x,
                                   .weight = op->weight,
                                   .scale = 1,
                                   .dy = rig_random(rig, dtype, op->rows * op->y_stride, 1),
                                   .dy_stride = op->y_stride,
                                   .accumulate = c->options & ACCUMULATE,
                                   .activation = c->before,
                                   .adapters = &all};
    if (!(c->options & NO_DX))
        back.dx =
            back.accumulate ? rig_random(rig, dtype, inputs, 1) : rig_garbage(rig, dtype, inputs);
    if (c->before) {
        void *x = rig_garbage(rig, dtype, inputs);
        back.x = x;
        back.unactivated = rig_random(rig, dtype, unactivated, 0.5F);
        back.d_unactivated =
            activation_is_gated(c->before) ? rig_garbage(rig, dtype, unactivated) : back.dx;
        b->activate(b, &(struct activate){c->before, op->rows, op->inputs, back.unactivated, x});
    }
    b->linear_backward(b, &back);

    // The CPU rounds dx once for each adapter, and an activation's slope magnifies that.
    rig_result(rig, "dx", c->before ? NULL : back.dx, dtype, inputs, roundings(dtype, 6));
    rig_result(rig, "d_unactivated", back.d_unactivated, dtype, unactivated, roundings(dtype, 16));
    for (int i = 0; i < all.count; i++) {
        rig_result(rig, "d_a", all.items[i].d_a, DTYPE_FP32, a_count, roundings(dtype, 2));
        rig_result(rig, "d_b", all.items[i].d_b, DTYPE_FP32,
                   (int64_t)all.items[i].outputs * all.rank, roundings(DTYPE_FP32, sqrt(c->rows)));
    }
}

static void run_adapted(struct rig *rig, const void *parameters) {
    const struct adapted_case *c = parameters;
    rig_label(rig, "%d rows, %d to %d, rank %d", c->rows, c->inputs, c->outputs, c->rank);
    enum dtype dtype = rig->dtype;
    struct linear_adapters adapters = make_adapters(rig, c);
    struct linear op = make_linear(rig, c);
    op.adapters = &adapters;
    rig->backend->linear(rig->backend, &op);
    rig_result(rig, "low_rank", adapters.low_rank, dtype, op.rows * stacked_rank(&adapters),
               roundings(dtype, 2));
    rig_result(rig, "y", op.y, dtype, op.rows * op.y_stride, roundings(dtype, 4));
    rig_result(rig, "activated", op.activated, dtype, op.rows * op.outputs / input_parts(c->after),
               roundings(dtype, 16));
    run_backward(rig, c, &op);
}

ON_EACH_DEVICE(adapters) {
    check_cases(kind, CASES(run_adapted, odd_cases));
    if (kind == DEVICE_CUDA)
        check_cases(kind, CASES(run_adapted, real_cases));
}

// The base's product, two more for each adapter, and then the activation.
static void run_separately(struct rig *rig, struct linear op, const struct linear_adapters *all) {
    struct backend *b = rig->backend;
    struct activate after = {op.activation, op.rows, op.outputs / input_parts(op.activation), op.y,
                             op.activated};
    op.activation = ACTIVATION_NONE;
    b->linear(b, &op);
    for (int i = 0; i < all->count; i++) {
        const struct linear_adapter *adapter = &all->items[i];
        b->linear(b,
                  &(struct linear){op.rows, op.inputs, all->rank, op.x, adapter->a,
                                   .scale = all->scale, .y = all->low_rank, .y_stride = all->rank});
        b->linear(b,
                  &(struct linear){op.rows, all->rank, adapter->outputs, all->low_rank, adapter->b,
                                   .scale = 1, .y = skip_elements(op.y, rig->dtype, adapter->first),
                                   .y_stride = op.y_stride, .accumulate = true});
    }
    if (after.kind)
        b->activate(b, &after);
}

// As decoding does it, where the back end has graphs: the result that counts is a replay's.
static void run_recorded(struct rig *rig, const struct linear *op) {
    struct backend *b = rig->backend;
    b->linear(b, op);
    if (!b->graph_begin)
        return;
    struct error error;
    int64_t column_bytes = op->rows * dtype_bytes(rig->dtype);
    b->graph_begin(b);
    b->linear(b, op);
    struct graph *graph = b->graph_end(b, &error);
    assert_ok(graph);
    b->zero(b, op->y, column_bytes * op->outputs);
    b->zero(b, op->activated, column_bytes * op->outputs);
    b->zero(b, op->adapters->low_rank, column_bytes * stacked_rank(op->adapters));
    b->graph_replay(b, graph);
    assert_ok(b->finish(b, &error));
    b->graph_free(b, graph);
}

static void check_rows(struct rig *rig, const struct adapted_case *c) {
    static const int counts[] = {1, 7, 16, 24, 64, 100, 129, 256, 300, 1100};
    struct linear_adapters adapters = make_adapters(rig, c);
    struct linear all = make_linear(rig, c), few = all;
    run_separately(rig, all, &adapters);

    int64_t row_bytes = c->outputs * dtype_bytes(rig->dtype);
    int64_t activated_bytes = all.activation ? row_bytes / input_parts(c->after) : 0;
    few.y = rig_garbage(rig, rig->dtype, all.rows * c->outputs);
    few.activated = rig_garbage(rig, rig->dtype, all.rows * c->outputs);
    few.adapters = &adapters;
    for (size_t i = 0; i < COUNT_OF(counts) && counts[i] <= c->rows; i++) {
        rig_label(rig, "%d of %d rows, %d to %d, rank %d", counts[i], c->rows, c->inputs,
                  c->outputs, c->rank);
        int64_t first = c->rows - counts[i];
        few.rows = counts[i];
        few.x = skip_elements(all.x, rig->dtype, first * c->inputs);
        few.y_is_scratch = few.activation && i % 2;
        run_recorded(rig, &few);
        if (!few.y_is_scratch)
            expect_same(rig, "y", few.y, (char *)all.y + first * row_bytes, few.rows * row_bytes);
        if (few.activation)
            expect_same(rig, "activated", few.activated,
                        (char *)all.activated + first * activated_bytes,
                        few.rows * activated_bytes);
    }
    rig_clear(rig);
}

static void check_invariance(struct rig *rig) {
    static const struct adapted_case small[] = {
        {300, 128, 120, 24, {{0, 72}, {96, 24}}, .options = BIAS},
        {300, 64, 80, 8, {{0, 40}, {40, 40}}, .after = ACTIVATION_SWIGLU},
    };
    static const struct adapted_case large[] = {
        {1100, 1536, 2048, 16, {{0, 1536}, {1536, 256}, {1792, 256}}, .options = BIAS},
        {300, 1536, 17920, 16, {{0, 8960}, {8960, 8960}}, .after = ACTIVATION_SWIGLU},
        {1100, 8960, 1536, 32, {{0, 1536}}, .options = 0},
        {300, 776, 1040, 40, {{0, 1040}}, .after = ACTIVATION_GELU, .options = BIAS},
        {300, 768, 2304, 120, {{0, 768}, {768, 768}, {1536, 768}}, .after = ACTIVATION_RELU},
        {1100, 72, 12816, 48, {{6408, 6408}, {0, 6408}}, ACTIVATION_SWIGLU, .options = BIAS},
        {1100, 64, 12816, 16, {{6408, 6408}}, .after = ACTIVATION_GEGLU},
        {1100, 64, 12816, 32, {{0, 12816}}, .after = ACTIVATION_SWIGLU},
        {1100, 128, 6600, 16, {{0, 6600}}, .options = 0},
        {300, 512, 1024, 512, {{512, 512}}, .after = ACTIVATION_SWIGLU, .options = BIAS},
    };
    for (size_t i = 0; i < COUNT_OF(small); i++)
        check_rows(rig, &small[i]);
    for (size_t i = 0; rig->backend->kind == DEVICE_CUDA && i < COUNT_OF(large); i++)
        check_rows(rig, &large[i]);
}

ON_EACH_DEVICE(adapters_invariance) {
    check_each(kind, check_invariance);
}
