// The activations and their gradients.
#include "cuda/ops/activation.cuh"

#include "cuda/ops/elementwise.cuh"
#include "cuda/table.cuh"

namespace {

template <typename T> __global__ void activate_kernel(const activate op) {
    auto [row, column] = elementwise_place(op.width);
    dependency_trigger();
    dependency_wait();
    if (column >= op.width)
        return;
    int64_t offset = row * op.width + column;
    bool gated = activation_is_gated(op.kind);
    int64_t input = gated ? offset + row * op.width : offset;
    pack x = pack_load<T>(op.x, input), up = gated ? pack_load<T>(op.x, input + op.width) : pack{};
    pack_store<T>(op.y, offset, pack_activate(op.kind, x, up));
}

template <typename T> __global__ void activate_backward_kernel(const activate_backward op) {
    auto [row, column] = elementwise_place(op.width);
    if (column >= op.width)
        return;
    int64_t offset = row * op.width + column;
    bool gated = activation_is_gated(op.kind);
    int64_t input = gated ? offset + row * op.width : offset;
    pack d = pack_load<T>(op.dy, offset), d_up;
    pack x = pack_load<T>(op.x, input), up = gated ? pack_load<T>(op.x, input + op.width) : pack{};
    pack_activate_backward(op.kind, x, up, d, d_up);
    pack_store<T>(op.dx, input, d);
    if (gated)
        pack_store<T>(op.dx, input + op.width, d_up);
}

} // namespace

void cuda_activate(backend *base, const activate *op) {
    cuda_launch(cuda_of(base), FOR_DTYPE(base, activate_kernel),
                elementwise_shape(op->rows, op->width, true), *op);
}

void cuda_activate_backward(backend *base, const activate_backward *op) {
    cuda_launch(cuda_of(base), FOR_DTYPE(base, activate_backward_kernel),
                elementwise_shape(op->rows, op->width), *op);
}
