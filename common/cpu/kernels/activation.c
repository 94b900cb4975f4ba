// The activations of the feed-forward block. Both smooth ones are x * sigmoid(u): for SiLU u = x,
// and for GELU, since (1 + tanh(v)) / 2 = sigmoid(2 v), u = 2 sqrt(2 / pi) (x + 0.044715 x^3).
#include "common/cpu/kernels/kernels.h"

#define GELU_LINEAR 1.5957691216F
#define GELU_CUBIC (GELU_LINEAR * 0.044715F)

INLINE floats gelu_gate(floats x) {
    return sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
}

// The derivative of x * s, where s = sigmoid(u) and `du` is the derivative of u.
INLINE floats gated_slope(floats x, floats s, floats du) {
    return s + x * s * (1.0F - s) * du;
}

INLINE floats gelu_slope(floats x) {
    return gated_slope(x, gelu_gate(x), GELU_LINEAR + 3 * GELU_CUBIC * x * x);
}

static void activate_task(const struct task *task) {
    const struct activate op = *(const struct activate *)task->arguments;
    const enum dtype dtype = task->dtype;
    int64_t x_width = activation_is_gated(op.kind) ? 2 * op.width : op.width;
    for (int64_t row = task->first; row < task->end; row++) {
        for (int i = 0; i < op.width; i += LANES) {
            int64_t at = row * x_width + i;
            floats x = load(op.x, dtype, at), y = x;
            if (op.kind == ACTIVATION_RELU)
                y = choose(x <= 0.0F, splat(0), x);
            else if (op.kind == ACTIVATION_GELU)
                y = x * gelu_gate(x);
            else if (op.kind == ACTIVATION_SWIGLU)
                y = x * sigmoid(x) * load(op.x, dtype, at + op.width);
            else if (op.kind == ACTIVATION_GEGLU)
                y = x * gelu_gate(x) * load(op.x, dtype, at + op.width);
            store(op.y, dtype, row * op.width + i, y);
        }
    }
}

static void activate(struct backend *backend, const struct activate *op) {
    for_rows(backend, activate_task, op, op->rows, op->width);
}

static void activate_backward_task(const struct task *task) {
    const struct activate_backward op = *(const struct activate_backward *)task->arguments;
    const enum dtype dtype = task->dtype;
    int64_t x_width = activation_is_gated(op.kind) ? 2 * op.width : op.width;
    for (int64_t row = task->first; row < task->end; row++) {
        for (int i = 0; i < op.width; i += LANES) {
            int64_t at = row * x_width + i;
            floats x = load(op.x, dtype, at), dy = load(op.dy, dtype, row * op.width + i), dx = dy;
            if (op.kind == ACTIVATION_RELU) {
                dx = choose(x > 0.0F, dy, splat(0));
            } else if (op.kind == ACTIVATION_GELU) {
                dx = dy * gelu_slope(x);
            } else if (op.kind == ACTIVATION_SWIGLU) {
                floats s = sigmoid(x), up = load(op.x, dtype, at + op.width);
                dx = dy * up * gated_slope(x, s, splat(1));
                store(op.dx, dtype, at + op.width, dy * x * s);
            } else if (op.kind == ACTIVATION_GEGLU) {
                dx = dy * load(op.x, dtype, at + op.width) * gelu_slope(x);
                store(op.dx, dtype, at + op.width, dy * x * gelu_gate(x));
            }
            store(op.dx, dtype, at, dx);
        }
    }
}

static void activate_backward(struct backend *backend, const struct activate_backward *op) {
    for_rows(backend, activate_backward_task, op, op->rows, op->width);
}

void AT_LEVEL(install_activation)(struct backend *backend) {
    backend->activate = activate;
    backend->activate_backward = activate_backward;
}
