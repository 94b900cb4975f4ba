// The steps of a linear map's adapters that are kernels of their own, and what all of them share.
//
// Forward, every path has the bits of separate products: `low_rank` is one chain over the inputs,
// and the update is one chain over the rank, from zero, which is added to y as rounded.
#pragma once

#include "cuda/linear/linear.cuh"

// Adds the adapters' updates to the y that is there, and applies the activation, in one pass.
void add_updates(cuda_context *context, const linear &op);

// Backward, once the base's dx is there. The first makes d_low_rank and d_b in one pass over dy.
// The second makes d_a, the rest of dx and the activation's gradient in one pass over x and dx.
// They return false, having done nothing, for a rank that is too high.
bool output_gradients_own(cuda_context *context, const linear_backward &op);
bool input_gradients_own(cuda_context *context, const linear_backward &op);

// The same by cuBLASLt, for any rank, but without the activation's gradient.
void output_gradients_blas(cuda_context *context, const linear_backward &op);
void input_gradients_blas(cuda_context *context, const linear_backward &op);

constexpr int RANK_STEP = 16; // of a rank, that one tensor-core step takes

// The columns of `low_rank`.
HOST_AND_DEVICE int stacked_rank(const linear_adapters &adapters) {
    return adapters.count * adapters.rank;
}

// For a matrix of the back end's dtype, which has two bytes.
HOST_AND_DEVICE void *skip_columns(const void *matrix, int64_t columns) {
    return static_cast<uint16_t *>(const_cast<void *>(matrix)) + columns;
}

// Starts to copy the pack at an element's offset to shared memory, or zeros.
DEVICE void fetch_pack(uint32_t to, const void *matrix, int64_t offset, bool valid) {
    async_copy(to, skip_columns(matrix, valid ? offset : 0), valid);
}

HOST_AND_DEVICE bool covers(const linear_adapter &adapter, int output) {
    return output >= adapter.first && output < adapter.first + adapter.outputs;
}

// The product that makes one adapter's columns of `low_rank`.
HOST_AND_DEVICE linear low_rank_product(const linear &op, const linear_adapters &adapters,
                                        int index) {
    return {.rows = op.rows,
            .inputs = op.inputs,
            .outputs = adapters.rank,
            .x = op.x,
            .weight = adapters.items[index].a,
            .scale = adapters.scale,
            .y = skip_columns(adapters.low_rank, index * adapters.rank),
            .y_stride = stacked_rank(adapters)};
}
