// The norm and the rotation of whole batches of queries and keys, forward and backward.
#include "cuda/attention/prepare.cuh"

#include "cuda/attention/across_heads.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/ops/columns.cuh"

namespace {

constexpr int THREADS = 128;
template <int D> constexpr int HEADS_AT_ONCE = THREADS / HEAD_LANES<D>;
constexpr int BACKWARD_RESIDENT = 8; // blocks on a multiprocessor

// Heads up to 128 wide have the same lanes.
#define FOR_HEAD_LANES(context, head_size, function) \
    ((head_size) <= 128 ? FOR_DTYPE(context, function, 128) : FOR_DTYPE(context, function, 256))

__host__ __device__ bool changes_heads(const attention &op) {
    return op.rotations || op.q_norm || op.query_growth != 0;
}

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
template <typename T, int D>
__global__ __launch_bounds__(THREADS) void prepare_kernel(const __grid_constant__ attention op,
                                                          head_range heads) {
    int row = blockIdx.x, position = op.positions[row], page = 0;
    if (position < 0)
        return;
    if (op.cache.data) {
        int index = find_segment(op, row, [&](int i) { return op.segments[i].start; });
        page = pages_of(op, op.segments[index].source)[position / PAGE_TOKENS];
    }
    float query_inverse = 0, key_inverse = 0;
    if (op.norm_across_heads) {
        query_inverse = head_span<T>::queries(op).inverse_deviation(op, row);
        key_inverse = head_span<T>::keys(op).inverse_deviation(op, row);
    }
    head_turns turns = head_part<T, D>(op, true).turns(op, position);
    for (int first = heads.first; first < heads.end; first += HEADS_AT_ONCE<D>) {
        int head = first + threadIdx.x / HEAD_LANES<D>;
        head_part<T, D> part(op, head < heads.end);
        uint4 bits = part.load(qkv_at<T>(op, op.qkv, row, head));
        float inverse = head < op.heads ? query_inverse : key_inverse;
        bits = op.norm_across_heads ? head_prepare(op, part, row, head, bits, turns, &inverse)
                                    : head_prepare(op, part, row, head, bits, turns);
        if (changes_heads(op) && head < op.heads + op.kv_heads)
            part.store(qkv_at<T>(op, op.qkv, row, head), bits);
        if (op.cache.data && head >= op.heads)
            part.store(head_in_page<T>(op, page, position, head), bits);
    }
}

DEVICE pack quartets_at(const float *low, const float *high) {
    float4 a = *reinterpret_cast<const float4 *>(low), b = *reinterpret_cast<const float4 *>(high);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

template <typename T, int D>
DEVICE pack sum_terms(const attention &op, const head_part<T, D> &part, key_terms terms,
                      int64_t row, int head) {
    pack sum = {};
    for (int term = 0; part.present && term < terms.count; term++) {
        const float *from =
            head_at<float>(op, terms.data, 2 * op.kv_heads, term * op.rows + row, head - op.heads);
        pack next = quartets_at(from + part.low, from + part.high);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] += next[i];
    }
    return sum;
}

template <typename T, int D>
DEVICE pack scaled_sums(const attention &op, const head_part<T, D> &part, gradient_sums sums,
                        int row, int head, float score_scale) {
    if (!part.present)
        return {};
    const float *from = sums.at(op, head, row);
    pack d = quartets_at(from + sums.place(row, part.low), from + sums.place(row, part.high));
#pragma unroll
    for (int i = 0; i < PACK; i++)
        d[i] *= head < op.heads + op.kv_heads ? score_scale : 1;
    return d;
}

// Takes `d` back through the norm, and adds to the gradient of the weights that the head used.
template <typename T, int D>
DEVICE void norm_backward(const attention &op, const head_part<T, D> &part, int64_t row, int head,
                          pack &d, pack &d_q_norm, pack &d_k_norm) {
    bool is_query = head < op.heads;
    pack x =
        pack_widen<T>(part.load(head_at<T>(op, op.unnormed, op.heads + op.kv_heads, row, head)));
    pack weights = part.weights(op, head);
    float inverse = part.inverse_deviation(op, x);
    pack d_normed;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        x[i] *= inverse;
        d_normed[i] = d[i] * weights[i];
    }
    float along = part.mean(op, d_normed, x);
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
template <typename T, int D>
DEVICE void store_partial(const attention &op, float *partials, pack share) {
    __shared__ float shares[HEADS_AT_ONCE<D>][D];
    head_part<T, D> part(op, true);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PACK; i++)
        if (part.present)
            shares[threadIdx.x / HEAD_LANES<D>]
                  [(i < QUARTET ? part.low : part.high) + i % QUARTET] = share[i];
    __syncthreads();
    for (int column = threadIdx.x; column < op.head_size; column += THREADS) {
        float sum = 0;
        for (auto &from : shares)
            sum += from[column];
        partials[blockIdx.x * op.head_size + column] = sum;
    }
}

// `partials` is [2, blocks, head_size], for the norms of the queries and of the keys.
template <typename T, int D>
__global__ __launch_bounds__(THREADS, BACKWARD_RESIDENT) void prepare_backward_kernel(
    const __grid_constant__ attention op, void *d_qkv, head_range heads, key_terms terms,
    gradient_sums sums, float *partials) {
    pack d_q_norm = {}, d_k_norm = {};
    float score_scale = 1 / scoring(op).root;
    for (int row = blockIdx.x; row < op.rows; row += gridDim.x)
        for (int first = heads.first; first < heads.end; first += HEADS_AT_ONCE<D>) {
            int head = first + threadIdx.x / HEAD_LANES<D>;
            head_part<T, D> part(op, head < heads.end), prepared(op, head < op.heads + op.kv_heads);
            T *gradient = qkv_at<T>(op, d_qkv, row, head);
            pack d;
            if (sums.data)
                d = scaled_sums(op, part, sums, row, head, score_scale);
            else if (terms.data && head >= op.heads)
                d = sum_terms(op, part, terms, row, head);
            else
                d = pack_widen<T>(part.load(gradient));
            prepared.turn(op, head, d, prepared.turns(op, op.positions[row]), -1);
            if (op.q_norm)
                norm_backward(op, prepared, row, head, d, d_q_norm, d_k_norm);
            part.store(gradient, pack_round<T>(d));
        }
    if (op.q_norm) {
        store_partial<T, D>(op, partials, d_q_norm);
        store_partial<T, D>(op, partials + gridDim.x * op.head_size, d_k_norm);
    }
}

} // namespace

void attention_prepare(cuda_context *context, const attention &op) {
    head_range heads = heads_to_visit(op, changes_heads(op) || op.unnormed, op.cache.data);
    if (heads.first < heads.end)
        cuda_launch(context, FOR_HEAD_LANES(context, op.head_size, prepare_kernel),
                    {blocks_for(op.rows, 1), THREADS}, op, heads);
}

void attention_prepare_backward(cuda_context *context, const attention_backward &op,
                                key_terms terms, gradient_sums sums) {
    attention each_head = op.forward; // what is done to a head alone
    if (each_head.norm_across_heads)
        each_head.q_norm = each_head.k_norm = nullptr;
    head_range heads =
        heads_to_visit(each_head, changes_heads(each_head) || sums.data, terms.data || sums.data);
    int blocks = static_cast<int>(smaller(each_head.rows, BACKWARD_RESIDENT * context->processors));
    auto *partials = static_cast<float *>(context->workspace);
    if (heads.first < heads.end)
        cuda_launch(context, FOR_HEAD_LANES(context, each_head.head_size, prepare_backward_kernel),
                    {dim3(blocks), THREADS}, each_head, op.d_qkv, heads, terms, sums, partials);
    for (float *d_norm : {op.d_q_norm, op.d_k_norm}) {
        if (each_head.q_norm && d_norm)
            columns_add_partials(context, d_norm, partials, blocks, each_head.head_size);
        partials += blocks * each_head.head_size;
    }
    if (each_head.norm_across_heads)
        across_heads_backward(context, op);
}
