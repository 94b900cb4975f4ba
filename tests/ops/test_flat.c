// The operations on flat arrays, and a back end's own memory.
#include <math.h>

#include "tests/ops/rig.h"

static const int64_t counts[] = {0, 8, 1032, 140008};

static void run_adamw(struct rig *rig, int64_t count) {
    struct backend *b = rig->backend;
    struct adamw op = {.count = count,
                       .gradient_scale = 0.25F,
                       .learning_rate = 0.1F,
                       .beta1 = 0.9F,
                       .beta2 = 0.95F,
                       .epsilon = 1e-3F,
                       .weight_decay = 0.1F};
    op.master = rig_random(rig, DTYPE_FP32, count, 1);
    op.first = rig_garbage(rig, DTYPE_FP32, count);
    op.second = rig_garbage(rig, DTYPE_FP32, count);
    op.weights = rig->dtype == DTYPE_FP32 ? op.master : rig_garbage(rig, rig->dtype, count);
    b->zero(b, op.first, count * 4);
    b->zero(b, op.second, count * 4);
    for (int step = 1; step <= 2; step++) {
        op.gradient = rig_random(rig, DTYPE_FP32, count, 1);
        op.correction1 = 1 - powf(op.beta1, (float)step);
        op.correction2 = 1 - powf(op.beta2, (float)step);
        b->adamw(b, &op);
    }
    rig_result(rig, "first", op.first, DTYPE_FP32, count, 1e-6);
    rig_result(rig, "second", op.second, DTYPE_FP32, count, 1e-6);
    rig_result(rig, "master", op.master, DTYPE_FP32, count, 1e-6);
    rig_result(rig, "weights", op.weights, rig->dtype, count, roundings(rig->dtype, 2));
}

static void run_flat(struct rig *rig, const void *parameters) {
    int64_t count = *(const int64_t *)parameters;
    struct backend *b = rig->backend;
    rig_label(rig, "%lld elements", (long long)count);
    run_adamw(rig, count);

    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        void *to = rig_garbage(rig, dtype, count);
        b->fill_random(b, &(struct fill_random){count, to, dtype, .key = 7, .first = 5 * GIB + 8,
                                                .scale = 0.02F, .uniform = dtype != rig->dtype});
        rig_result(rig, "noise", to, dtype, count, EXACTLY);
        // The second range reaches fp16's subnormals, and the third its infinity.
        static const float deviations[DTYPE_COUNT] = {1, 1e-5F, 4e4F};
        for (enum dtype from = 0; from < DTYPE_COUNT; from++) {
            b->convert(b, to, dtype, rig_random(rig, from, count, deviations[rig->dtype]), from,
                       count);
            rig_result(rig, "converted", to, dtype, count, EXACTLY);
        }
    }

    float *mixed = rig_random(rig, DTYPE_FP32, count, 1);
    b->blend(b, mixed, 0.75F, rig_random(rig, DTYPE_FP32, count, 1), -2, count);
    rig_result(rig, "blend", mixed, DTYPE_FP32, count, 1e-6);

    // These squares are too large for fp32.
    double *total = rig_upload(rig, &(double){3e50}, sizeof(double));
    b->sum_squares(b, total, rig_random(rig, DTYPE_FP32, count, 1e25F), count);
    double *sum = rig_download(rig, total, sizeof(double));
    rig_result(rig, "sum of squares", rig_upload(rig, &(float){(float)(*sum / 1e50)}, 4),
               DTYPE_FP32, 1, 1e-6);
    free(sum);
}

static void check_values_that_are_not_finite(struct rig *rig) {
    struct backend *b = rig->backend;
    rig_label(rig, "values that are not finite");
    for (int i = 0; i < 2; i++) {
        float *values = rig_upload(rig, (float[8]){1, i ? NAN : -INFINITY}, 32);
        double *total = rig_upload(rig, &(double){0}, sizeof(double));
        void *narrow = rig_garbage(rig, rig->dtype, 8);
        b->sum_squares(b, total, values, 8);
        b->convert(b, narrow, rig->dtype, values, DTYPE_FP32, 8);
        double *sum = rig_download(rig, total, sizeof(double));
        float *converted = rig_floats(rig, narrow, rig->dtype, 8);
        cr_expect(!isfinite(*sum), "%s: the sum is %g", rig->label, *sum);
        cr_expect(i ? isnan(converted[1]) : converted[1] == -INFINITY, "%s", rig->label);
        free(sum);
        free(converted);
    }
}

// Host memory is filled by one lane, and read by the other after an event.
static void check_memory(struct rig *rig) {
    struct backend *b = rig->backend;
    struct error error;
    rig_label(rig, "memory");
    const int64_t bytes = 3 * MIB + 32;
    void *host = b->allocate(b, bytes, PLACE_HOST, &error);
    assert_ok(host);
    void *source = rig_random(rig, DTYPE_FP32, bytes / 4, 1);
    void *target = rig_garbage(rig, DTYPE_FP32, bytes / 4);
    b->convert(b, host, DTYPE_FP32, source, DTYPE_FP32, bytes / 4);
    b->record(b, LANE_COMPUTE, BACKEND_EVENTS - 1);
    b->await(b, LANE_TRANSFER, BACKEND_EVENTS - 1);
    b->copy(b, LANE_TRANSFER, target, host, bytes);
    assert_ok(b->finish(b, &error));
    expect_same(rig, "the copy", target, source, bytes);

    void *downloaded = memory_new(bytes, 1);
    assert_ok(b->download(b, downloaded, source, bytes, &error));
    cr_expect(memcmp(downloaded, host, bytes) == 0, "%s: the download differs", rig->label);
    free(downloaded);
    b->deallocate(b, host, PLACE_HOST);

    cr_expect(!b->allocate(b, GIB * MIB, PLACE_DEVICE, &error), "%s: a PiB was granted",
              rig->label);
    assert_ok(b->finish(b, &error)); // a refusal does not spoil the device
}

static void check_edges(struct rig *rig) {
    check_values_that_are_not_finite(rig);
    check_memory(rig);
}

ON_EACH_DEVICE(flat) {
    check_cases(kind, CASES(run_flat, counts));
    check_each(kind, check_edges);
}
