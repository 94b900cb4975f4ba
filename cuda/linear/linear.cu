// Sends each product the fastest way for its size.
#include "cuda/linear/linear.cuh"

#include "cuda/ops/columns.cuh"
#include "cuda/table.cuh"

// Beyond these row counts, cuBLASLt is the faster.
constexpr int HOPPER_ROWS = 256, PORTABLE_ROWS = 32;

void cuda_linear(backend *base, const linear *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows == 0 || op->outputs == 0)
        return;
    bool hopper = context->hopper && op->inputs > 0 && op->inputs % SLAB == 0;
    bool many = op->rows > (hopper ? HOPPER_ROWS : PORTABLE_ROWS);
    if (many && op->inputs > 0 && linear_blas(context, *op))
        return;
    if (hopper)
        linear_hopper(context, *op, linear_hopper_plan(context, *op));
    else
        linear_portable(context, *op);
}

void cuda_linear_backward(backend *base, const linear_backward *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows > 0 && op->inputs > 0 && op->outputs > 0)
        linear_blas_backward(context, *op);
    else if (op->dx && !op->accumulate)
        cuda_zero(context, op->dx, op->rows * op->inputs * dtype_bytes(context->dtype));
    if (op->d_bias)
        columns_add(context, op->d_bias, op->dy, op->rows, op->outputs, op->dy_stride);
}
