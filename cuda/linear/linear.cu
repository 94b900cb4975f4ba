// Sends each product the fastest way for its size.
#include "cuda/linear/linear.cuh"

#include "cuda/ops/columns.cuh"
#include "cuda/table.cuh"

// Beyond these row counts, cuBLASLt is usually the faster.
constexpr int HOPPER_ROWS = 64, PORTABLE_ROWS = 32;

static bool suits_hopper(const cuda_context *context, const linear &op) {
    return context->hopper && op.inputs > 0 && op.inputs % SLAB == 0;
}

void linear_own(cuda_context *context, const linear &op) {
    if (suits_hopper(context, op))
        linear_hopper(context, op);
    else
        linear_portable(context, op);
}

void cuda_linear(backend *base, const linear *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows == 0 || op->outputs == 0)
        return;
    bool few = op->rows <= (suits_hopper(context, *op) ? HOPPER_ROWS : PORTABLE_ROWS);
    if (few || op->inputs == 0 || !linear_blas(context, *op))
        linear_own(context, *op);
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
