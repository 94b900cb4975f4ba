// Attention for the newest token of each sequence, in one kernel.
//
// A block serves one row and up to eight query heads that share their keys: the upper half of an
// mma's rows. It takes the keys in rounds of a few tiles. The warps divide a round's scores by key,
// and its outputs by column, so each output is summed by one warp in the order of forward.cu.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/prepare.cuh"
#include "cuda/attention/softmax.cuh"

namespace {

constexpr int BLOCK_HEADS = 8;
constexpr int FEW_WARPS = 4, MANY_WARPS = 8; // many when a block has a multiprocessor to itself
constexpr int PREFETCH_BYTES = 12 * MIB;     // by all blocks

// A lane's part of 16 weights of one head.
struct alignas(16) step_weights {
    uint32_t low, high;
    float total;
};

template <typename T, int D, int WARPS> struct decoder {
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int WARP_STEPS = MAX_HEAD_SIZE / D; // of keys, in a round
    static constexpr int TILE_WARPS = TILE_STEPS / WARP_STEPS;
    static constexpr int TILES = WARPS / TILE_WARPS;    // in a round
    static constexpr int WARP_PACKS = D / PACK / WARPS; // of the output

    struct memory {
        char tiles[2][TILES][TILE_BYTES<D>]; // by cache_half
        step_weights weights[TILES * TILE_STEPS][WARP];
        float highest[BLOCK_HEADS][WARPS];
        T queries[BLOCK_HEADS][D + PACK]; // padded against bank conflicts
    };

    const attention &op;
    memory &shared = *reinterpret_cast<memory *>(tile_memory());
    scoring rules;
    int warp = threadIdx.x / WARP;
    int own = lane_index() / 4; // the block's head that this lane works on
    int row, kv_head, first_head, heads;
    int position;
    int32_t early_page; // the row's page whose number is this lane's

    uint32_t query[D / STEP][4];
    float offset = FIRST_OFFSET, total = 0;
    float sums[WARP_PACKS][4] = {};

    // Rows vary fastest: neighbours often share their first pages, and then meet in the L2 cache.
    DEVICE explicit decoder(const attention &op)
        : op(op), rules(op), row(blockIdx.x), kv_head(blockIdx.y) {
        int group = op.heads / op.kv_heads, before = blockIdx.z * BLOCK_HEADS;
        first_head = kv_head * group + before;
        heads = min(group - before, BLOCK_HEADS);
    }

    // The first pages are asked for together with the position, which saves a trip to memory.
    DEVICE void locate() {
        early_page =
            lane_index() < op.cache.table_stride ? __ldcg(pages_of(op, row) + lane_index()) : 0;
        position = __ldcg(op.positions + row);
    }

    DEVICE int page_of(int tile) const {
        return tile < WARP ? __shfl_sync(ALL_LANES, early_page, tile) : pages_of(op, row)[tile];
    }

    // Starts to load the round that begins at `first`, as one group of copies.
    DEVICE void load(int half, int first) const {
        int last = position / TILE;
#pragma unroll
        for (int i = 0; i < TILES; i++)
            if (first + i <= last)
                tile_load<D, THREADS, true>(shared_address(shared.tiles[half][i]),
                                            cache_at<T>(op, page_of(first + i), kv_head, half),
                                            op.head_size, position + 1 - (first + i) * TILE,
                                            op.head_size);
        async_commit();
    }

    // A few blocks have too few loads in flight to keep memory busy, so they ask L2 for the whole
    // pages from `tile` on, as far as it has room.
    DEVICE void prefetch(int tile) const {
        int bytes = 2 * TILE * op.head_size * sizeof(T);
        int room = PREFETCH_BYTES / (gridDim.x * gridDim.y * bytes);
        if (warp == 0 && lane_index() >= tile && lane_index() < min(tile + room, position / TILE))
            prefetch_once(cache_at<T>(op, early_page, kv_head, CACHED_KEYS), bytes);
    }

    // The first use of `qkv`. Blocks that share a key and a value each store them, with the same
    // bits.
    DEVICE void prepare() const {
        dependency_wait();
        int page = page_of(position / TILE);
        for (int first = 0; first < heads + 2; first += THREADS / HEAD_LANES) {
            int item = first + threadIdx.x / HEAD_LANES;
            int head = item < heads ? first_head + item
                                    : op.heads + (item - heads) * op.kv_heads + kv_head;
            head_part<T> part(op, item < heads + 2);
            uint4 bits = head_prepare(op, part, row, head, position);
            part.store(item < heads ? shared.queries[item]
                                    : head_in_page<T>(op, page, position, head),
                       bits);
        }
        __syncthreads();
    }

    DEVICE void read_query() {
        const auto *pairs = reinterpret_cast<const uint32_t *>(shared.queries[own]);
#pragma unroll
        for (int pack = 0; pack < D / PACK; pack++) {
            bool present = own < heads && pack * PACK < op.head_size;
            query[pack / 2][pack % 2 * 2] = present ? pairs[4 * pack + lane_index() % 4] : 0;
            query[pack / 2][pack % 2 * 2 + 1] = 0;
        }
    }

    // Scores this warp's keys, and publishes the highest. A tile past the last was not loaded, and
    // the mask replaces whatever came of it.
    DEVICE void score(float (&scores)[WARP_STEPS][4], int first) const {
        uint32_t keys = shared_address(shared.tiles[CACHED_KEYS][warp / TILE_WARPS]);
        tile_place place = matrices_across(warp % TILE_WARPS * WARP_STEPS * STEP);
        float dots[2 * WARP_STEPS][4] = {};
#pragma unroll
        for (int step = 0; step < D / STEP; step++)
#pragma unroll
            for (int n = 0; n < 2 * WARP_STEPS; n += 2) {
                uint32_t b[4];
                load_matrices(b, keys + place.moved(8 * n, 2 * step));
                mma<T>(dots[n], query[step], b[0], b[1]);
                mma<T>(dots[n + 1], query[step], b[2], b[3]);
            }

        float slope = op.slopes ? rules.slope(first_head + min(own, heads - 1)) : 0;
        float highest = -INFINITY;
#pragma unroll
        for (int i = 0; i < 4 * WARP_STEPS; i++) {
            int key = first * TILE + warp * WARP_STEPS * STEP + sums_column(i / 2, i);
            float score = dots[i / 2][i % 2];
            if (op.slopes)
                score = scoring::biased(score, slope, position - key);
            scores[i / 4][i % 4] = rules.masked(score, position - key);
            highest = fmaxf(highest, scores[i / 4][i % 4]);
        }
        highest = warp_max<4>(highest);
        if (lane_index() % 4 == 0)
            shared.highest[own][warp] = highest;
    }

    // Follows the offset through the round's tiles, and publishes this warp's weights.
    DEVICE void weigh(const float (&scores)[WARP_STEPS][4], float (&factors)[TILES]) {
        float own_offset = 0;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float highest = -INFINITY;
#pragma unroll
            for (int i = 0; i < TILE_WARPS; i++)
                highest = fmaxf(highest, shared.highest[own][tile * TILE_WARPS + i]);
            factors[tile] = rules.raise(offset, highest);
            own_offset = tile == warp / TILE_WARPS ? offset : own_offset;
        }
#pragma unroll
        for (int step = 0; step < WARP_STEPS; step++) {
            float w[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                w[i] = rules.weight(scores[step][i], own_offset);
            shared.weights[warp * WARP_STEPS + step][lane_index()] = {
                pair_round<T>(w[0], w[1]), pair_round<T>(w[2], w[3]),
                step_total(w[0], w[1], w[2], w[3])};
        }
    }

    // Adds one tile of the round to this warp's columns.
    DEVICE void mix(int tile, float factor) {
        total *= factor;
        uint32_t weights[TILE_STEPS][4] = {};
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            step_weights next = shared.weights[tile * TILE_STEPS + step][lane_index()];
            weights[step][0] = next.low;
            weights[step][2] = next.high;
            total += next.total;
        }
        uint32_t values = shared_address(shared.tiles[CACHED_VALUES][tile]);
        tile_place place(lane_index(), warp * WARP_PACKS);
#pragma unroll
        for (int n = 0; n < WARP_PACKS; n++) {
            sums[n][0] *= factor;
            sums[n][1] *= factor;
        }
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step += 2)
#pragma unroll
            for (int n = 0; n < WARP_PACKS; n++) {
                uint32_t b[4];
                load_matrices_transposed(b, values + place.moved(step * STEP, n));
                mma<T>(sums[n], weights[step], b[0], b[1]);
                mma<T>(sums[n], weights[step + 1], b[2], b[3]);
            }
    }

    // Keys load while values are in use, and values while keys are.
    DEVICE void round(int first) {
        float scores[WARP_STEPS][4], factors[TILES];
        async_wait<1>();
        __syncthreads();
        score(scores, first);
        __syncthreads();
        load(CACHED_KEYS, first + TILES);
        weigh(scores, factors);
        async_wait<1>();
        __syncthreads();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            if (first + tile <= position / TILE)
                mix(tile, factors[tile]);
        __syncthreads();
        load(CACHED_VALUES, first + TILES);
    }

    DEVICE void attend() {
        int first = rules.first_tile(position), last = position / TILE;
        bool newest_comes_first = last < first + TILES;
        if (newest_comes_first)
            prepare();
        load(CACHED_KEYS, first);
        load(CACHED_VALUES, first);
        if (!newest_comes_first)
            prepare();
        if constexpr (WARPS == MANY_WARPS)
            prefetch(first + TILES);
        read_query();
        for (; first <= last; first += TILES)
            round(first);
    }

    DEVICE void store() const {
        row_end end(position < 0 ? 1 : total, offset);
        if (own >= heads)
            return;
        T *y = head_at<T>(op, op.y, op.heads, row, first_head + own);
#pragma unroll
        for (int n = 0; n < WARP_PACKS; n++) {
            int column = sums_column(warp * WARP_PACKS + n, 0);
            if (column < op.head_size)
                *reinterpret_cast<uint32_t *>(y + column) =
                    pair_round<T>(end.output(sums[n][0]), end.output(sums[n][1]));
        }
        if (op.log_sums && warp == 0 && lane_index() % 4 == 0)
            op.log_sums[by_head(op, first_head + own, row)] = end.log_sum;
    }
};

template <typename T, int D, int WARPS>
__global__ __launch_bounds__(WARPS *WARP,
                             16 / WARPS) void decode_kernel(const __grid_constant__ attention op) {
    decoder<T, D, WARPS> block(op);
    dependency_trigger();
    block.locate();
    if (block.position >= 0)
        block.attend();
    else
        dependency_wait();
    block.store();
}

template <typename T, int D, int WARPS>
void launch(cuda_context *context, const attention &op, dim3 grid) {
    cuda_launch(context, decode_kernel<T, D, WARPS>,
                {grid, WARPS * WARP, sizeof(typename decoder<T, D, WARPS>::memory), true}, op);
}

} // namespace

void cuda_attention_decode(backend *base, const attention *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows == 0)
        return;
    dim3 grid(blocks_for(op->rows, 1), op->kv_heads,
              blocks_for(op->heads / op->kv_heads, BLOCK_HEADS));
    int64_t blocks = op->rows * grid.y * grid.z;
    bool few_blocks = blocks <= 2 * context->processors;
    (few_blocks ? FOR_HEAD_SIZE(context, op->head_size, launch, MANY_WARPS)
                : FOR_HEAD_SIZE(context, op->head_size, launch, FEW_WARPS))(context, *op, grid);
}
