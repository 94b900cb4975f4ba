// The norm and the rotation of whole batches of queries and keys, forward and backward.
#include "cuda/attention/prepare.cuh"

#include "cuda/ops/columns.cuh"

namespace {

constexpr int HEADS_AT_ONCE = 8, THREADS = HEADS_AT_ONCE * HEAD_LANES;
constexpr int BACKWARD_RESIDENT = 8; // blocks on a multiprocessor

// The heads of `qkv` that a kernel has work on.
struct head_range {
    int first, end;
};

head_range heads_to_visit(const attention &op, bool queries_and_keys, bool keys_and_values) {
    int queries_end = op.heads, keys_end = queries_end + op.kv_heads;
    if (keys_and_values)
        return {queries_and_keys ? 0 : queries_end, keys_end + op.kv_heads};
    return {0, queries_and_keys ? keys_end : 0};
}

// A block for each row.
template <typename T>
__global__ __launch_bounds__(THREADS) void prepare_kernel(const __grid_constant__ attention op,
                                                          head_range heads) {
    int row = blockIdx.x, position = op.positions[row], page = 0;
    if (op.cache.data) {
        int index = find_segment(op, row, [&](int i) { return op.segments[i].start; });
        page = pages_of(op, op.segments[index].source)[position / PAGE_TOKENS];
    }
    for (int first = heads.first; first < heads.end; first += HEADS_AT_ONCE) {
        int head = first + threadIdx.x / HEAD_LANES;
        head_part<T> part(op, head < heads.end);
        uint4 bits = head_prepare(op, part, row, head, position);
        if ((op.rotations || op.q_norm) && head < op.heads + op.kv_heads)
            part.store(qkv_at<T>(op, op.qkv, row, head), bits);
        if (op.cache.data && head >= op.heads)
            part.store(head_in_page<T>(op, page, position, head), bits);
    }
}

template <typename T>
DEVICE pack sum_terms(const attention &op, const head_part<T> &part, key_terms terms, int64_t row,
                      int head) {
    pack sum = {};
    for (int term = 0; part.present && term < terms.count; term++) {
        const float *from =
            head_at<float>(op, terms.data, 2 * op.kv_heads, term * op.rows + row, head - op.heads);
        float4 low = *reinterpret_cast<const float4 *>(from + part.first);
        float4 high = *reinterpret_cast<const float4 *>(from + part.half + part.first);
        pack next = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] += next[i];
    }
    return sum;
}

// Takes `d` back through the norm, and adds to the gradient of the weights that the head used.
template <typename T>
DEVICE void norm_backward(const attention &op, const head_part<T> &part, int64_t row, int head,
                          pack &d, pack &d_q_norm, pack &d_k_norm) {
    bool is_query = head < op.heads;
    pack x =
        pack_widen<T>(part.load(head_at<T>(op, op.unnormed, op.heads + op.kv_heads, row, head)));
    pack weights = pack_widen<T>(part.load(is_query ? op.q_norm : op.k_norm));
    float inverse = head_inverse_deviation(op, x);
    pack d_normed;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        x[i] *= inverse;
        d_normed[i] = d[i] * weights[i];
    }
    float along = head_mean(op, d_normed, x);
    if (!part.present)
        return;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        d_q_norm[i] += is_query ? d[i] * x[i] : 0;
        d_k_norm[i] += is_query ? 0 : d[i] * x[i];
        d[i] = inverse * fmaf(-along, x[i], d_normed[i]);
    }
}

// Adds up the block's shares of a weight gradient, into its row of `partials`.
template <typename T> DEVICE void store_partial(const attention &op, float *partials, pack share) {
    __shared__ float shares[HEADS_AT_ONCE][WIDEST_HEAD];
    head_part<T> part(op, true);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PACK; i++)
        if (part.present)
            shares[threadIdx.x / HEAD_LANES][part.first + i % QUARTET + i / QUARTET * part.half] =
                share[i];
    __syncthreads();
    static_assert(THREADS >= WIDEST_HEAD);
    if (threadIdx.x >= op.head_size)
        return;
    float sum = 0;
    for (auto &from : shares)
        sum += from[threadIdx.x];
    partials[blockIdx.x * op.head_size + threadIdx.x] = sum;
}

// `partials` is [2, blocks, head_size], for the norms of the queries and of the keys.
template <typename T>
__global__ __launch_bounds__(THREADS, BACKWARD_RESIDENT) void prepare_backward_kernel(
    const __grid_constant__ attention op, void *d_qkv, head_range heads, key_terms terms,
    float *partials) {
    pack d_q_norm = {}, d_k_norm = {};
    for (int64_t row = blockIdx.x; row < op.rows; row += gridDim.x)
        for (int first = heads.first; first < heads.end; first += HEADS_AT_ONCE) {
            int head = first + threadIdx.x / HEAD_LANES;
            head_part<T> part(op, head < heads.end), prepared(op, head < op.heads + op.kv_heads);
            T *gradient = qkv_at<T>(op, d_qkv, row, head);
            pack d = terms.data && head >= op.heads ? sum_terms(op, part, terms, row, head)
                                                    : pack_widen<T>(part.load(gradient));
            if (op.rotations && prepared.present)
                head_rotate(d, part.turns(op, op.positions[row]), -1);
            if (op.q_norm)
                norm_backward(op, prepared, row, head, d, d_q_norm, d_k_norm);
            part.store(gradient, pack_round<T>(d));
        }
    if (op.q_norm) {
        store_partial<T>(op, partials, d_q_norm);
        store_partial<T>(op, partials + gridDim.x * op.head_size, d_k_norm);
    }
}

} // namespace

void attention_prepare(cuda_context *context, const attention &op) {
    head_range heads = heads_to_visit(op, op.rotations || op.q_norm || op.unnormed, op.cache.data);
    if (heads.first < heads.end)
        cuda_launch(context, FOR_DTYPE(context, prepare_kernel), {blocks_for(op.rows, 1), THREADS},
                    op, heads);
}

void attention_prepare_backward(cuda_context *context, const attention_backward &op,
                                key_terms terms) {
    const attention &forward = op.forward;
    head_range heads = heads_to_visit(forward, forward.rotations || forward.q_norm, terms.data);
    if (heads.first == heads.end)
        return;
    int blocks = static_cast<int>(smaller(forward.rows, BACKWARD_RESIDENT * context->processors));
    auto *partials = static_cast<float *>(context->workspace);
    cuda_launch(context, FOR_DTYPE(context, prepare_backward_kernel), {dim3(blocks), THREADS},
                forward, op.d_qkv, heads, terms, partials);
    for (float *d_norm : {op.d_q_norm, op.d_k_norm}) {
        if (forward.q_norm && d_norm)
            columns_add_partials(context, d_norm, partials, blocks, forward.head_size);
        partials += blocks * forward.head_size;
    }
}
