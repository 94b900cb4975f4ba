// The backward pass of attention over packed segments.
//
// With weights P and their gradients dP = dY V^T, the scores' gradients are dS = P (dP - delta),
// where a row's delta is dY . Y. One kernel owns queries and sums dQ = dS K. Another owns keys and
// sums dK = dS^T Q and dV = P^T dY. Each computes P for itself, so that every sum has one owner and
// one order.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/prepare.cuh"
#include "cuda/attention/queries.cuh"

namespace {

// Blocks on a multiprocessor.
template <int D> constexpr int QUERY_RESIDENT = D == 64 ? 4 : 2;
template <int D> constexpr int KEY_RESIDENT = D == 64 ? 3 : 2;

// The four lanes that have a row call this together.
template <typename T, int D>
DEVICE float row_delta(const attention_backward &back, int64_t row, int head, bool present) {
    const attention &op = back.forward;
    int64_t start = (row * op.heads + head) * op.head_size;
    float sum = 0;
#pragma unroll
    for (int first = 0; first < D; first += 4 * PACK) {
        int column = first + lane_index() % 4 * PACK;
        bool inside = present && column < op.head_size;
        pack y = inside ? pack_load<T>(op.y, start + column) : pack{};
        pack dy = inside ? pack_load<T>(back.dy, start + column) : pack{};
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum = fmaf(y[i], dy[i], sum);
    }
    return warp_sum<4>(sum);
}

template <typename Visit> DEVICE void each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
        visit(i / 4, i % 4);
}

// Leaves the deltas at the start of `scratch`.
template <typename T, int D, bool HOPPER>
__global__ __launch_bounds__(WARPGROUP, QUERY_RESIDENT<D>) void query_kernel(
    const __grid_constant__ attention_backward back) {
    using product = products<T, D, HOPPER>;
    const attention &op = back.forward;
    query_block<T, D, HOPPER, 1> block(op);
    if (block.at.empty())
        return;
    char *queries = block.load(0, op.qkv, op.heads + 2 * op.kv_heads);
    char *dy = block.load(1, back.dy, op.heads);
    block.start_keys();

    // dP - delta cancels most in rows with few keys, where the rounding of Y would show. Those that
    // see just one tile have all of P dP at hand, whose sum is the same delta without it.
    bool one_tile = block.at.own.past + block.at.first == 0;
    float log_sums[2], deltas[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        bool present = sums_row(2 * half) < block.rows();
        int64_t row = block.row() + sums_row(2 * half);
        log_sums[half] = present ? op.log_sums[by_head(op, block.head, row)] : 0;
        deltas[half] = row_delta<T, D>(back, row, block.head, present && !one_tile);
    }

    tile_sums dq[D / TILE] = {};
    block.each_tile([&](uint32_t keys, uint32_t values, int distance) {
        tile_sums p, dp;
        product::start_dots(p, shared_address(queries), keys);
        product::start_dots(dp, shared_address(dy), values);
        product::template finish<1>(p);
        block.rules.adjust(p, block.head, distance);
        each_sum([&](int n, int i) { p[n][i] = block.rules.weight(p[n][i], log_sums[i / 2]); });
        product::finish(dp);
        if (one_tile) {
            each_sum([&](int n, int i) { deltas[i / 2] = fmaf(p[n][i], dp[n][i], deltas[i / 2]); });
            for (float &delta : deltas)
                delta = warp_sum<4>(delta);
        }
        each_sum([&](int n, int i) { p[n][i] *= dp[n][i] - deltas[i / 2]; });
        tile_operand ds;
        tile_round<T>(ds, p);
        product::start_mix(dq, ds, keys);
        product::finish(dq);
    });

    tile_store(qkv_at<T>(op, back.d_qkv, block.row(), block.head), qkv_stride(op), block.rows(),
               op.head_size, dq, queries,
               [scale = 1 / block.rules.root](float sum, int) { return sum * scale; });
#pragma unroll
    for (int i = 0; i < 4; i += 2)
        if (lane_index() % 4 == 0 && sums_row(i) < block.rows())
            back.scratch[by_head(op, block.head, block.row() + sums_row(i))] = deltas[i / 2];
}

// The tiles of queries that see one tile of keys: in its own segment, then in each that shares it.
struct query_walk {
    const attention &op;
    int first_head, end_head;
    int key_position, reach; // no query from `reach` on has one of the keys in its window
    bool shareable;

    int index; // of the segment
    segment in;
    int begin; // this and `first` are rows within it
    int head, first;

    DEVICE query_walk(const attention &op, const slot<TILE> &keys, int window, int first_head,
                      int end_head)
        : op(op), first_head(first_head), end_head(end_head),
          key_position(keys.own.past + keys.first), reach(key_position + TILE - 1 + window),
          shareable(keys.own.past == 0), index(keys.index), in(keys.own), begin(keys.first),
          head(first_head), first(begin) {
    }

    DEVICE int distance() const {
        return in.past + first - key_position;
    }

    // Returns false at the end.
    DEVICE bool advance() {
        first += TILE;
        if (in_reach())
            return true;
        first = begin;
        if (++head < end_head)
            return true;
        head = first_head;
        first = begin = 0;
        while (shareable && ++index < op.segment_count) {
            in = op.segments[index];
            if (in.past == 0)
                break;
            if (in.past > key_position && in_reach())
                return true;
        }
        return false;
    }

  private:
    DEVICE bool in_reach() const {
        return first < in.length && in.past + first < reach;
    }
};

template <int D> struct key_memory {
    char keys[TILE_BYTES<D>], values[TILE_BYTES<D>];
    char queries[2][TILE_BYTES<D>], dy[2][TILE_BYTES<D>];
    float log_sums[2][TILE], deltas[2][TILE];
};

// Rows past the segment are all zeros, and so add nothing.
template <typename T, int D>
DEVICE void load_queries(const attention_backward &back, const query_walk &walk,
                         key_memory<D> &shared, int stage) {
    const attention &op = back.forward;
    int row = walk.in.start + walk.first, rows = walk.in.length - walk.first;
    tile_load<D, WARPGROUP>(shared_address(shared.queries[stage]),
                            qkv_at<T>(op, op.qkv, row, walk.head), qkv_stride(op), rows,
                            op.head_size);
    tile_load<D, WARPGROUP>(shared_address(shared.dy[stage]),
                            head_at<T>(op, back.dy, op.heads, row, walk.head),
                            op.heads * op.head_size, rows, op.head_size);

    static_assert(WARPGROUP == 2 * TILE);
    int own = threadIdx.x % TILE;
    bool is_delta = threadIdx.x >= TILE;
    float *to = (is_delta ? shared.deltas : shared.log_sums)[stage] + own;
    const float *from = (is_delta ? back.scratch : op.log_sums) + by_head(op, walk.head, row + own);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(own < rows ? 4 : 0)
                 : "memory");
}

template <int PANELS>
DEVICE void store_term(float *to, int stride, int rows, int width, const tile_sums (&sums)[PANELS],
                       float scale) {
#pragma unroll
    for (int n = 0; n < PANELS * 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            if (sums_row(i) < rows && n * 8 < width)
                *reinterpret_cast<float2 *>(to + sums_row(i) * stride + sums_column(n, i)) = {
                    sums[n / 8][n % 8][i] * scale, sums[n / 8][n % 8][i + 1] * scale};
}

// A tile of a shared prefix has many times the work of another, and must not be among the last to
// start. So a grid of two layers covers the tiles twice, and its first layer takes only those.
DEVICE bool in_this_layer(const attention &op, const slot<TILE> &at) {
    if (gridDim.y == 1)
        return true;
    bool prefix = at.own.past == 0 && at.index + 1 < op.segment_count &&
                  op.segments[at.index + 1].past > at.first;
    return prefix == (blockIdx.y == 0);
}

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
    load_queries<T>(back, walk, shared, 0);

    tile_sums dk[D / TILE] = {}, dv[D / TILE] = {};
    bool more = true;
    for (int stage = 0; more; stage ^= 1) {
        uint32_t queries = shared_address(shared.queries[stage]);
        uint32_t dy = shared_address(shared.dy[stage]);
        int head = walk.head, distance = walk.distance();
        tiles_wait<HOPPER>();
        more = walk.advance();
        if (more)
            load_queries<T>(back, walk, shared, stage ^ 1);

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

    auto store = [&](const tile_sums(&sums)[D / TILE], int head, float scale, char *spare) {
        if (terms.data)
            store_term(head_at<float>(op, terms.data, 2 * op.kv_heads, term * op.rows + row,
                                      head - op.heads),
                       2 * op.kv_heads * op.head_size, rows, op.head_size, sums, scale);
        else
            tile_store(qkv_at<T>(op, back.d_qkv, row, head), qkv_stride(op), rows, op.head_size,
                       sums, spare, [&](float sum, int) { return sum * scale; });
    };
    store(dk, key_head, 1 / rules.root, shared.keys);
    store(dv, value_head, 1, shared.values);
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
void launch(cuda_context *context, const attention_backward &back) {
    const attention &op = back.forward;
    cuda_launch(context, query_kernel<T, D, HOPPER>, query_block<T, D, HOPPER, 1>::shape(op, 2),
                back);
    bool prefixes = shares_prefixes(op);
    key_terms terms = plan_terms(context, back, prefixes);
    dim3 grid(slot<TILE>::count(op) * op.kv_heads * terms.count, prefixes ? 2 : 1);
    cuda_launch(context, key_kernel<T, D, HOPPER>, {grid, WARPGROUP, sizeof(key_memory<D>)}, back,
                terms);
    attention_prepare_backward(context, back, terms);
}

} // namespace

void cuda_attention_backward(backend *base, const attention_backward *op) {
    cuda_context *context = cuda_of(base);
    int head_size = op->forward.head_size;
    if (op->forward.rows > 0)
        (context->hopper ? FOR_HEAD_SIZE(context, head_size, launch, true)
                         : FOR_HEAD_SIZE(context, head_size, launch, false))(context, *op);
}
