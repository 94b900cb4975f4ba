// The backward pass of the norms across heads.
#include "cuda/attention/across_heads.cuh"

#include "cuda/ops/columns.cuh"

namespace {

constexpr int THREADS = 256, RESIDENT = 4; // blocks on a multiprocessor

// A block sums the weights' gradient over its rows, in its own row of `partials`.
template <typename T>
__global__
__launch_bounds__(THREADS, RESIDENT) void across_heads_kernel(const __grid_constant__ attention op,
                                                              void *d_qkv, head_span<T> span,
                                                              const void *norm, float *partials) {
    float *own = partials + int64_t{blockIdx.x} * span.width;
    span.each_pack([&](int column) { pack_store<float>(own, column, {}); });
    auto weighted = [&](pack d, int column) {
        pack weights = pack_load<T>(norm, column);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            d[i] *= weights[i] + op.norm_offset;
        return d;
    };
    for (int64_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
        const T *unnormed = head_at<T>(op, op.unnormed, op.heads + op.kv_heads, row, span.first);
        float squares = span.mean(
            [&](int column, pack &a, pack &b) { a = b = pack_load<T>(unnormed, column); });
        float inverse = rsqrtf(squares + op.epsilon);
        float along = inverse * span.mean([&](int column, pack &a, pack &b) {
            a = pack_load<T>(unnormed, column);
            b = weighted(pack_load<T>(span.at(op, d_qkv, row, column), 0), column);
        });
        span.each_pack([&](int column) {
            T *gradient = span.at(op, d_qkv, row, column);
            pack x = pack_load<T>(unnormed, column), d = pack_load<T>(gradient, 0);
            pack d_normed = weighted(d, column), d_weights = pack_load<float>(own, column);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                float normed = x[i] * inverse;
                d_weights[i] = fmaf(d[i], normed, d_weights[i]);
                d[i] = inverse * fmaf(-along, normed, d_normed[i]);
            }
            pack_store<float>(own, column, d_weights);
            pack_store<T>(gradient, 0, d);
        });
    }
}

template <typename T> void launch(cuda_context *context, const attention_backward &back) {
    const attention &op = back.forward;
    auto *partials = static_cast<float *>(context->workspace);
    auto run = [&](head_span<T> span, const void *norm, float *d_norm) {
        int64_t room = WORKSPACE_BYTES / (span.width * sizeof(float));
        int blocks =
            static_cast<int>(smaller(op.rows, smaller(room, RESIDENT * context->processors)));
        cuda_launch(context, across_heads_kernel<T>, {dim3(blocks), THREADS}, op, back.d_qkv, span,
                    norm, partials);
        if (d_norm)
            columns_add_partials(context, d_norm, partials, blocks, span.width);
    };
    run(head_span<T>::queries(op), op.q_norm, back.d_q_norm);
    run(head_span<T>::keys(op), op.k_norm, back.d_k_norm);
}

} // namespace

void across_heads_backward(cuda_context *context, const attention_backward &back) {
    FOR_DTYPE(context, launch)(context, back);
}
