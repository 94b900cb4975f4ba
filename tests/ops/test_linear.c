// Linear layers: their values, and that a row's bits do not depend on the other rows.
#include <math.h>

#include "tests/ops/rig.h"

enum variant { PLAIN, BIAS, SCALE, ACCUMULATE, WIDE, VARIANTS };
static const char *const variant_names[VARIANTS] = {"plain", "bias", "scale", "accumulate", "wide"};

enum { STRIDED = 1, NO_DX = 2, FROZEN = 4, SCRATCH = 8 };

struct linear_case {
    int rows, inputs, outputs;
    enum variant variant;
    enum activation activation;
    int options;
};

static const struct linear_case odd_cases[] = {
    {0, 16, 24, BIAS, ACTIVATION_GELU, 0},
    {1, 8, 8, PLAIN, ACTIVATION_NONE, 0},
    {2, 520, 72, BIAS, ACTIVATION_NONE, STRIDED},
    {3, 40, 1096, WIDE, ACTIVATION_NONE, STRIDED},
    {5, 264, 48, BIAS, ACTIVATION_SWIGLU, 0},
    {7, 8200, 24, SCALE, ACTIVATION_NONE, FROZEN},
    {13, 72, 136, ACCUMULATE, ACTIVATION_NONE, STRIDED},
    {17, 136, 88, BIAS, ACTIVATION_RELU, SCRATCH},
    {33, 64, 208, PLAIN, ACTIVATION_SWIGLU, SCRATCH | NO_DX},
    {35, 128, 176, PLAIN, ACTIVATION_GEGLU, 0},
    {70, 8, 200, ACCUMULATE, ACTIVATION_NONE, 0},
    {100, 552, 40, BIAS, ACTIVATION_GELU, 0},
    {197, 296, 56, PLAIN, ACTIVATION_RELU, 0},
    {401, 24, 280, SCALE, ACTIVATION_NONE, STRIDED | NO_DX},
    {601, 40, 8, WIDE, ACTIVATION_NONE, 0},
};

// Too slow for the definitions: the shapes of GPT-2, OPT-1.3b, Qwen2.5-1.5B and LoRA.
static const struct linear_case real_cases[] = {
    {8, 768, 50304, WIDE, ACTIVATION_NONE, FROZEN},
    {3, 2048, 6144, BIAS, ACTIVATION_NONE, FROZEN},
    {300, 128, 50304, WIDE, ACTIVATION_NONE, 0},
    {1000, 768, 3072, BIAS, ACTIVATION_GELU, 0},
    {64, 2048, 8192, BIAS, ACTIVATION_RELU, SCRATCH | FROZEN},
    {256, 1536, 17920, PLAIN, ACTIVATION_SWIGLU, SCRATCH | FROZEN},
    {2200, 72, 5584, BIAS, ACTIVATION_SWIGLU, FROZEN | NO_DX}, // several ragged tiles for a block
    {515, 8960, 1536, PLAIN, ACTIVATION_NONE, 0},
    {2051, 1536, 16, SCALE, ACTIVATION_NONE, 0},
    {2051, 16, 1536, ACCUMULATE, ACTIVATION_NONE, STRIDED},
};

static int64_t activated_width(const struct linear *op) {
    return activation_is_gated(op->activation) ? op->outputs / 2 : op->outputs;
}

static enum dtype y_dtype(const struct rig *rig, const struct linear *op) {
    return op->wide ? DTYPE_FP32 : rig->dtype;
}

static void set_variant(struct rig *rig, struct linear *op, enum variant variant) {
    op->bias = variant == BIAS ? rig_random(rig, rig->dtype, op->outputs, 1) : NULL;
    op->scale = variant == SCALE ? 0.3F : 1;
    op->accumulate = variant == ACCUMULATE;
    op->wide = variant == WIDE;
}

static struct linear make_linear(struct rig *rig, int rows, int inputs, int outputs) {
    struct linear op = {.rows = rows, .inputs = inputs, .outputs = outputs, .y_stride = outputs};
    op.x = rig_random(rig, rig->dtype, op.rows * inputs, 1);
    op.weight = rig_random(rig, rig->dtype, (int64_t)outputs * inputs, 1 / sqrtf((float)inputs));
    return op;
}

static void run_backward(struct rig *rig, const struct linear *op, int options) {
    enum dtype dtype = rig->dtype;
    int64_t inputs = op->rows * op->inputs, weights = (int64_t)op->outputs * op->inputs;
    struct linear_backward back = {op->rows,
                                   op->inputs,
                                   op->outputs,
                                   NULL,
                                   op->weight,
                                   op->scale,
                                   .dy_stride = op->y_stride,
                                   .accumulate = op->accumulate};
    back.dy = rig_random(rig, dtype, op->rows * op->y_stride, 1);
    if (!(options & NO_DX))
        back.dx =
            op->accumulate ? rig_random(rig, dtype, inputs, 1) : rig_garbage(rig, dtype, inputs);
    if (!(options & FROZEN)) {
        back.x = op->x;
        back.d_weight = rig_random(rig, DTYPE_FP32, weights, 1);
        back.d_bias = op->bias ? rig_random(rig, DTYPE_FP32, op->outputs, 1) : NULL;
    }
    rig->backend->linear_backward(rig->backend, &back);
    rig_result(rig, "dx", back.dx, dtype, inputs, roundings(dtype, 2));
    rig_result(rig, "d_weight", back.d_weight, DTYPE_FP32, weights, roundings(DTYPE_FP32, 1));
    rig_result(rig, "d_bias", back.d_bias, DTYPE_FP32, op->outputs, roundings(DTYPE_FP32, 1));
}

static void run_linear(struct rig *rig, const void *parameters) {
    const struct linear_case *c = parameters;
    rig_label(rig, "%d rows, %d to %d, %s, activation %d, options %d", c->rows, c->inputs,
              c->outputs, variant_names[c->variant], c->activation, c->options);
    struct linear op = make_linear(rig, c->rows, c->inputs, c->outputs);
    set_variant(rig, &op, c->variant);
    op.y_stride += c->options & STRIDED ? 24 : 0;
    op.activation = c->activation;
    op.y_is_scratch = c->options & SCRATCH;
    enum dtype dtype = y_dtype(rig, &op);
    int64_t count = op.rows * op.y_stride, activated = op.rows * activated_width(&op);
    op.y = op.accumulate ? rig_random(rig, dtype, count, 1) : rig_garbage(rig, dtype, count);
    op.activated = op.activation ? rig_garbage(rig, dtype, activated) : NULL;
    rig->backend->linear(rig->backend, &op);
    rig_result(rig, "y", op.y_is_scratch ? NULL : op.y, dtype, count, roundings(dtype, 2));
    // A last bit of y is magnified by the activation, and SwiGLU takes two of them.
    rig_result(rig, "activated", op.activated, dtype, activated, roundings(dtype, 8));
    run_backward(rig, &op, c->options);
}

ON_EACH_DEVICE(linear) {
    check_cases(kind, CASES(run_linear, odd_cases));
    if (kind == DEVICE_CUDA)
        check_cases(kind, CASES(run_linear, real_cases));
}

// The backward pass of a map whose x came from `activation`.
static void run_after_activation(struct rig *rig, const void *parameters) {
    const struct linear_case *c = parameters;
    rig_label(rig, "%d rows, %d to %d, after activation %d", c->rows, c->inputs, c->outputs,
              c->activation);
    enum dtype dtype = rig->dtype;
    bool gated = activation_is_gated(c->activation);
    struct linear op = make_linear(rig, c->rows, c->inputs, c->outputs);
    int64_t inputs = op.rows * op.inputs, unactivated = gated ? 2 * inputs : inputs;
    int64_t weights = (int64_t)op.outputs * op.inputs;
    struct linear_backward back = {.rows = op.rows,
                                   .inputs = op.inputs,
                                   .outputs = op.outputs,
                                   .x = op.x,
                                   .weight = op.weight,
                                   .scale = 1,
                                   .dy_stride = op.outputs + (c->options & STRIDED ? 24 : 0),
                                   .activation = c->activation};
    back.dy = rig_random(rig, dtype, op.rows * back.dy_stride, 1);
    back.dx = rig_garbage(rig, dtype, inputs);
    back.d_weight = c->options & FROZEN ? NULL : rig_random(rig, DTYPE_FP32, weights, 1);
    back.unactivated = rig_random(rig, dtype, unactivated, 0.5F);
    back.d_unactivated = gated ? rig_garbage(rig, dtype, unactivated) : back.dx;
    rig->backend->linear_backward(rig->backend, &back);
    rig_result(rig, "d_unactivated", back.d_unactivated, dtype, unactivated, roundings(dtype, 8));
    rig_result(rig, "d_weight", back.d_weight, DTYPE_FP32, weights, roundings(DTYPE_FP32, 1));
}

ON_EACH_DEVICE(linear_after_activation) {
    static const struct linear_case small[] = {
        {13, 72, 40, PLAIN, ACTIVATION_SWIGLU, STRIDED},
        {35, 48, 136, PLAIN, ACTIVATION_RELU, FROZEN},
    };
    // These fill an H100, in one wave of ragged tiles or in three.
    static const struct linear_case large[] = {
        {2200, 5576, 200, PLAIN, ACTIVATION_SWIGLU, STRIDED | FROZEN},
        {500, 8392, 72, PLAIN, ACTIVATION_RELU, 0},
        {500, 8392, 8, PLAIN, ACTIVATION_GELU, FROZEN},
    };
    check_cases(kind, CASES(run_after_activation, small));
    if (kind == DEVICE_CUDA)
        check_cases(kind, CASES(run_after_activation, large));
}

static const int few_rows[] = {1, 2, 7, 8, 16, 33, 64, 100, 256};
enum { FIRST_ROW = 37 };

// `all` has been run, with `old` in y before it. Runs a few of its rows alone, into `few`'s arrays.
static void check_few_rows(struct rig *rig, const struct linear *all, struct linear few,
                           const void *old, const char *variant) {
    struct backend *b = rig->backend;
    enum dtype dtype = y_dtype(rig, all);
    int64_t row_bytes = all->outputs * dtype_bytes(dtype);
    int64_t activated_bytes = activated_width(all) * dtype_bytes(dtype);
    few.x = skip_elements(all->x, rig->dtype, (int64_t)FIRST_ROW * all->inputs);
    for (size_t i = 0; i <= COUNT_OF(few_rows); i++) {
        // Last of all come as many rows as fit, which is a second large count.
        few.rows = i < COUNT_OF(few_rows) ? few_rows[i] : smaller(all->rows - FIRST_ROW, 700);
        few.y_is_scratch = few.activation && i % 2;
        rig_label(rig, "%lld of %lld rows, %d to %d, %s, activation %d", (long long)few.rows,
                  (long long)all->rows, all->inputs, all->outputs, variant, few.activation);
        b->copy(b, LANE_COMPUTE, few.y, (const char *)old + FIRST_ROW * row_bytes,
                few.rows * row_bytes);
        if (few.activation)
            b->zero(b, few.activated, few.rows * activated_bytes);
        b->linear(b, &few);
        // Of a wide layer's many rows, the last few are enough.
        int64_t rows = smaller(few.rows, larger(8, 2 * MIB / row_bytes)), first = few.rows - rows;
        if (!few.y_is_scratch)
            expect_same(rig, "y", (char *)few.y + first * row_bytes,
                        (char *)all->y + (FIRST_ROW + first) * row_bytes, rows * row_bytes);
        if (few.activation)
            expect_same(rig, "activated", (char *)few.activated + first * activated_bytes,
                        (char *)all->activated + (FIRST_ROW + first) * activated_bytes,
                        rows * activated_bytes);
    }
}

static void check_shape(struct rig *rig, int rows, int inputs, int outputs) {
    struct backend *b = rig->backend;
    struct linear all = make_linear(rig, rows, inputs, outputs);
    // Made on the device, and large enough for fp32.
    int64_t count = all.rows * outputs;
    struct error error;
    char *arrays = b->allocate(b, 4 * count * 4, PLACE_DEVICE, &error);
    assert_ok(arrays);
    void *old = arrays, *few_y = arrays + 8 * count;
    all.y = arrays + 4 * count;
    all.activated = arrays + 12 * count;
    void *few_activated = rig_garbage(rig, rig->dtype, smaller(rows, 700) * outputs);
    void *seed = rig_random(rig, rig->dtype, 8L * outputs, 1);
    int64_t filled = 8 * outputs * dtype_bytes(rig->dtype);
    b->copy(b, LANE_COMPUTE, old, seed, filled);
    for (; filled < 4 * count; filled *= 2)
        b->copy(b, LANE_COMPUTE, arrays + filled, old, smaller(filled, 4 * count - filled));

    static const struct {
        enum variant variant;
        enum activation activation;
    } forms[] = {
        {PLAIN, ACTIVATION_NONE},      {BIAS, ACTIVATION_NONE},    {SCALE, ACTIVATION_NONE},
        {ACCUMULATE, ACTIVATION_NONE}, {WIDE, ACTIVATION_NONE},    {BIAS, ACTIVATION_RELU},
        {BIAS, ACTIVATION_GELU},       {PLAIN, ACTIVATION_SWIGLU}, {BIAS, ACTIVATION_GEGLU}};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        set_variant(rig, &all, forms[i].variant);
        all.activation = ACTIVATION_NONE;
        b->copy(b, LANE_COMPUTE, all.y, old, 4 * count);
        b->linear(b, &all);
        all.activation = forms[i].activation;
        if (all.activation)
            b->activate(b, &(struct activate){all.activation, rows, (int32_t)activated_width(&all),
                                              all.y, all.activated});
        struct linear few = all;
        few.y = few_y;
        few.activated = few_activated;
        check_few_rows(rig, &all, few, old, variant_names[forms[i].variant]);
    }
    rig_clear(rig);
    b->deallocate(b, arrays, PLACE_DEVICE);
}

static void check_invariance(struct rig *rig) {
    static const int shapes[][2] = {{16, 1536},   {1536, 16},    {776, 1040}, {768, 2304},
                                    {8192, 2048}, {1536, 17920}, {768, 50304}};
    if (rig->backend->kind == DEVICE_CPU)
        check_shape(rig, 400, 280, 48);
    for (size_t i = 0; rig->backend->kind == DEVICE_CUDA && i < COUNT_OF(shapes); i++)
        check_shape(rig, 3001, shapes[i][0], shapes[i][1]);
}

ON_EACH_DEVICE(linear_invariance) {
    check_each(kind, check_invariance);
}
