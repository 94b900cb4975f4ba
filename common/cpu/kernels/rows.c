// Rows picked by an index, as an embedding is looked up, and the sum that is its gradient.
#include "common/cpu/kernels/kernels.h"

static void gather_task(const struct task *task) {
    const struct gather_rows op = *(const struct gather_rows *)task->arguments;
    for (int64_t row = task->first; row < task->end; row++) {
        int64_t source = op.index ? op.index[row] : row;
        for (int i = 0; i < op.width; i += LANES) {
            floats x = source < 0 ? splat(0) : load(op.from, task->dtype, source * op.width + i);
            if (op.accumulate)
                x += load(op.to, task->dtype, row * op.width + i);
            store(op.to, task->dtype, row * op.width + i, x);
        }
    }
}

static void gather_rows(struct backend *backend, const struct gather_rows *op) {
    for_rows(backend, gather_task, op, op->rows, op->width);
}

// In `order`, the rows of one index form a run. The task that holds its start sums all of it.
static void scatter_task(const struct task *task) {
    const struct scatter_rows op = *(const struct scatter_rows *)task->arguments;
    enum dtype to_dtype = op.wide ? DTYPE_FP32 : task->dtype;
    for (int64_t start = task->first; start < task->end; start++) {
        int64_t target = op.index[op.order[start]], end = start + 1;
        if (target < 0 || (start > 0 && op.index[op.order[start - 1]] == target))
            continue;
        while (end < op.rows && op.index[op.order[end]] == target)
            end++;
        for (int i = 0; i < op.width; i += LANES) {
            floats sum = {0};
            for (int64_t k = start; k < end; k++)
                sum += load(op.from, task->dtype, (int64_t)op.order[k] * op.width + i);
            int64_t at = target * op.width + i;
            store(op.to, to_dtype, at, load(op.to, to_dtype, at) + sum);
        }
    }
}

static void scatter_rows(struct backend *backend, const struct scatter_rows *op) {
    for_rows(backend, scatter_task, op, op->rows, op->width);
}

static void copy_strided(struct backend *backend, const struct copy_strided *op) {
    (void)backend;
    for (int64_t i = 0; i < op->counts[0]; i++)
        for (int64_t j = 0; j < op->counts[1]; j++)
            memcpy((char *)op->to + i * op->to_strides[0] + j * op->to_strides[1],
                   (const char *)op->from + i * op->from_strides[0] + j * op->from_strides[1],
                   op->bytes);
}

void AT_LEVEL(install_rows)(struct backend *backend) {
    backend->copy_strided = copy_strided;
    backend->gather_rows = gather_rows;
    backend->scatter_rows = scatter_rows;
}
