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
    pack y;
    if (op.kind == ACTIVATION_SWIGLU) {
        pack gate = pack_load<T>(op.x, offset + row * op.width);
        pack up = pack_load<T>(op.x, offset + (row + 1) * op.width);
        for (int i = 0; i < PACK; i++)
            y[i] = swiglu(gate[i], up[i]);
    } else {
        y = pack_load<T>(op.x, offset);
        if (op.kind == ACTIVATION_RELU)
            for (float &value : y.values)
                value = relu(value);
        else if (op.kind == ACTIVATION_GELU)
            for (float &value : y.values)
                value = gelu(value);
    }
    pack_store<T>(op.y, offset, y);
}

DEVICE float gelu_slope(float x) {
    float gate = gelu_gate(x);
    return fmaf(x * gate * (1 - gate), fmaf(3 * GELU_CUBIC, x * x, GELU_LINEAR), gate);
}

template <typename T> __global__ void activate_backward_kernel(const activate_backward op) {
    auto [row, column] = elementwise_place(op.width);
    if (column >= op.width)
        return;
    int64_t offset = row * op.width + column;
    pack d = pack_load<T>(op.dy, offset);
    if (op.kind == ACTIVATION_SWIGLU) {
        offset += row * op.width;
        pack gate = pack_load<T>(op.x, offset), up = pack_load<T>(op.x, offset + op.width), d_up;
        for (int i = 0; i < PACK; i++) {
            float open = sigmoid(gate[i]);
            d_up[i] = d[i] * gate[i] * open;
            d[i] *= up[i] * open * fmaf(gate[i], 1 - open, 1);
        }
        pack_store<T>(op.dx, offset + op.width, d_up);
    } else if (op.kind == ACTIVATION_RELU) {
        pack x = pack_load<T>(op.x, offset);
        for (int i = 0; i < PACK; i++)
            d[i] = x[i] > 0 ? d[i] : 0;
    } else if (op.kind == ACTIVATION_GELU) {
        pack x = pack_load<T>(op.x, offset);
        for (int i = 0; i < PACK; i++)
            d[i] *= gelu_slope(x[i]);
    }
    pack_store<T>(op.dx, offset, d);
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
