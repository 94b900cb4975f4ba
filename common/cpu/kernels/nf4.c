// To NF4 and back. A task's rows are blocks.
#include "common/cpu/kernels/kernels.h"

static void quantize_task(const struct task *task) {
    const struct quantize op = *(const struct quantize *)task->arguments;
    for (int64_t block = task->first; block < task->end; block++)
        op.to.scales[block] =
            nf4_quantize_block(op.from + block * NF4_BLOCK, op.to.codes + block * NF4_BLOCK / 2);
}

static void quantize(struct backend *backend, const struct quantize *op) {
    for_rows(backend, quantize_task, op, op->count / NF4_BLOCK, NF4_BLOCK);
}

static void dequantize_task(const struct task *task) {
    static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;
    const struct dequantize op = *(const struct dequantize *)task->arguments;
    for (int64_t i = task->first * NF4_BLOCK; i < task->end * NF4_BLOCK; i += LANES) {
        floats values;
        for (int lane = 0; lane < LANES; lane += 2) {
            uint8_t pair = op.from.codes[(i + lane) / 2];
            values[lane] = levels[pair >> 4];
            values[lane + 1] = levels[pair & 15];
        }
        store(op.to, task->dtype, i, values * op.from.scales[i / NF4_BLOCK]);
    }
}

static void dequantize(struct backend *backend, const struct dequantize *op) {
    for_rows(backend, dequantize_task, op, op->count / NF4_BLOCK, NF4_BLOCK);
}

void AT_LEVEL(install_nf4)(struct backend *backend) {
    backend->quantize = quantize;
    backend->dequantize = dequantize;
}
