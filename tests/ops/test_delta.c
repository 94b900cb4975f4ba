// Gated DeltaNet without states: against its definition, and the GPU against the CPU.
#include <math.h>

#include "tests/ops/delta.h"

// A segment's `past` and `length`. The list ends at a length of 0.
struct span {
    int32_t past, length;
};

struct delta_case {
    struct delta_shape shape;
    struct span spans[10];
    int32_t repeats; // of the last span
};

// Lengths round the edges of chunks and pages; forks inside a segment, at its end and twice at one
// place, some shorter than the convolution; and more forks than the GPU takes at once.
static const struct delta_case cases[] = {
    {{3, 3, 16, 16}, {{0, 1}, {0, 2}, {0, 15}, {0, 16}, {0, 17}, {0, 3}, {0, 65}}, 0},
    {{2, 4, 32, 16},
     {{0, 5}, {0, 128}, {64, 1}, {128, 19}, {64, 70}, {128, 2}, {0, 66}, {64, 16}},
     0},
    {{1, 5, 16, 48}, {{0, 70}, {64, 33}}, 0},
    {{1, 2, 128, 128}, {{0, 83}, {64, 21}}, 0},
    {{1, 1, 16, 16}, {{0, 0}}, 0},
    {{16, 32, 128, 128}, {{0, 300}, {256, 40}, {128, 3}}, 35},
};
enum { SMALL_CASES = 4 };

struct trial {
    struct delta_backward call;
    void *gradients[DELTA_INPUTS];
    ARRAY(struct segment) segments;
};

static int64_t output_count(const struct delta *call) {
    return call->rows * call->shape.value_heads * call->shape.value_size;
}

static enum dtype gradient_dtype(const struct rig *rig, enum delta_input input) {
    return input == PROJECTED ? rig->dtype : DTYPE_FP32;
}

// The weights' gradients start as noise of the given deviation.
static struct trial run(struct rig *rig, const struct delta_case *c, float deviation) {
    struct trial trial = {0};
    int32_t rows = 0, leader = 0;
    for (const struct span *span = c->spans; span->length; span++)
        for (int32_t i = 0; i <= (span[1].length ? 0 : c->repeats); i++, rows += span->length) {
            leader = span->past ? leader : rows;
            ARRAY_PUSH(&trial.segments, (struct segment){rows, span->length, span->past, leader});
        }
    rig_label(rig, "%d:%d heads of %d x %d, %d rows", c->shape.key_heads, c->shape.value_heads,
              c->shape.key_size, c->shape.value_size, rows);
    struct delta call = delta_with_weights(rig, c->shape);
    delta_set_segments(rig, &call, trial.segments.items, (int32_t)trial.segments.count);
    call.projected = rig_random(rig, rig->dtype, delta_input_count(&call, PROJECTED), 1);
    rig->backend->delta(rig->backend, &call);

    void **d = trial.gradients;
    d[PROJECTED] = rig_garbage(rig, rig->dtype, delta_input_count(&call, PROJECTED));
    for (enum delta_input input = TAPS; input < DELTA_INPUTS; input++)
        d[input] = rig_random(rig, DTYPE_FP32, delta_input_count(&call, input), deviation);
    int64_t bytes = delta_scratch_of(c->shape, rows, dtype_bytes(rig->dtype)).backward_bytes;
    call.scratch = rig_garbage(rig, DTYPE_FP32, bytes / 4);
    trial.call =
        (struct delta_backward){call,         rig_random(rig, rig->dtype, output_count(&call), 1),
                                d[PROJECTED], d[TAPS],
                                d[LOG_RATES], d[STEP_BIASES],
                                d[NORM]};
    rig->backend->delta_backward(rig->backend, &trial.call);
    return trial;
}

static double *doubles(struct rig *rig, const void *from, enum dtype dtype, int64_t count) {
    float *narrow = rig_floats(rig, from, dtype, count);
    double *wide = NEW(double, count);
    for (int64_t i = 0; i < count; i++)
        wide[i] = narrow[i];
    free(narrow);
    return wide;
}

// A trial's inputs and its definition's y, on the host.
struct expectation {
    const struct delta *call;
    double *inputs[DELTA_INPUTS], *y, *dy;
};

static void expect_outputs(struct rig *rig, const struct expectation *expected) {
    const struct delta *call = expected->call;
    double *y = doubles(rig, call->y, rig->dtype, output_count(call));
    int64_t width = output_count(call) / call->rows, wrong = 0, first = 0;
    double all_squares = 0;
    for (int64_t i = 0; i < output_count(call); i++)
        all_squares += expected->y[i] * expected->y[i];
    for (int64_t row = call->rows - 1; row >= 0; row--) {
        double errors = 0, squares = all_squares / (double)call->rows;
        for (int64_t i = row * width; i < (row + 1) * width; i++) {
            errors += (y[i] - expected->y[i]) * (y[i] - expected->y[i]);
            squares += expected->y[i] * expected->y[i];
        }
        if (!(sqrt(errors / squares) <= roundings(rig->dtype, 4)))
            wrong++, first = row;
    }
    cr_expect(wrong == 0, "%s: %lld rows of y are wrong, from row %lld", rig->label,
              (long long)wrong, (long long)first);
    free(y);
}

// Some columns of an input, which has rows of `width`.
struct window {
    const char *name;
    enum delta_input input;
    int64_t first, end, width;
};

// Moves the window along its own gradient, and then along noise. Either way the loss y.dy of the
// definition must change as the gradient says, to within a part of what its terms come to.
static void expect_slope(struct rig *rig, const struct trial *trial,
                         const struct expectation *expected, struct window window, bool at_random) {
    const double step = 1e-7;
    int64_t count = delta_input_count(expected->call, window.input);
    double *gradient =
        doubles(rig, trial->gradients[window.input], gradient_dtype(rig, window.input), count);
    float *noise = rig_noise(rig, DTYPE_FP32, count, 1);
    double *inputs[DELTA_INPUTS], predicted = 0, squares = 0;
    memcpy(inputs, expected->inputs, sizeof inputs);
    double *moved = memory_copy(inputs[window.input], count * sizeof *moved);
    inputs[window.input] = moved;
    for (int64_t i = 0; i < count; i++) {
        if (i % window.width < window.first || i % window.width >= window.end)
            continue;
        double direction = at_random ? noise[i] : copysign(1, gradient[i]);
        moved[i] += step * direction;
        predicted += gradient[i] * direction;
        squares += gradient[i] * gradient[i];
    }
    double *y = delta_definition(expected->call, inputs), slope = 0, term_squares = 0;
    for (int64_t i = 0; i < output_count(expected->call); i++) {
        double term = (y[i] - expected->y[i]) / step * expected->dy[i];
        slope += term;
        term_squares += term * term;
    }
    double size = fabs(slope) / 4 + sqrt(squares) + sqrt(term_squares);
    cr_expect(fabs(predicted - slope) <= roundings(rig->dtype, 4) * size,
              "%s: the gradient of %s gives a slope of %.7g, and the definition %.7g", rig->label,
              window.name, predicted, slope);
    free(gradient);
    free(noise);
    free(moved);
    free(y);
}

static void check_definition(struct rig *rig) {
    for (const struct delta_case *c = cases; c < cases + SMALL_CASES; c++) {
        struct trial trial = run(rig, c, 0);
        const struct delta *call = &trial.call.forward;
        struct expectation expected = {
            .call = call, .dy = doubles(rig, trial.call.dy, rig->dtype, output_count(call))};
        for (enum delta_input input = 0; input < DELTA_INPUTS; input++)
            expected.inputs[input] = doubles(rig, delta_input_of(call, input), rig->dtype,
                                             delta_input_count(call, input));
        expected.y = delta_definition(call, expected.inputs);
        expect_outputs(rig, &expected);

        struct delta_columns at = delta_columns_of(c->shape);
        const struct window windows[] = {{"q", PROJECTED, 0, at.keys, at.width},
                                         {"k", PROJECTED, at.keys, at.values, at.width},
                                         {"v", PROJECTED, at.values, at.z, at.width},
                                         {"z", PROJECTED, at.z, at.b, at.width},
                                         {"b", PROJECTED, at.b, at.a, at.width},
                                         {"a", PROJECTED, at.a, at.width, at.width},
                                         {"taps", TAPS, 0, 1, 1},
                                         {"log_rates", LOG_RATES, 0, 1, 1},
                                         {"step_biases", STEP_BIASES, 0, 1, 1},
                                         {"norm", NORM, 0, 1, 1}};
        for (size_t i = 0; i < 2 * COUNT_OF(windows); i++)
            expect_slope(rig, &trial, &expected, windows[i / 2], i % 2);
        for (enum delta_input input = 0; input < DELTA_INPUTS; input++)
            free(expected.inputs[input]);
        free(expected.y);
        free(expected.dy);
        ARRAY_FREE(&trial.segments);
        rig_clear(rig);
    }
}

ON_EACH_DEVICE(delta_follows_the_recurrence) {
    check_each(kind, check_definition);
}

static void run_case(struct rig *rig, const void *parameters) {
    static const char *const names[DELTA_INPUTS] = {"d_projected", "d_taps", "d_log_rates",
                                                    "d_step_biases", "d_norm"};
    struct trial trial = run(rig, parameters, 1);
    const struct delta *call = &trial.call.forward;
    rig_result(rig, "y", call->y, rig->dtype, output_count(call), roundings(rig->dtype, 12));
    for (enum delta_input input = 0; input < DELTA_INPUTS; input++)
        rig_result(rig, names[input], trial.gradients[input], gradient_dtype(rig, input),
                   delta_input_count(call, input), roundings(rig->dtype, 24));
    ARRAY_FREE(&trial.segments);
}

Test(cuda, delta) {
    require_device(DEVICE_CUDA);
    check_cases(DEVICE_CUDA, CASES(run_case, cases));
}
