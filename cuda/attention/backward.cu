// The backward pass of attention over packed segments.
//
// With weights P and their gradients dP = dY V^T, the scores' gradients are dS = P (dP - delta),
// where a row's delta is dY . Y. One kernel owns queries and sums dQ = dS K. Another owns keys and
// sums dK = dS^T Q and dV = P^T dY. Each computes P for itself, so that every sum has one owner and
// one order. For long sequences on Hopper, fused_hopper.cu makes all three from one P.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/keys.cuh"
#include "cuda/attention/queries.cuh"

namespace {

// Blocks on a multiprocessor.
template <int D> constexpr int QUERY_RESIDENT = D == 64 ? 4 : 2;
template <int D> constexpr int KEY_RESIDENT = D == 64 ? 3 : 2;

template <typename T, int D, bool HOPPER>
__global__ __launch_bounds__(WARPGROUP, QUERY_RESIDENT<D>) void query_kernel(
    const __grid_constant__ attention_backward back) {
    using product = products<T, D, HOPPER>;
    const attention &op = back.forward;
    query_block<T, D, HOPPER> block(op);
    const query_tile &own = block.queries;
    if (block.at.empty())
        return;
    char *queries = block.load(0), *dy = block.load(1, back.dy);
    block.start_keys();
    float log_sums[2], deltas[2];
    own.load_rows(log_sums, op, op.log_sums);
    own.load_rows(deltas, op, back.scratch);

    tile_sums dq[D / TILE] = {};
    block.each_tile([&](uint32_t keys, uint32_t values, int tile) {
        tile_sums p, dp;
        product::start_dots(p, shared_address(queries), keys);
        product::start_dots(dp, shared_address(dy), values);
        product::template finish<1>(p);
        block.rules.adjust(p, own.head, own.position - tile * TILE);
        each_sum([&](int n, int i) { p[n][i] = block.rules.weight(p[n][i], log_sums[i / 2]); });
        product::finish(dp);
        each_sum([&](int n, int i) { p[n][i] *= dp[n][i] - deltas[i / 2]; });
        tile_operand ds;
        tile_round<T>(ds, p);
        product::start_mix(dq, ds, keys);
        product::finish(dq);
    });
    own.store_gradient<T>(back, dq, queries);
}

template <int D> struct key_memory {
    char keys[TILE_BYTES<D>], values[TILE_BYTES<D>];
    char queries[2][TILE_BYTES<D>], dy[2][TILE_BYTES<D>];
    float log_sums[2][TILE], deltas[2][TILE];
};

// A block owns a tile of one head's keys and values, and sums one term: a share of their queries'
// heads. Scores are transposed here, with a row for each key.
template <typename T, int D, bool HOPPER>
__global__ __launch_bounds__(WARPGROUP, KEY_RESIDENT<D>) void key_kernel(
    const __grid_constant__ attention_backward back, key_terms terms) {
    using product = products<T, D, HOPPER>;
    const attention &op = back.forward;
    auto &shared = *reinterpret_cast<key_memory<D> *>(tile_memory());
    int term = blockIdx.x % terms.count, kv_head = blockIdx.x / terms.count % op.kv_heads;
    slot<TILE> at(op, blockIdx.x / terms.count / op.kv_heads);
    if (at.empty() || !in_this_layer(op, at))
        return;

    int row = at.own.start + at.first, rows = at.own.length - at.first;
    int key_head = op.heads + kv_head, value_head = key_head + op.kv_heads;
    tile_load<D, WARPGROUP>(shared_address(shared.keys), qkv_at<T>(op, op.qkv, row, key_head),
                            qkv_stride(op), rows, op.head_size);
    tile_load<D, WARPGROUP>(shared_address(shared.values), qkv_at<T>(op, op.qkv, row, value_head),
                            qkv_stride(op), rows, op.head_size);
    scoring rules(op);
    int group = op.heads / op.kv_heads;
    query_walk walk(op, at, rules.window, kv_head * group + group * term / terms.count,
                    kv_head * group + group * (term + 1) / terms.count);
    auto start_stage = [&](int stage) {
        load_queries<T, D>(back, walk, shared_address(shared.queries[stage]),
                           shared_address(shared.dy[stage]), shared.log_sums[stage],
                           shared.deltas[stage]);
    };
    start_stage(0);

    tile_sums dk[D / TILE] = {}, dv[D / TILE] = {};
    bool more = true;
    for (int stage = 0; more; stage ^= 1) {
        uint32_t queries = shared_address(shared.queries[stage]);
        uint32_t dy = shared_address(shared.dy[stage]);
        int head = walk.head, distance = walk.distance();
        tiles_wait<HOPPER>();
        more = walk.advance();
        if (more)
            start_stage(stage ^ 1);

        tile_sums p, dp;
        product::start_dots(p, shared_address(shared.keys), queries);
        product::start_dots(dp, shared_address(shared.values), dy);
        product::template finish<1>(p);
        rules.adjust<true>(p, head, distance);
        each_sum([&](int n, int i) {
            p[n][i] = rules.weight(p[n][i], shared.log_sums[stage][sums_column(n, i)]);
        });
        product::finish(dp);
        each_sum([&](int n, int i) {
            dp[n][i] = p[n][i] * (dp[n][i] - shared.deltas[stage][sums_column(n, i)]);
        });
        tile_operand weights, ds;
        tile_round<T>(weights, p);
        tile_round<T>(ds, dp);
        product::start_mix(dv, weights, dy);
        product::start_mix(dk, ds, queries);
        product::finish(dv);
        product::finish(dk);
    }
    __syncthreads();

    store_key_sums<T>(back, terms, term, row, rows, key_head, dk, 1 / rules.root, shared.keys);
    store_key_sums<T>(back, terms, term, row, rows, value_head, dv, 1, shared.values);
}

bool shares_prefixes(const attention &op) {
    for (int i = 0; i < op.segment_count; i++)
        if (op.host_segments[i].past > 0)
            return true;
    return false;
}

// Few key heads make few and long blocks, which leave the device idle at the end. Their queries'
// heads are then divided among as many blocks as `scratch` has room for: one for every two heads.
key_terms plan_terms(const cuda_context *context, const attention_backward &back, bool prefixes) {
    const attention &op = back.forward;
    int64_t blocks = divide_up(op.rows, TILE) * op.kv_heads;
    int64_t wanted = divide_up((prefixes ? 32 : 8) * context->processors, blocks);
    int count = static_cast<int>(smaller(wanted, op.heads / op.kv_heads / 2));
    if (count < 2)
        return {nullptr, 1};
    return {back.scratch + op.rows * op.heads * ATTENTION_SCRATCH_EXTRA, count};
}

template <typename T, int D, bool HOPPER>
void launch(cuda_context *context, const attention_backward &back, key_terms terms, bool prefixes) {
    const attention &op = back.forward;
    cuda_launch(context, query_kernel<T, D, HOPPER>, query_block<T, D, HOPPER>::shape(op, 2), back);
    dim3 grid(slot<TILE>::count(op) * op.kv_heads * terms.count, prefixes ? 2 : 1);
    cuda_launch(context, key_kernel<T, D, HOPPER>, {grid, WARPGROUP, sizeof(key_memory<D>)}, back,
                terms);
}

// Returns the terms that are left to add up.
key_terms backward_apart(cuda_context *context, const attention_backward &back) {
    int head_size = back.forward.head_size;
    bool prefixes = shares_prefixes(back.forward);
    key_terms terms = plan_terms(context, back, prefixes);
    if (head_size > 128) {
        backward_256(context, back, terms, prefixes);
    } else if (!context->hopper) {
        FOR_HEAD_SIZE_TO_128(context, head_size, launch, false)(context, back, terms, prefixes);
    } else if (head_size <= TILE) {
        FOR_DTYPE(context, launch, TILE, true)(context, back, terms, prefixes);
    } else {
        backward_queries_hopper(context, back);
        backward_keys_hopper(context, back, terms, prefixes);
    }
    return terms;
}

} // namespace

void cuda_attention_backward(backend *base, const attention_backward *op) {
    cuda_context *context = cuda_of(base);
    if (op->forward.rows == 0)
        return;
    backward_deltas(context, *op);
    if (context->hopper && suits_fused_hopper(op->forward))
        attention_prepare_backward(context, *op, {}, backward_fused_hopper(context, *op));
    else
        attention_prepare_backward(context, *op, backward_apart(context, *op), {});
}
