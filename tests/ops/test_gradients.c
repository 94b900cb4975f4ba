// The CPU's backward passes against finite differences of its forward passes, in fp32. This is the
// check that the calculus is right, which the definitions' own backward passes take for granted.
#include <math.h>

#include "tests/ops/attention.h"

// A forward pass, whose loss is y . dy.
struct function {
    void (*run)(struct backend *, const void *op);
    const void *op;
    const float *y, *dy;
    int64_t outputs;
};

static double loss(struct rig *rig, const struct function *f) {
    f->run(rig->backend, f->op);
    double sum = 0;
    for (int64_t i = 0; i < f->outputs; i++)
        sum += (double)f->y[i] * f->dy[i];
    return sum;
}

// Tries about forty elements of `input`.
static void check_slopes(struct rig *rig, const struct function *f, const char *name,
                         const void *input, const float *gradient, int64_t count) {
    const float h = 0x1p-7F;
    float *x = (float *)input;
    for (int64_t i = 0; i < count; i += count / 40 | 1) {
        float before = x[i];
        x[i] = before + h;
        double above = loss(rig, f);
        x[i] = before - h;
        double slope = (above - loss(rig, f)) / (2 * h);
        x[i] = before;
        cr_expect(fabs(slope - gradient[i]) < 2e-3 * (1 + fabs(slope)),
                  "%s[%lld]: the gradient is %g, and the slope %g", name, (long long)i, gradient[i],
                  slope);
    }
}

static struct rig *open_fp32(void) {
    struct error error;
    struct backend *backend = backend_open(&(struct backend_options){0}, &error);
    assert_ok(backend);
    return rig_open(backend, "CPU");
}

static float *noise(struct rig *rig, int64_t count) {
    return rig_random(rig, DTYPE_FP32, count, 1);
}

static float *zeros(struct rig *rig, int64_t count) {
    return rig_random(rig, DTYPE_FP32, count, 0);
}

static void run_norm(struct backend *backend, const void *op) {
    backend->norm(backend, op);
}

Test(cpu, norm_gradients) {
    enum { ROWS = 3, WIDTH = 24, COUNT = ROWS * WIDTH };
    struct rig *rig = open_fp32();
    for (enum norm_kind kind = NORM_LAYER; kind <= NORM_RMS; kind++) {
        struct norm op = {kind, ROWS, WIDTH, 0.1F, .x = noise(rig, COUNT), .y = zeros(rig, COUNT)};
        op.weight = noise(rig, WIDTH);
        op.bias = noise(rig, WIDTH);
        op.statistics = zeros(rig, 2L * ROWS);
        struct norm_backward back = {
            kind, ROWS, WIDTH, op.x, op.weight, op.statistics, .dy = noise(rig, COUNT)};
        back.dx = zeros(rig, COUNT);
        back.d_weight = zeros(rig, WIDTH);
        back.d_bias = zeros(rig, WIDTH);
        struct function f = {run_norm, &op, op.y, back.dy, COUNT};
        loss(rig, &f);
        rig->backend->norm_backward(rig->backend, &back);
        check_slopes(rig, &f, "x", op.x, back.dx, COUNT);
        check_slopes(rig, &f, "weight", op.weight, back.d_weight, WIDTH);
        check_slopes(rig, &f, "bias", op.bias, back.d_bias, WIDTH);
    }
    rig_close(rig);
}

// Attention overwrites its input, so each run starts from a copy.
struct attention_run {
    struct attention op;
    const float *qkv;
};

static void run_attention(struct backend *backend, const void *argument) {
    const struct attention_run *run = argument;
    memcpy(run->op.qkv, run->qkv, run->op.rows * qkv_width(&run->op) * sizeof(float));
    backend->attention(backend, &run->op);
}

static void check_attention_gradients(struct attention_shape shape) {
    struct rig *rig = open_fp32();
    struct segment segments[] = {{.length = 70}, {.length = 20, .past = 64}, {.length = 3}, {0}};
    struct attention op = attention_model(rig, shape, 84);
    int64_t q_weights = norm_width(&op, op.heads), k_weights = norm_width(&op, op.kv_heads);
    attention_set_rows(rig, &op, segments);
    int64_t inputs = op.rows * qkv_width(&op), outputs = op.rows * y_width(&op);
    op.qkv = zeros(rig, inputs);
    op.unnormed = zeros(rig, inputs);
    op.log_sums = zeros(rig, op.rows * op.heads);
    struct attention_run run = {op, noise(rig, inputs)};
    struct attention_backward back = {op, .dy = noise(rig, outputs)};
    back.d_qkv = zeros(rig, inputs);
    back.d_q_norm = zeros(rig, q_weights);
    back.d_k_norm = zeros(rig, k_weights);
    back.scratch = zeros(rig, 2 * outputs);
    struct function f = {run_attention, &run, op.y, back.dy, outputs};
    loss(rig, &f);
    rig->backend->attention_backward(rig->backend, &back);
    check_slopes(rig, &f, "qkv", run.qkv, back.d_qkv, inputs);
    check_slopes(rig, &f, "q_norm", op.q_norm, back.d_q_norm, q_weights);
    check_slopes(rig, &f, "k_norm", op.k_norm, back.d_k_norm, k_weights);
    rig_close(rig);
}

Test(cpu, attention_gradients) {
    int usual = ALIBI | ROTARY | HEAD_NORM;
    int others = ACROSS_HEADS | NORM_OFFSET | OWN_SCALE | QUERY_GROWTH | GATED;
    check_attention_gradients((struct attention_shape){4, 2, 16, 40, usual});
    check_attention_gradients((struct attention_shape){4, 2, 16, 40, usual | others | LESS_A_HALF});
}

static void run_score(struct backend *backend, const void *op) {
    backend->score_tokens(backend, op);
}

Test(cpu, score_gradients) {
    struct rig *rig = open_fp32();
    float score[3], d_logits[16];
    struct score_tokens op = {
        {1, 13, 16, noise(rig, 16), 1.5F, NULL}, &(int32_t){4}, (void *)score};
    struct function f = {run_score, &op, score, (float[]){0.7F, -2}, 2};
    loss(rig, &f);
    rig->backend->score_tokens_backward(
        rig->backend,
        &(struct score_tokens_backward){op, &(struct token_slope){0.7F, -2}, d_logits});
    check_slopes(rig, &f, "logits", op.distribution.logits, d_logits, 16);
    rig_close(rig);
}
