// Layer norm and RMS norm. With means taken along a row, and mean(x) taken as 0 for RMS:
//
//   n = (x - mean(x)) * r, where r = 1 / sqrt(mean((x - mean(x))^2) + epsilon)
//   y = n * weight + bias
#include "common/cpu/kernels/kernels.h"

INLINE floats factor(const void *weight, enum dtype dtype, int i, bool zero_centered) {
    floats stored = load(weight, dtype, i);
    return zero_centered ? 1.0F + stored : stored;
}

static void norm_task(const struct task *task) {
    const struct norm op = *(const struct norm *)task->arguments;
    const enum dtype dtype = task->dtype;
    const void *x = op.addend ? op.sum : op.x;
    for (int64_t row = task->first; row < task->end; row++) {
        int64_t start = row * op.width, end = start + op.width;
        for (int64_t i = start; op.addend && i < end; i += LANES)
            store(op.sum, dtype, i, load(op.x, dtype, i) + load(op.addend, dtype, i));

        // The mean is measured from the first element, in case all are far from zero.
        float origin = op.kind == NORM_LAYER ? load(x, dtype, start)[0] : 0;
        floats sum = {0}, squares = {0};
        for (int64_t i = start; op.kind == NORM_LAYER && i < end; i += LANES)
            sum += load(x, dtype, i) - origin;
        float mean = origin + sum_of_lanes(sum) / (float)op.width;
        for (int64_t i = start; i < end; i += LANES) {
            floats centred = load(x, dtype, i) - mean;
            squares += centred * centred;
        }
        float r = 1 / sqrtf(sum_of_lanes(squares) / (float)op.width + op.epsilon);

        for (int i = 0; i < op.width; i += LANES) {
            floats y = (load(x, dtype, start + i) - mean) * r *
                       factor(op.weight, dtype, i, op.zero_centered);
            store(op.y, dtype, start + i, op.bias ? y + load(op.bias, dtype, i) : y);
        }
        if (op.statistics) {
            op.statistics[2 * row] = mean;
            op.statistics[2 * row + 1] = r;
        }
    }
}

static void norm(struct backend *backend, const struct norm *op) {
    for_rows(backend, norm_task, op, op->rows, op->width);
}

INLINE floats normed(const struct norm_backward *op, enum dtype dtype, int64_t row, int64_t i) {
    floats x = load(op->x, dtype, row * op->width + i);
    return (x - op->statistics[2 * row]) * op->statistics[2 * row + 1];
}

// For a range of columns: d_weight += the sum of dy * n down the rows, and d_bias += that of dy.
static void weight_gradient_task(const struct task *task) {
    const struct norm_backward op = *(const struct norm_backward *)task->arguments;
    floats d_weight[TASK_COLUMNS / LANES] = {0}, d_bias[TASK_COLUMNS / LANES] = {0};
    for (int64_t row = 0; row < op.rows; row++) {
        for (int64_t i = task->first, k = 0; i < task->end; i += LANES, k++) {
            floats dy = load(op.dy, task->dtype, row * op.width + i);
            d_weight[k] += dy * normed(&op, task->dtype, row, i);
            d_bias[k] += dy;
        }
    }
    for (int64_t i = task->first, k = 0; i < task->end; i += LANES, k++) {
        if (op.d_weight)
            store_floats(op.d_weight + i, load_floats(op.d_weight + i) + d_weight[k]);
        if (op.d_bias)
            store_floats(op.d_bias + i, load_floats(op.d_bias + i) + d_bias[k]);
    }
}

// With dn = dy * weight: dx = r * (dn - mean(dn) - n * mean(dn * n)). RMS has no mean(dn).
static void input_gradient_task(const struct task *task) {
    const struct norm_backward op = *(const struct norm_backward *)task->arguments;
    const enum dtype dtype = task->dtype;
    for (int64_t row = task->first; row < task->end; row++) {
        int64_t start = row * op.width;
        floats sum = {0}, products = {0};
        for (int i = 0; i < op.width; i += LANES) {
            floats dn =
                load(op.dy, dtype, start + i) * factor(op.weight, dtype, i, op.zero_centered);
            sum += dn;
            products += dn * normed(&op, dtype, row, i);
        }
        float mean = op.kind == NORM_LAYER ? sum_of_lanes(sum) / (float)op.width : 0;
        float along = sum_of_lanes(products) / (float)op.width;
        for (int i = 0; i < op.width; i += LANES) {
            floats dn =
                load(op.dy, dtype, start + i) * factor(op.weight, dtype, i, op.zero_centered);
            floats dx =
                op.statistics[2 * row + 1] * (dn - mean - normed(&op, dtype, row, i) * along);
            store(op.dx, dtype, start + i, op.bypass ? dx + load(op.bypass, dtype, start + i) : dx);
        }
    }
}

static void norm_backward(struct backend *backend, const struct norm_backward *op) {
    if (op->d_weight || op->d_bias) // first, since dx may be dy
        pool_run(cpu_of(backend)->pool, weight_gradient_task, op, op->width, TASK_COLUMNS);
    for_rows(backend, input_gradient_task, op, op->rows, op->width);
}

void AT_LEVEL(install_norm)(struct backend *backend) {
    backend->norm = norm;
    backend->norm_backward = norm_backward;
}
