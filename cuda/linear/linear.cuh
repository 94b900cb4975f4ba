// The three ways to compute `linear`, which give the same bits.
//
// Each output is one chain of tensor-core steps, 16 inputs at a time from first to last, in fp32.
// The size of a tile and the instruction that takes the steps do not change the result; splitting
// the chain would, and so no forward path does.
#pragma once

#include "cuda/context.cuh"

// Any shape on any supported device. The other two are held to its bits.
void linear_portable(cuda_context *context, const linear &op);

constexpr int SLAB = 64; // inputs in one row of a shared-memory tile

// `op.inputs` must be a positive multiple of SLAB. This one alone takes adapters, unless their rank
// is too high. With no outputs, it makes only their `low_rank`.
void linear_hopper(cuda_context *context, const linear &op);
bool hopper_takes_adapters(const linear_adapters &adapters);

// The better of those two that can take the product.
void linear_own(cuda_context *context, const linear &op);

// From `quantized`, for few rows and no adapters.
void linear_nf4(cuda_context *context, const linear &op);

// For many rows on Hopper, where it saves a pass over y. The adapters' `low_rank` must be there.
bool suits_persistent(const cuda_context *context, const linear &op);
void linear_persistent(cuda_context *context, const linear &op);

// The same for `d_unactivated`, which is all that it makes.
bool suits_persistent(const cuda_context *context, const linear_backward &op);
void linear_persistent_backward(cuda_context *context, const linear_backward &op);

// Returns false if cuBLASLt has no algorithm with the right bits that is worth using.
bool linear_blas(cuda_context *context, const linear &op);

// The same, while `linear_hopper` makes `beside` on a second stream. Neither is made if it fails.
bool linear_blas_beside(cuda_context *context, const linear &op, const linear &beside);

// The products of `linear_backward`: dx and d_weight.
void linear_blas_backward(cuda_context *context, const linear_backward &op);

void blas_close(cuda_blas *blas);

// A tile of a gated product holds matching gate and up columns, half and half.
HOST_AND_DEVICE int linear_parts(const linear &op) {
    return activation_is_gated(op.activation) ? 2 : 1;
}
