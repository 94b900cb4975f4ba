// Sums and multiples of rows.
#include "common/cpu/kernels/kernels.h"

static void add_task(const struct task *task) {
    const struct add_scaled op = *(const struct add_scaled *)task->arguments;
    for (int64_t i = task->first * op.width; i < task->end * op.width; i += LANES) {
        floats y = op.scale * load(op.addend, task->dtype, i);
        store(op.y, task->dtype, i, op.x ? load(op.x, task->dtype, i) + y : y);
    }
}

static void add_scaled(struct backend *backend, const struct add_scaled *op) {
    for_rows(backend, add_task, op, op->rows, op->width);
}

void AT_LEVEL(install_add)(struct backend *backend) {
    backend->add_scaled = add_scaled;
}
