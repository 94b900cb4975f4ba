// The kernels for heads wider than 64 on Hopper, in which one warpgroup loads and others multiply.
#pragma once

#include "cuda/attention/prepare.cuh"

void forward_hopper(cuda_context *context, const attention &op);

// Leaves the deltas at the start of `scratch`, for the other.
void backward_queries_hopper(cuda_context *context, const attention_backward &back);
void backward_keys_hopper(cuda_context *context, const attention_backward &back, key_terms terms,
                          bool prefixes);
