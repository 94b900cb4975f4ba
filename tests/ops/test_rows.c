// The operations that work row by row: lookups, norms and activations.
#include "common/base/random.h"
#include "tests/ops/rig.h"

static const struct lookup_case {
    int rows, width, table_rows;
    bool accumulate, unindexed, wide;
} lookup_cases[] = {
    {0, 8, 1, .wide = false},
    {1, 8, 1, .wide = true},
    {37, 24, 5, .accumulate = true},
    {37, 776, 37, .unindexed = true},
    {19, 2056, 19, .unindexed = true, .accumulate = true, .wide = true},
    {700, 264, 3, .wide = true},
    {700, 264, 900, .wide = false},
};

static void run_lookup(struct rig *rig, const void *parameters) {
    const struct lookup_case *c = parameters;
    struct backend *b = rig->backend;
    rig_label(rig, "%d rows of %d from %d", c->rows, c->width, c->table_rows);
    int64_t count = (int64_t)c->rows * c->width, table = (int64_t)c->table_rows * c->width;
    int32_t *index = NEW(int32_t, c->rows), *order = NEW(int32_t, c->rows);
    for (int r = 0; r < c->rows; r++)
        index[r] = (int32_t)(random_bits(2, r) % c->table_rows);
    for (int target = 0, placed = 0; target < c->table_rows; target++)
        for (int r = 0; r < c->rows; r++)
            if (index[r] == target)
                order[placed++] = r;

    enum dtype to_dtype = c->wide ? DTYPE_FP32 : rig->dtype;
    struct scatter_rows scatter = {.rows = c->rows, .width = c->width, .wide = c->wide};
    scatter.from = rig_random(rig, rig->dtype, count, 1);
    scatter.index = rig_upload(rig, index, c->rows * 4L);
    scatter.order = rig_upload(rig, order, c->rows * 4L);
    scatter.to = rig_random(rig, to_dtype, table, 1);
    b->scatter_rows(b, &scatter);
    rig_result(rig, "scattered", scatter.to, to_dtype, table, roundings(to_dtype, 2));

    for (int r = 3; r < c->rows; r += 7)
        index[r] = -1;
    struct gather_rows gather = {.rows = c->rows, .width = c->width, .accumulate = c->accumulate};
    gather.from = rig_random(rig, rig->dtype, table, 1);
    gather.index = c->unindexed ? NULL : rig_upload(rig, index, c->rows * 4L);
    gather.to =
        c->accumulate ? rig_random(rig, rig->dtype, count, 1) : rig_garbage(rig, rig->dtype, count);
    b->gather_rows(b, &gather);
    rig_result(rig, "gathered", gather.to, rig->dtype, count, EXACTLY);
    free(index);
    free(order);
}

enum {
    BIAS = 1,
    ADDEND = 2,
    BYPASS = 4,
    FROZEN = 8,
    IN_PLACE = 16,
    CROSSED = 32,
    OFF_CENTRE = 64,
    ZERO_CENTERED = 128
};

static const struct norm_case {
    enum norm_kind kind;
    int rows, width, options;
} norm_cases[] = {
    {NORM_LAYER, 0, 8, BIAS},
    {NORM_LAYER, 1, 8, BIAS},
    {NORM_RMS, 3, 24, 0},
    {NORM_LAYER, 67, 768, BIAS | ADDEND | BYPASS},
    {NORM_LAYER, 33, 136, ADDEND | IN_PLACE},
    {NORM_LAYER, 9, 2048, BIAS | OFF_CENTRE},
    {NORM_RMS, 35, 1536, ADDEND | BYPASS | IN_PLACE},
    {NORM_RMS, 5, 896, ADDEND | BYPASS | IN_PLACE | CROSSED | FROZEN},
    {NORM_LAYER, 7, 4096, BIAS | FROZEN | IN_PLACE},
    {NORM_RMS, 3, 8192, BYPASS},
    {NORM_RMS, 19, 1152, ADDEND | BYPASS | ZERO_CENTERED},
    {NORM_LAYER, 2, 12288, BIAS | ADDEND},
    {NORM_LAYER, 1500, 72, BIAS | BYPASS},
};

static void run_norm(struct rig *rig, const void *parameters) {
    const struct norm_case *c = parameters;
    struct backend *b = rig->backend;
    enum dtype dtype = rig->dtype;
    rig_label(rig, "norm %d of %d x %d, options %d", c->kind, c->rows, c->width, c->options);
    int64_t count = (int64_t)c->rows * c->width;
    bool in_place = c->options & IN_PLACE, crossed = c->options & CROSSED;

    // A mean far from zero shows a variance that was taken as a difference of two large sums.
    float *values = rig_noise(rig, DTYPE_FP32, count, 2);
    for (int64_t i = 0; i < count; i++)
        values[i] += c->options & OFF_CENTRE ? 100 : 0.5F;
    void *stored = memory_new(count, dtype_bytes(dtype));
    dtype_convert(stored, dtype, values, DTYPE_FP32, count);
    void *x = rig_upload(rig, stored, count * dtype_bytes(dtype));
    void *addend = c->options & ADDEND ? rig_random(rig, dtype, count, 1) : NULL;

    struct norm op = {c->kind, c->rows, c->width, 1e-3F, x, addend, .sum = NULL};
    op.weight = rig_random(rig, dtype, c->width, 1);
    op.zero_centered = c->options & ZERO_CENTERED;
    op.bias = c->options & BIAS ? rig_random(rig, dtype, c->width, 1) : NULL;
    if (addend)
        op.sum = !in_place ? rig_garbage(rig, dtype, count) : crossed ? addend : x;
    op.y = !in_place ? rig_garbage(rig, dtype, count) : addend && !crossed ? addend : x;
    op.statistics = op.y == x && !addend ? NULL : rig_garbage(rig, DTYPE_FP32, 2L * c->rows);
    b->norm(b, &op);
    rig_result(rig, "sum", op.sum, dtype, count, EXACTLY);
    rig_result(rig, "y", op.y, dtype, count, roundings(dtype, 2));
    rig_result(rig, "statistics", op.statistics, DTYPE_FP32, 2L * c->rows,
               roundings(DTYPE_FP32, 1));
    free(values);
    free(stored);
    if (!op.statistics)
        return;

    void *dy = rig_random(rig, dtype, count, 1);
    void *bypass = c->options & BYPASS ? rig_random(rig, dtype, count, 1) : NULL;
    struct norm_backward back = {
        c->kind,       c->rows, c->width, addend ? op.sum : x,        op.weight,
        op.statistics, dy,      bypass,   .dx = crossed ? bypass : dy};
    back.zero_centered = op.zero_centered;
    if (!in_place)
        back.dx = rig_garbage(rig, dtype, count);
    if (!(c->options & FROZEN)) {
        back.d_weight = rig_random(rig, DTYPE_FP32, c->width, 1);
        back.d_bias = op.bias ? rig_random(rig, DTYPE_FP32, c->width, 1) : NULL;
    }
    b->norm_backward(b, &back);
    rig_result(rig, "dx", back.dx, dtype, count, roundings(dtype, 2));
    rig_result(rig, "d_weight", back.d_weight, DTYPE_FP32, c->width, roundings(DTYPE_FP32, 1));
    rig_result(rig, "d_bias", back.d_bias, DTYPE_FP32, c->width, roundings(DTYPE_FP32, 1));
}

static const struct activation_case {
    enum activation kind;
    int rows, width;
    float deviation;
    bool in_place;
} activation_cases[] = {
    {ACTIVATION_GELU, 0, 8, 1, false},      {ACTIVATION_RELU, 3, 8, 1, false},
    {ACTIVATION_RELU, 21, 1032, 1, true},   {ACTIVATION_GELU, 13, 3072, 2, false},
    {ACTIVATION_GELU, 5, 40, 300, true},    {ACTIVATION_SWIGLU, 1, 8, 1, false},
    {ACTIVATION_SWIGLU, 5, 8960, 2, false}, {ACTIVATION_SWIGLU, 37, 72, 50, false},
    {ACTIVATION_GEGLU, 5, 6912, 2, false},  {ACTIVATION_GEGLU, 37, 72, 50, false},
};

static void run_activation(struct rig *rig, const void *parameters) {
    const struct activation_case *c = parameters;
    struct backend *b = rig->backend;
    enum dtype dtype = rig->dtype;
    rig_label(rig, "activation %d of %d x %d", c->kind, c->rows, c->width);
    int64_t count = (int64_t)c->rows * c->width;
    int64_t inputs = activation_is_gated(c->kind) ? 2 * count : count;
    void *x = rig_random(rig, dtype, inputs, c->deviation), *dy = rig_random(rig, dtype, count, 1);
    void *y = c->in_place && c->kind == ACTIVATION_RELU ? x : rig_garbage(rig, dtype, count);
    void *dx = c->in_place ? dy : rig_garbage(rig, dtype, inputs);
    b->activate(b, &(struct activate){c->kind, c->rows, c->width, x, y});
    b->activate_backward(b, &(struct activate_backward){c->kind, c->rows, c->width, x, dy, dx});
    rig_result(rig, "y", y, dtype, count, roundings(dtype, 2));
    rig_result(rig, "dx", dx, dtype, inputs, roundings(dtype, 2));
}

static void check_norm_invariance(struct rig *rig) {
    static const int widths[] = {72, 768, 4096}, counts[] = {1, 2, 9, 64};
    struct backend *b = rig->backend;
    int64_t rows = b->kind == DEVICE_CPU ? 70 : 2100;
    for (size_t i = 0; i < 2 * COUNT_OF(widths); i++) {
        int width = widths[i / 2];
        struct norm all = {i % 2 ? NORM_RMS : NORM_LAYER, rows, width, .epsilon = 1e-5F};
        all.x = rig_random(rig, rig->dtype, rows * width, 1);
        all.addend = rig_random(rig, rig->dtype, rows * width, 1);
        all.weight = rig_random(rig, rig->dtype, width, 1);
        all.sum = rig_garbage(rig, rig->dtype, rows * width);
        all.y = rig_garbage(rig, rig->dtype, rows * width);
        all.statistics = rig_garbage(rig, DTYPE_FP32, 2 * rows);
        b->norm(b, &all);
        for (size_t k = 0; k < COUNT_OF(counts); k++) {
            rig_label(rig, "norm %d of %d rows of %d, unfused", all.kind, counts[k], width);
            struct norm few = {all.kind, counts[k], width, all.epsilon, .weight = all.weight};
            few.x = skip_elements(all.sum, rig->dtype, 5L * width);
            few.y = rig_garbage(rig, rig->dtype, few.rows * width);
            b->norm(b, &few);
            expect_same(rig, "y", few.y, skip_elements(all.y, rig->dtype, 5L * width),
                        few.rows * width * dtype_bytes(rig->dtype));
        }
        rig_clear(rig);
    }
}

// Transposes runs that are whole packs, and runs that are not.
static void check_strided_copy(struct rig *rig) {
    const int64_t rows = 37, shares = 3;
    for (int64_t bytes = 6; bytes < 1000; bytes *= 8) {
        rig_label(rig, "runs of %d bytes", (int)bytes);
        int64_t all = rows * shares * bytes;
        char *from = rig_noise(rig, DTYPE_BF16, all / 2, 1), *expected = NEW(char, all);
        for (int64_t i = 0; i < all; i++)
            expected[i] =
                from[(i / bytes % shares * rows + i / bytes / shares) * bytes + i % bytes];
        struct copy_strided op = {bytes,
                                  {rows, shares},
                                  rig_upload(rig, from, all),
                                  {bytes, rows * bytes},
                                  rig_garbage(rig, DTYPE_BF16, all / 2),
                                  {shares * bytes, bytes}};
        rig->backend->copy_strided(rig->backend, &op);
        expect_same(rig, "the copy", op.to, rig_upload(rig, expected, all), all);
        rig_clear(rig);
        free(from);
        free(expected);
    }
}

ON_EACH_DEVICE(strided_copy) {
    check_each(kind, check_strided_copy);
}

ON_EACH_DEVICE(rows) {
    check_cases(kind, CASES(run_lookup, lookup_cases));
    check_cases(kind, CASES(run_norm, norm_cases));
    check_cases(kind, CASES(run_activation, activation_cases));
    check_each(kind, check_norm_invariance);
}
