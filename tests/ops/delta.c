// Shares no arithmetic with any back end.
#include "tests/ops/delta.h"

#include <math.h>

int64_t delta_input_count(const struct delta *call, enum delta_input input) {
    struct delta_columns columns = delta_columns_of(call->shape);
    const int64_t counts[DELTA_INPUTS] = {call->rows * columns.width,
                                          (int64_t)columns.z * DELTA_TAPS, columns.a - columns.b,
                                          columns.a - columns.b, call->shape.value_size};
    return counts[input];
}

const void *delta_input_of(const struct delta *call, enum delta_input input) {
    const void *arrays[DELTA_INPUTS] = {call->projected, call->taps, call->log_rates,
                                        call->step_biases, call->norm};
    return arrays[input];
}

struct delta delta_with_weights(struct rig *rig, struct delta_shape shape) {
    static const float log_rates[] = {-5, -1.5F, -3, 1, -7};
    struct delta call = {.shape = shape, .epsilon = 1e-3F};
    int64_t heads = delta_input_count(&call, LOG_RATES);
    char *stored = NEW(char, heads *dtype_bytes(rig->dtype));
    for (int64_t head = 0; head < heads; head++)
        dtype_convert(skip_elements(stored, rig->dtype, head), rig->dtype,
                      &log_rates[head % COUNT_OF(log_rates)], DTYPE_FP32, 1);
    call.log_rates = rig_upload(rig, stored, heads * dtype_bytes(rig->dtype));
    free(stored);
    call.taps = rig_random(rig, rig->dtype, delta_input_count(&call, TAPS), 0.5F);
    call.step_biases = rig_random(rig, rig->dtype, heads, 0.5F);
    // Weights of one size: a far larger one would magnify its column's error beyond the others'.
    float *signs = rig_noise(rig, DTYPE_FP32, shape.value_size, 1);
    for (int i = 0; i < shape.value_size; i++)
        signs[i] = copysignf(1, signs[i]) + signs[i] / 16;
    char *norm = NEW(char, shape.value_size *dtype_bytes(rig->dtype));
    dtype_convert(norm, rig->dtype, signs, DTYPE_FP32, shape.value_size);
    call.norm = rig_upload(rig, norm, shape.value_size * dtype_bytes(rig->dtype));
    free(signs);
    free(norm);
    return call;
}

void delta_set_segments(struct rig *rig, struct delta *call, const struct segment *segments,
                        int32_t count) {
    call->rows = count ? segments[count - 1].start + segments[count - 1].length : 0;
    call->segments = rig_upload(rig, segments, count * (int64_t)sizeof *segments);
    call->host_segments = segments;
    call->segment_count = count;
    call->y =
        rig_garbage(rig, rig->dtype, call->rows * call->shape.value_heads * call->shape.value_size);
    struct delta_scratch scratch =
        delta_scratch_of(call->shape, call->rows, dtype_bytes(rig->dtype));
    call->scratch = rig_garbage(rig, DTYPE_FP32, scratch.forward_bytes / 4);
}

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

struct sequence {
    const struct delta *call;
    double *const *inputs;
    struct segment segment;
};

static int64_t row_at(const struct sequence *sequence, int32_t position) {
    struct segment segment = sequence->segment;
    return position < segment.past ? segment.source + position
                                   : segment.start + position - segment.past;
}

static void mix(const struct sequence *sequence, int32_t position, int32_t first, int32_t size,
                bool unit_length, double *x) {
    int32_t width = delta_columns_of(sequence->call->shape).width;
    double squares = 1e-6;
    for (int32_t i = 0; i < size; i++) {
        double sum = 0;
        for (int32_t tap = 0, at = position - 3; tap < 4; tap++, at++)
            if (at >= 0)
                sum += sequence->inputs[TAPS][(first + i) * 4 + tap] *
                       sequence->inputs[PROJECTED][row_at(sequence, at) * width + first + i];
        x[i] = sum * logistic(sum);
        squares += x[i] * x[i];
    }
    for (int32_t i = 0; unit_length && i < size; i++)
        x[i] /= sqrt(squares);
}

static void run_head(const struct sequence *sequence, int32_t head, double *y) {
    struct delta_shape shape = sequence->call->shape;
    struct delta_columns columns = delta_columns_of(shape);
    double *const *inputs = sequence->inputs;
    int32_t keys = shape.key_size, values = shape.value_size;
    int32_t query = head / (shape.value_heads / shape.key_heads) * keys;
    double *state = NEW(double, (int64_t)values *keys);
    for (int32_t at = 0; at < sequence->segment.past + sequence->segment.length; at++) {
        double q[MAX_DELTA_SIZE], k[MAX_DELTA_SIZE], v[MAX_DELTA_SIZE], o[MAX_DELTA_SIZE] = {0};
        mix(sequence, at, query, keys, true, q);
        mix(sequence, at, columns.keys + query, keys, true, k);
        mix(sequence, at, columns.values + head * values, values, false, v);
        const double *row = inputs[PROJECTED] + row_at(sequence, at) * columns.width;
        double softplus = log1p(exp(row[columns.a + head] + inputs[STEP_BIASES][head]));
        double decay = exp(-exp(inputs[LOG_RATES][head]) * softplus), squares = 0;
        double beta = logistic(row[columns.b + head]);
        for (int32_t j = 0; j < values; j++) {
            double *s = state + (int64_t)j * keys, error = v[j];
            for (int32_t i = 0; i < keys; i++)
                error -= decay * s[i] * k[i];
            for (int32_t i = 0; i < keys; i++) {
                s[i] = decay * s[i] + k[i] * beta * error;
                o[j] += s[i] * q[i];
            }
            o[j] /= sqrt(keys);
            squares += o[j] * o[j];
        }
        for (int32_t j = 0; at >= sequence->segment.past && j < values; j++) {
            double z = row[columns.z + head * values + j];
            y[(row_at(sequence, at) * shape.value_heads + head) * values + j] =
                o[j] / sqrt(squares / values + sequence->call->epsilon) * inputs[NORM][j] * z *
                logistic(z);
        }
    }
    free(state);
}

double *delta_definition(const struct delta *call, double *const inputs[DELTA_INPUTS]) {
    double *y = NEW(double, call->rows * call->shape.value_heads * call->shape.value_size);
    for (int32_t i = 0; i < call->segment_count; i++)
        for (int32_t head = 0; head < call->shape.value_heads; head++)
            run_head(&(struct sequence){call, inputs, call->host_segments[i]}, head, y);
    return y;
}
