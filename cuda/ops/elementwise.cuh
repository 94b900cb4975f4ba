// The layout of kernels that give each thread one pack of a matrix.
#pragma once

#include "cuda/context.cuh"

constexpr int ELEMENTWISE_THREADS = 128;

// A row takes whole blocks, and consecutive blocks walk along it.
inline launch_shape elementwise_shape(int64_t rows, int64_t width, bool dependent = false) {
    return {unsigned(rows) * blocks_for(width, ELEMENTWISE_THREADS * PACK), ELEMENTWISE_THREADS, 0,
            dependent};
}

struct element {
    int64_t row;
    int column; // may be past the width
};

DEVICE element elementwise_place(int width) {
    unsigned row_blocks = (width + ELEMENTWISE_THREADS * PACK - 1) / (ELEMENTWISE_THREADS * PACK);
    return {blockIdx.x / row_blocks,
            static_cast<int>(blockIdx.x % row_blocks * ELEMENTWISE_THREADS + threadIdx.x) * PACK};
}
