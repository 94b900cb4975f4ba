// Sends each product the fastest way for its size.
#include "cuda/linear/linear.cuh"

#include "cuda/linear/adapters.cuh"
#include "cuda/ops/columns.cuh"
#include "cuda/table.cuh"

// Beyond these row counts, cuBLASLt is usually the faster.
constexpr int HOPPER_ROWS = 64, PORTABLE_ROWS = 32;
// With adapters, cuBLASLt needs two more kernels, so our one stays the faster for longer. Up to the
// second count, it leaves multiprocessors idle, on which `low_rank` can be made meanwhile.
constexpr int ADAPTED_HOPPER_ROWS = 128, SIDE_BY_SIDE_ROWS = 256;

// Beyond this, a matrix in NF4 is better dequantised once than once for each tile of rows.
constexpr int NF4_ROWS = 64;

static bool suits_hopper(const cuda_context *context, const linear &op) {
    return context->hopper && op.inputs > 0 && op.inputs % SLAB == 0;
}

void linear_own(cuda_context *context, const linear &op) {
    if (suits_hopper(context, op))
        linear_hopper(context, op);
    else
        linear_portable(context, op);
}

static void linear_plain(cuda_context *context, const linear &op) {
    bool few = op.rows <= (suits_hopper(context, op) ? HOPPER_ROWS : PORTABLE_ROWS);
    if (op.quantized.codes)
        linear_nf4(context, op);
    else if (suits_persistent(context, op))
        linear_persistent(context, op);
    else if (few || op.inputs == 0 || !linear_blas(context, op))
        linear_own(context, op);
}

// So short that launches take much of its time.
static bool is_small(const cuda_context *context, const linear &op) {
    constexpr int TILE_OUTPUTS = 64 * 64, INPUTS = 4096;
    return op.rows * op.outputs <= context->processors * TILE_OUTPUTS && op.inputs <= INPUTS;
}

static void linear_adapted(cuda_context *context, const linear &op) {
    linear base = op;
    base.activation = ACTIVATION_NONE;
    base.y_is_scratch = false;
    base.adapters = nullptr;
    linear low_rank = {.rows = op.rows, .inputs = op.inputs, .x = op.x, .adapters = op.adapters};

    bool hopper = suits_hopper(context, op) && hopper_takes_adapters(*op.adapters);
    bool quantized = op.quantized.codes, persistent = !quantized && suits_persistent(context, op);
    if (hopper && !quantized && !persistent && op.rows <= SIDE_BY_SIDE_ROWS) {
        bool few = op.rows <= ADAPTED_HOPPER_ROWS || is_small(context, op);
        if (few || !linear_blas_beside(context, base, low_rank))
            linear_hopper(context, op);
        else
            add_updates(context, op);
        return;
    }
    if (hopper)
        linear_hopper(context, low_rank);
    else
        for (int i = 0; i < op.adapters->count; i++)
            linear_plain(context, low_rank_product(op, *op.adapters, i));
    if (persistent) {
        linear_persistent(context, op);
        return;
    }
    linear_plain(context, base);
    add_updates(context, op);
}

void cuda_linear(backend *base, const linear *arguments) {
    linear op = *arguments;
    if (op.rows == 0 || op.outputs == 0)
        return;
    if (op.quantized.codes && op.rows > NF4_ROWS) {
        dequantize whole = {int64_t{op.outputs} * op.inputs, op.quantized,
                            const_cast<void *>(op.weight)};
        cuda_dequantize(base, &whole);
        op.quantized = {};
    }
    if (op.adapters)
        linear_adapted(cuda_of(base), op);
    else
        linear_plain(cuda_of(base), op);
}

// Returns whether that took in the activation's gradient too.
static bool adapters_backward(cuda_context *context, const linear_backward &op) {
    if (!output_gradients_own(context, op))
        output_gradients_blas(context, op);
    if (input_gradients_own(context, op))
        return true;
    input_gradients_blas(context, op);
    return false;
}

void cuda_linear_backward(backend *base, const linear_backward *op) {
    cuda_context *context = cuda_of(base);
    bool empty = op->rows == 0 || op->inputs == 0 || op->outputs == 0;
    bool persistent = !empty && suits_persistent(context, *op);
    if (persistent) {
        linear_backward weight_only = *op;
        weight_only.dx = nullptr;
        linear_blas_backward(context, weight_only);
        linear_persistent_backward(context, *op);
    } else if (!empty)
        linear_blas_backward(context, *op);
    else if (op->dx && !op->accumulate)
        cuda_zero(context, op->dx, op->rows * op->inputs * dtype_bytes(context->dtype));
    if (op->d_bias)
        columns_add(context, op->d_bias, op->dy, op->rows, op->outputs, op->dy_stride);

    bool fused = persistent || (!empty && op->adapters && adapters_backward(context, *op));
    if (!fused && op->activation != ACTIVATION_NONE) {
        activate_backward after = {op->activation,  op->rows, op->inputs,
                                   op->unactivated, op->dx,   op->d_unactivated};
        cuda_activate_backward(context, &after);
    }
}
