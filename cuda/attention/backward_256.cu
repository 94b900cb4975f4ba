// The backward pass for heads wider than 128. backward.cu has the mathematics. Here the gradients
// of keys and those of values have separate owners too.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/keys.cuh"
#include "cuda/attention/query_stream.cuh"

namespace {

template <bool HOPPER> using backward_stream = tile_stream<HOPPER, 2>;
template <typename T, bool HOPPER>
using value_first_source = key_source<T, backward_stream<HOPPER>, CACHED_VALUES>;

// dots = own * (the stream's next tile)^T. Returns that tile.
template <typename T, bool HOPPER, typename Source>
DEVICE uint32_t next_dots(tile_sums &dots, const char *own, backward_stream<HOPPER> &stream,
                          Source &source) {
    using product = products<T, WIDEST, HOPPER>;
    uint32_t tile = stream.next(source);
    product::start_dots(dots, shared_address(own), tile);
    stream.refill(source);
    product::finish(dots);
    return tile;
}

template <typename T, bool HOPPER>
__global__
__launch_bounds__(backward_stream<HOPPER>::THREADS,
                  1) void query_256_kernel(const __grid_constant__ attention_backward back) {
    if constexpr (IS_COMPILED<HOPPER>) {
        using product = products<T, WIDEST, HOPPER>;
        const attention &op = back.forward;
        backward_stream<HOPPER> stream;
        value_first_source<T, HOPPER> source(op);
        if (source.at.empty())
            return;
        source.load_own(0);
        source.load_own(1, back.dy);
        stream.start(source);
        scoring rules(op);
        int group = stream.group();
        query_tile own = source.top.below(group * TILE);
        float log_sums[2], deltas[2];
        own.load_rows(log_sums, op, op.log_sums);
        own.load_rows(deltas, op, back.scratch);

        tile_sums dq[WIDEST_PANELS] = {};
        for (int tile = source.first; tile <= source.last; tile++) {
            tile_sums p, dp;
            next_dots<T>(dp, stream.own(group, 1), stream, source);
            uint32_t keys = next_dots<T>(p, stream.own(group, 0), stream, source);
            rules.adjust(p, own.head, own.position - tile * TILE);
            each_sum([&](int n, int i) {
                p[n][i] = rules.weight(p[n][i], log_sums[i / 2]) * (dp[n][i] - deltas[i / 2]);
            });
            tile_operand ds;
            tile_round<T>(ds, p);
            product::start_mix(dq, ds, keys);
            product::finish(dq);
        }
        __syncthreads();
        own.store_gradient<T>(back, dq, stream.own(group, 0));
    }
}

// What goes with a tile of queries and its `dy`.
struct alignas(16) query_note {
    float log_sums[TILE], deltas[TILE];
    int head;
    int distances[2]; // from each warpgroup's keys
    int last;
};

// Queries and `dy` alternate in the stream. The one that a sum is made of comes second.
template <typename T, typename Stream, int HALF> struct query_source {
    const attention_backward &back;
    query_walk walk;
    query_note *notes; // [2]
    int own_segment;
    int loaded = 0;
    bool more = true;

    DEVICE void operator()(uint32_t to) {
        if (!more)
            return;
        bool second = loaded & 1;
        query_note &note = notes[loaded++ >> 1 & 1];
        query_tile tile = walk.tile();
        if (second == (HALF == CACHED_KEYS))
            tile.load<T, WIDEST, Stream::THREADS>(to, back.forward);
        else
            tile.load<T, WIDEST, Stream::THREADS>(to, back.forward, back.dy);
        if (second) {
            more = walk.advance();
            if (threadIdx.x == 0)
                note.last = !more;
            return;
        }
        if (threadIdx.x < WARPGROUP)
            load_row_numbers(back, tile, note.log_sums, note.deltas);
        if (threadIdx.x == 0) {
            bool sees_lower = walk.index == own_segment || walk.in.past > walk.key_position + TILE;
            note.head = walk.head;
            note.distances[0] = walk.distance();
            note.distances[1] = sees_lower ? walk.distance() - TILE : OUT_OF_SIGHT;
        }
    }
};

// One term of the gradients of a slot's keys, or of its values. Scores are transposed here, with a
// row for each key.
template <typename T, bool HOPPER, int HALF>
DEVICE void sum_half(const attention_backward &back, key_terms terms, int number) {
    using product = products<T, WIDEST, HOPPER>;
    using stream_type = backward_stream<HOPPER>;
    const attention &op = back.forward;
    int term = number % terms.count, kv_head = number / terms.count % op.kv_heads;
    slot<stream_type::ROWS> at(op, number / terms.count / op.kv_heads);
    if (at.empty() || !in_this_layer(op, at))
        return;

    stream_type stream;
    int row = at.own.start + at.first, rows = at.own.length - at.first;
#pragma unroll 1
    for (int group = 0; group < stream.GROUPS; group++)
#pragma unroll 1
        for (int half = 0; half < (HALF == CACHED_KEYS ? 2 : 1); half++)
            tile_load<WIDEST, stream_type::THREADS>(
                shared_address(stream.own(group, half)),
                qkv_at<T>(op, op.qkv, row + group * TILE, op.heads + half * op.kv_heads + kv_head),
                qkv_stride(op), rows - group * TILE, op.head_size);
    scoring rules(op);
    int sharing = op.heads / op.kv_heads, group = stream.group();
    query_source<T, stream_type, HALF> source = {
        back,
        {op, at, rules.window, kv_head * sharing + sharing * term / terms.count,
         kv_head * sharing + sharing * (term + 1) / terms.count},
        reinterpret_cast<query_note *>(tile_memory() + stream.BYTES),
        at.index};
    stream.start(source);

    tile_sums sums[WIDEST_PANELS] = {};
    for (int step = 0, more = true; more; step ^= 1) {
        const query_note &note = source.notes[step];
        tile_sums p, dp;
        uint32_t second = 0;
        if constexpr (HALF == CACHED_KEYS) {
            next_dots<T>(dp, stream.own(group, CACHED_VALUES), stream, source);
            second = next_dots<T>(p, stream.own(group, CACHED_KEYS), stream, source);
        } else {
            next_dots<T>(p, stream.own(group, CACHED_KEYS), stream, source);
        }
        rules.adjust<true>(p, note.head, note.distances[group]);
        each_sum([&](int n, int i) {
            p[n][i] = rules.weight(p[n][i], note.log_sums[sums_column(n, i)]);
            if constexpr (HALF == CACHED_KEYS)
                p[n][i] *= dp[n][i] - note.deltas[sums_column(n, i)];
        });
        tile_operand weights;
        tile_round<T>(weights, p);
        if constexpr (HALF == CACHED_VALUES)
            second = stream.next(source);
        product::start_mix(sums, weights, second);
        if constexpr (HALF == CACHED_VALUES)
            stream.refill(source);
        more = !__shfl_sync(ALL_LANES, note.last, 0);
        product::finish(sums);
    }
    __syncthreads();
    store_key_sums<T>(back, terms, term, row + group * TILE, rows - group * TILE,
                      op.heads + HALF * op.kv_heads + kv_head, sums,
                      HALF == CACHED_KEYS ? 1 / rules.root : 1, stream.own(group, 0));
}

template <typename T, bool HOPPER>
__global__ __launch_bounds__(backward_stream<HOPPER>::THREADS,
                             1) void key_256_kernel(const __grid_constant__ attention_backward back,
                                                    key_terms terms) {
    if constexpr (IS_COMPILED<HOPPER>) {
        if (blockIdx.x % 2 == CACHED_KEYS)
            sum_half<T, HOPPER, CACHED_KEYS>(back, terms, blockIdx.x / 2);
        else
            sum_half<T, HOPPER, CACHED_VALUES>(back, terms, blockIdx.x / 2);
    }
}

template <typename T, bool HOPPER>
void launch(cuda_context *context, const attention_backward &back, key_terms terms, bool prefixes) {
    using stream = backward_stream<HOPPER>;
    const attention &op = back.forward;
    cuda_launch(context, query_256_kernel<T, HOPPER>, value_first_source<T, HOPPER>::shape(op),
                back);
    dim3 grid(2 * slot<stream::ROWS>::count(op) * op.kv_heads * terms.count, prefixes ? 2 : 1);
    cuda_launch(context, key_256_kernel<T, HOPPER>,
                {grid, stream::THREADS, stream::BYTES + 2 * sizeof(query_note)}, back, terms);
}

} // namespace

void backward_256(cuda_context *context, const attention_backward &back, key_terms terms,
                  bool prefixes) {
    FOR_GENERATION(context, launch)(context, back, terms, prefixes);
}
