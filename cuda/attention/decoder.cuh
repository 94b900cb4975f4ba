// The newest token of one sequence attends to a range of its keys.
//
// A block serves up to eight query heads that share their keys: the upper half of an mma's rows. It
// takes the keys in rounds of a few tiles. The warps divide a round's scores by key, and its
// outputs by column, so each output is summed by one warp in the order of forward.cu.
#pragma once

#include <algorithm>

#include "cuda/attention/prepare.cuh"
#include "cuda/attention/softmax.cuh"

constexpr int BLOCK_HEADS = 8;
constexpr int FEW_WARPS = 4, MANY_WARPS = 8; // many when a block has a multiprocessor to itself

// Up to BLOCK_HEADS query heads of one key head.
struct head_block {
    int kv_head, first, heads;

    static __host__ __device__ int count(const attention &op) {
        return op.kv_heads * ((op.heads / op.kv_heads + BLOCK_HEADS - 1) / BLOCK_HEADS);
    }

    DEVICE head_block(const attention &op, int number) : kv_head(number % op.kv_heads) {
        int group = op.heads / op.kv_heads, before = number / op.kv_heads * BLOCK_HEADS;
        first = kv_head * group + before;
        heads = min(group - before, BLOCK_HEADS);
    }
};

// Tiles `first` to `last` of a row, and their pages. A warp holds the numbers of the pages from
// tile `base` on. It asks for them before the range is known, which saves a trip to memory.
struct key_range {
    const int32_t *pages;
    int base, first, last;
    int32_t held;

    DEVICE key_range(const attention &op, int row, int base)
        : pages(pages_of(op, row)), base(base) {
        int tile = base + lane_index();
        held = tile < op.cache.table_stride ? __ldcg(pages + tile) : 0;
    }

    DEVICE int page(int tile) const {
        return tile - base < WARP ? __shfl_sync(ALL_LANES, held, tile - base) : pages[tile];
    }

    // Asks L2 for the pages of tiles `from` up to `end`, but for no more than `most`.
    template <typename T>
    DEVICE void prefetch(const attention &op, int kv_head, int from, int end, int most) const {
        int tile = base + lane_index();
        if (threadIdx.x < WARP && tile >= from && tile < min(end, from + most))
            prefetch_once(cache_at<T>(op, held, kv_head, CACHED_KEYS),
                          2 * TILE * op.head_size * sizeof(T));
    }
};

// A few blocks have too few loads in flight to keep memory busy, so they prefetch pages. This is
// how many L2 has room for from each.
template <typename T> __host__ __device__ int prefetch_room(const attention &op, int blocks) {
    constexpr int ALL_BYTES = 16 * MIB;
    return ALL_BYTES / static_cast<int>(2 * TILE * op.head_size * sizeof(T)) / blocks;
}

// A lane's part of 16 weights of one head.
struct alignas(16) step_weights {
    uint32_t low, high;
    float total;
};

// DEPTH multiplies the keys of a round, and so the loads in flight and the shared memory.
template <typename T, int D, int WARPS, int DEPTH = 1> struct decoder {
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int WARP_STEPS = std::max(DEPTH * 128 / D, 1); // of keys, in a round
    static constexpr int TILE_WARPS = TILE_STEPS / WARP_STEPS;
    static constexpr int TILES = WARPS / TILE_WARPS;    // in a round
    static constexpr int WARP_PACKS = D / PACK / WARPS; // of the output

    struct memory {
        char tiles[2][TILES][TILE_BYTES<D>]; // by cache_half
        float highest[BLOCK_HEADS][WARPS];
        union {
            T queries[BLOCK_HEADS]
                     [D + PACK]; // before the first round; padded against bank conflicts
            step_weights weights[TILES * TILE_STEPS][WARP];
        };
    };

    static_assert(PARTITION_TILES % TILES == 0);

    const attention &op;
    const key_range &keys;
    memory &shared = *reinterpret_cast<memory *>(tile_memory());
    scoring rules;
    head_block block;
    int warp = threadIdx.x / WARP;
    int head = lane_index() / 4; // the one of the block that this lane works on
    int row, position;

    uint32_t query[D / STEP][4];
    row_weights running; // this and `sums` are of the partition in hand
    float sums[WARP_PACKS][4] = {};

    DEVICE decoder(const attention &op, head_block block, int row, int position,
                   const key_range &keys)
        : op(op), keys(keys), rules(op), block(block), row(row), position(position) {
    }

    // Starts to load the round that begins at `first`, as one group of copies.
    DEVICE void load(int half, int first) const {
#pragma unroll
        for (int i = 0; i < TILES; i++)
            if (first + i <= keys.last)
                tile_load<D, THREADS, true>(
                    shared_address(shared.tiles[half][i]),
                    cache_at<T>(op, keys.page(first + i), block.kv_head, half), op.head_size,
                    position + 1 - (first + i) * TILE, op.head_size);
        async_commit();
    }

    // The first use of `qkv`. Blocks that share a key and a value each store them, with the same
    // bits.
    DEVICE void prepare(bool has_newest) const {
        head_turns turns = head_part<T, D>(op, true).turns(op, position);
        dependency_wait();
        int page = keys.page(keys.last), items = block.heads + (has_newest ? 2 : 0);
        for (int first = 0; first < items; first += THREADS / HEAD_LANES<D>) {
            int item = first + threadIdx.x / HEAD_LANES<D>;
            int from = item < block.heads
                           ? block.first + item
                           : op.heads + (item - block.heads) * op.kv_heads + block.kv_head;
            head_part<T, D> part(op, item < items);
            uint4 bits = head_prepare(op, part, row, from,
                                      part.load(qkv_at<T>(op, op.qkv, row, from)), turns);
            part.store(item < block.heads ? shared.queries[item]
                                          : head_in_page<T>(op, page, position, from),
                       bits);
        }
        __syncthreads();
    }

    DEVICE void read_query() {
        const auto *pairs = reinterpret_cast<const uint32_t *>(shared.queries[head]);
#pragma unroll
        for (int pack = 0; pack < D / PACK; pack++) {
            bool present = head < block.heads && pack * PACK < op.head_size;
            query[pack / 2][pack % 2 * 2] = present ? pairs[4 * pack + lane_index() % 4] : 0;
            query[pack / 2][pack % 2 * 2 + 1] = 0;
        }
    }

    // Scores this warp's keys, and publishes the highest. A tile past the last was not loaded, and
    // the mask replaces whatever came of it.
    DEVICE void score(float (&scores)[WARP_STEPS][4], int first) const {
        uint32_t tile = shared_address(shared.tiles[CACHED_KEYS][warp / TILE_WARPS]);
        tile_place place = matrices_across(warp % TILE_WARPS * WARP_STEPS * STEP);
        float dots[2 * WARP_STEPS][4] = {};
#pragma unroll
        for (int step = 0; step < D / STEP; step++)
#pragma unroll
            for (int n = 0; n < 2 * WARP_STEPS; n += 2) {
                uint32_t b[4];
                load_matrices(b, tile + place.moved(8 * n, 2 * step));
                mma<T>(dots[n], query[step], b[0], b[1]);
                mma<T>(dots[n + 1], query[step], b[2], b[3]);
            }

        float slope = op.slopes ? rules.slope(block.first + min(head, block.heads - 1)) : 0;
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
            shared.highest[head][warp] = highest;
    }

    // Follows the offset through the round's tiles, and publishes this warp's weights.
    DEVICE void weigh(const float (&scores)[WARP_STEPS][4], float (&factors)[TILES]) {
        float own_offset = 0;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float highest = -INFINITY;
#pragma unroll
            for (int i = 0; i < TILE_WARPS; i++)
                highest = fmaxf(highest, shared.highest[head][tile * TILE_WARPS + i]);
            factors[tile] = rules.raise(running.offset, highest);
            own_offset = tile == warp / TILE_WARPS ? running.offset : own_offset;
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
        running.total *= factor;
        uint32_t weights[TILE_STEPS][4] = {};
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            step_weights next = shared.weights[tile * TILE_STEPS + step][lane_index()];
            weights[step][0] = next.low;
            weights[step][2] = next.high;
            running.total += next.total;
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
            if (first + tile <= keys.last)
                mix(tile, factors[tile]);
        __syncthreads();
        load(CACHED_VALUES, first + TILES);
    }

    // Comes before the first round.
    DEVICE void start() {
        bool has_newest = keys.last == position / TILE;
        bool newest_comes_first = has_newest && keys.last < keys.first + TILES;
        if (newest_comes_first)
            prepare(has_newest);
        load(CACHED_KEYS, keys.first);
        load(CACHED_VALUES, keys.first);
        if (!newest_comes_first)
            prepare(has_newest);
        read_query();
    }

    // Where the first round in which the row sees a key starts. Rounds start at multiples of TILES,
    // so that none has tiles of two partitions.
    static DEVICE int first_tile(const attention &op, int position) {
        return scoring(op).first_tile(position) / TILES * TILES;
    }

    // Of the pair of sums[n] that this lane has.
    DEVICE int column(int n) const {
        return sums_column(warp * WARP_PACKS + n, 0);
    }
};
