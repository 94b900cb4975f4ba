// The norm that takes all of a row's queries as one vector, and all of its keys as another.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/ops/block.cuh"

// The heads of one such vector. A block's threads take its packs in turn.
template <typename T> struct head_span {
    int first, width;

    static __host__ __device__ head_span queries(const attention &op) {
        return {0, op.heads * op.head_size};
    }
    static __host__ __device__ head_span keys(const attention &op) {
        return {op.heads, op.kv_heads * op.head_size};
    }

    template <typename Visit> DEVICE void each_pack(Visit visit) const {
        for (int column = threadIdx.x * PACK; column < width; column += blockDim.x * PACK)
            visit(column);
    }

    // Where a column is in `qkv` or its gradient.
    DEVICE T *at(const attention &op, const void *qkv, int64_t row, int column) const {
        return qkv_at<T>(op, qkv, row, first + column / op.head_size) + column % op.head_size;
    }

    // Of the products of the two packs that `pair(column, a, b)` gives. The whole block calls this.
    template <typename Pair> DEVICE float mean(Pair pair) const {
        __shared__ float partials[WARP];
        float sum = 0;
        each_pack([&](int column) {
            pack a, b;
            pair(column, a, b);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum = fmaf(a[i], b[i], sum);
        });
        sum = block_sum(sum, partials);
        __syncthreads();
        return sum / static_cast<float>(width);
    }

    DEVICE float inverse_deviation(const attention &op, int64_t row) const {
        float squares = mean([&](int column, pack &a, pack &b) {
            a = b = pack_load<T>(at(op, op.qkv, row, column), 0);
        });
        return rsqrtf(squares + op.epsilon);
    }
};

// Takes `d_qkv` back through both norms.
void across_heads_backward(cuda_context *context, const attention_backward &back);
