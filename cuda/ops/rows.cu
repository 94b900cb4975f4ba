// Picking rows out of a matrix, adding rows back into one, and copying runs of them.
#include "cuda/ops/elementwise.cuh"
#include "cuda/table.cuh"

namespace {

template <typename T> __global__ void gather_kernel(const gather_rows op) {
    auto [row, column] = elementwise_place(op.width);
    dependency_trigger();
    dependency_wait();
    if (column >= op.width)
        return;
    int64_t source = op.index ? op.index[row] : row;
    pack values = source < 0 ? pack{} : pack_load<T>(op.from, source * op.width + column);
    if (op.accumulate) {
        pack old = pack_load<T>(op.to, row * op.width + column);
        for (int i = 0; i < PACK; i++)
            values[i] += old[i];
    }
    pack_store<T>(op.to, row * op.width + column, values);
}

constexpr int COPY_THREADS = 256;

// A thread for each word of each run.
template <typename Word> __global__ void copy_kernel(const copy_strided op) {
    int64_t words = op.bytes / sizeof(Word),
            word = int64_t{blockIdx.x} * COPY_THREADS + threadIdx.x;
    int64_t run = word / words, i = run / op.counts[1], j = run % op.counts[1];
    dependency_trigger();
    if (i >= op.counts[0])
        return;
    const char *from =
        static_cast<const char *>(op.from) + i * op.from_strides[0] + j * op.from_strides[1];
    char *to = static_cast<char *>(op.to) + i * op.to_strides[0] + j * op.to_strides[1];
    reinterpret_cast<Word *>(to)[word % words] = reinterpret_cast<const Word *>(from)[word % words];
}

// The end of the run of sorted rows that starts at `start` and has this index.
DEVICE int64_t run_end(const scatter_rows &op, int64_t start, int32_t index) {
    auto in_run = [&](int64_t at) { return at < op.rows && op.index[op.order[at]] == index; };
    int64_t step = 1;
    for (; in_run(start + step); step *= 2)
        start += step;
    for (step /= 2; step > 0; step /= 2)
        if (in_run(start + step))
            start += step;
    return start + 1;
}

// The blocks of the first row of each run add up the whole run.
template <typename T, typename Sum> __global__ void scatter_kernel(const scatter_rows op) {
    auto [start, column] = elementwise_place(op.width);
    int32_t index = op.index[op.order[start]];
    if (column >= op.width || index < 0 || (start > 0 && op.index[op.order[start - 1]] == index))
        return;
    int64_t end = run_end(op, start, index), offset = int64_t{index} * op.width + column;
    pack old = pack_load<Sum>(op.to, offset), sums = {};
#pragma unroll 8
    for (int64_t at = start; at < end; at++) {
        pack values = pack_load<T>(op.from, int64_t{op.order[at]} * op.width + column);
        for (int i = 0; i < PACK; i++)
            sums[i] += values[i];
    }
    for (int i = 0; i < PACK; i++)
        sums[i] += old[i];
    pack_store<Sum>(op.to, offset, sums);
}

} // namespace

void cuda_copy_strided(backend *base, const copy_strided *op) {
    bool packed = (op->bytes | op->from_strides[0] | op->from_strides[1] | op->to_strides[0] |
                   op->to_strides[1] | uintptr_t(op->from) | uintptr_t(op->to)) %
                      sizeof(uint4) ==
                  0;
    int64_t words = op->counts[0] * op->counts[1] * op->bytes / (packed ? sizeof(uint4) : 2);
    cuda_launch(cuda_of(base), packed ? copy_kernel<uint4> : copy_kernel<uint16_t>,
                {blocks_for(words, COPY_THREADS), COPY_THREADS}, *op);
}

void cuda_gather_rows(backend *base, const gather_rows *op) {
    cuda_launch(cuda_of(base), FOR_DTYPE(base, gather_kernel),
                elementwise_shape(op->rows, op->width, true), *op);
}

void cuda_scatter_rows(backend *base, const scatter_rows *op) {
    auto narrow =
        base->dtype == DTYPE_BF16 ? scatter_kernel<bf16, bf16> : scatter_kernel<fp16, fp16>;
    cuda_launch(cuda_of(base), op->wide ? FOR_DTYPE(base, scatter_kernel, float) : narrow,
                elementwise_shape(op->rows, op->width), *op);
}
