// NF4: the nearest level, the way back, and products that dequantise as they go.
#include <math.h>

#include "tests/ops/rig.h"

static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;

// The scales are aligned no better than the contract promises.
static struct nf4 quantized(struct rig *rig, const float *values, int64_t count) {
    struct nf4 nf4 = {rig_garbage(rig, DTYPE_FP32, count / 8),
                      (float *)rig_garbage(rig, DTYPE_FP32, count / NF4_BLOCK + 1) + 1};
    rig->backend->quantize(rig->backend, &(struct quantize){count, values, nf4});
    return nf4;
}

static void *dequantized(struct rig *rig, struct nf4 nf4, int64_t count) {
    void *values = rig_garbage(rig, rig->dtype, count);
    rig->backend->dequantize(rig->backend, &(struct dequantize){count, nf4, values});
    return values;
}

static void expect_values(struct rig *rig, const float *given, const float *expected,
                          int64_t count) {
    int64_t bytes = count * dtype_bytes(rig->dtype);
    char *rounded = NEW(char, bytes);
    dtype_convert(rounded, rig->dtype, expected, DTYPE_FP32, count);
    struct nf4 nf4 = quantized(rig, rig_upload(rig, given, 4 * count), count);
    expect_same(rig, "the values", dequantized(rig, nf4, count), rig_upload(rig, rounded, bytes),
                bytes);
    free(rounded);
}

static void check_round_trip(struct rig *rig) {
    enum { BLOCKS = 300, COUNT = BLOCKS * NF4_BLOCK };
    rig_label(rig, "noise, and a block of zeros");
    float *values = rig_noise(rig, DTYPE_FP32, COUNT, 0.02F), *nearest = NEW(float, COUNT);
    memset(values, 0, NF4_BLOCK * sizeof *values);
    for (int64_t start = NF4_BLOCK; start < COUNT; start += NF4_BLOCK) {
        float scale = 0;
        for (int64_t i = start; i < start + NF4_BLOCK; i++)
            scale = fmaxf(scale, fabsf(values[i]));
        for (int64_t i = start; i < start + NF4_BLOCK; i++)
            for (int code = 0; code < NF4_LEVEL_COUNT; code++)
                if (fabsf(levels[code] * scale - values[i]) < fabsf(nearest[i] - values[i]))
                    nearest[i] = levels[code] * scale;
    }
    expect_values(rig, values, nearest, COUNT);

    rig_label(rig, "values that were NF4, with scales of either sign");
    for (int64_t i = NF4_BLOCK; i < COUNT; i++)
        nearest[i] *= i / NF4_BLOCK % 2 ? -1 : 1;
    expect_values(rig, nearest, nearest, COUNT);
    free(values);
    free(nearest);
}

ON_EACH_DEVICE(nf4_round_trip) {
    check_each(kind, check_round_trip);
}

struct product_case {
    int inputs, outputs;
    enum activation activation;
    bool bias;
    int rank;
};

static void check_product(struct rig *rig, const struct product_case *c, struct nf4 nf4,
                          int64_t rows) {
    rig_label(rig, "%d rows, %d to %d, activation %d, rank %d", (int)rows, c->inputs, c->outputs,
              c->activation, c->rank);
    enum dtype dtype = rig->dtype;
    int64_t count = (int64_t)c->outputs * c->inputs, bytes = rows * c->outputs * dtype_bytes(dtype);
    struct linear_adapters adapters = {1, c->rank, 2, {{.outputs = c->outputs}}, NULL, NULL};
    adapters.items[0].a = rig_random(rig, dtype, (int64_t)c->rank * c->inputs, 0.05F);
    adapters.items[0].b = rig_random(rig, dtype, (int64_t)c->outputs * c->rank, 0.05F);
    adapters.low_rank = rig_garbage(rig, dtype, rows * c->rank);
    struct linear plain = {.rows = rows,
                           .inputs = c->inputs,
                           .outputs = c->outputs,
                           .x = rig_random(rig, dtype, rows * c->inputs, 1),
                           .weight = dequantized(rig, nf4, count),
                           .bias = c->bias ? rig_random(rig, dtype, c->outputs, 1) : NULL,
                           .scale = 1,
                           .y_stride = c->outputs,
                           .activation = c->activation,
                           .adapters = c->rank ? &adapters : NULL};
    struct linear direct = plain;
    direct.quantized = nf4;
    direct.weight = rig_garbage(rig, dtype, count);
    for (struct linear *op = &plain; op; op = op == &plain ? &direct : NULL) {
        op->y = rig_garbage(rig, dtype, rows * c->outputs);
        op->activated = rig_garbage(rig, dtype, rows * c->outputs);
        rig->backend->linear(rig->backend, op);
    }
    expect_same(rig, "y", direct.y, plain.y, bytes);
    expect_same(rig, "activated", direct.activated, plain.activated, bytes);
}

static void check_products(struct rig *rig) {
    static const struct product_case cases[] = {
        {64, 8, ACTIVATION_NONE, false, 0},      {192, 104, ACTIVATION_GELU, true, 0},
        {320, 80, ACTIVATION_SWIGLU, true, 8},   {1344, 208, ACTIVATION_SWIGLU, false, 0},
        {2624, 2056, ACTIVATION_NONE, true, 16}, {320, 9224, ACTIVATION_NONE, true, 0},
        {64, 26384, ACTIVATION_SWIGLU, true, 0},
    };
    static const int rows[] = {1, 8, 9, 32, 47, 64, 65};
    size_t count = COUNT_OF(cases) - (rig->backend->kind == DEVICE_CPU ? 4 : 0);
    for (const struct product_case *c = cases; c < cases + count; c++) {
        int64_t values = (int64_t)c->outputs * c->inputs;
        struct nf4 nf4 = quantized(rig, rig_random(rig, DTYPE_FP32, values, 0.05F), values);
        for (size_t i = 0; i < COUNT_OF(rows); i++)
            check_product(rig, c, nf4, rows[i]);
        rig_clear(rig);
    }
}

ON_EACH_DEVICE(nf4_products_have_the_bits_of_the_dequantized_matrix) {
    check_each(kind, check_products);
}
