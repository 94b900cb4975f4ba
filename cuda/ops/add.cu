// Sums and multiples of rows.
#include "cuda/ops/elementwise.cuh"
#include "cuda/table.cuh"

namespace {

template <typename T> __global__ void add_kernel(const add_scaled op) {
    auto [row, column] = elementwise_place(op.width);
    dependency_trigger();
    dependency_wait();
    if (column >= op.width)
        return;
    int64_t offset = row * op.width + column;
    pack addend = pack_load<T>(op.addend, offset);
    pack values = op.x ? pack_load<T>(op.x, offset) : pack{};
    for (int i = 0; i < PACK; i++)
        values[i] += op.scale * addend[i];
    pack_store<T>(op.y, offset, values);
}

} // namespace

void cuda_add_scaled(backend *base, const add_scaled *op) {
    cuda_launch(cuda_of(base), FOR_DTYPE(base, add_kernel),
                elementwise_shape(op->rows, op->width, true), *op);
}
