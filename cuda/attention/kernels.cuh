// The kernels that forward.cu and backward.cu choose from, besides their own.
#pragma once

#include "cuda/attention/prepare.cuh"

// Leaves each row's delta at the start of `scratch`, for all the other backward kernels. Takes `dy`
// back through the gates, if there are any.
void backward_deltas(cuda_context *context, const attention_backward &back);

// For heads wider than 64 and up to 128 on Hopper. One warpgroup loads, and others multiply.
void forward_hopper(cuda_context *context, const attention &op);
void backward_queries_hopper(cuda_context *context, const attention_backward &back);
void backward_keys_hopper(cuda_context *context, const attention_backward &back, key_terms terms,
                          bool prefixes);

// One kernel for all three gradients, for long sequences with heads of 128 on Hopper.
bool suits_fused_hopper(const attention &op);
gradient_sums backward_fused_hopper(cuda_context *context, const attention_backward &back);

// For heads wider than 128.
void forward_256(cuda_context *context, const attention &op);
void backward_256(cuda_context *context, const attention_backward &back, key_terms terms,
                  bool prefixes);
