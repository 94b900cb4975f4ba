// Sums down the columns of a matrix, for the gradients of biases and of norms' weights.
#pragma once

#include "cuda/context.cuh"

// to[c] += the sum of matrix[r][c], which has the back end's dtype. Uses the workspace.
void columns_add(cuda_context *context, float *to, const void *matrix, int64_t rows, int width,
                 int64_t stride);

// The same for a dense fp32 matrix of few rows, which may be in the workspace.
void columns_add_partials(cuda_context *context, float *to, const float *partials, int rows,
                          int width);
