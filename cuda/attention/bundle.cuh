// The newest tokens of several sequences attend to a partition that they share, and read it once.
//
// Their heads are the rows of a product as in forward.cu, 16 in each warp. All of them see every
// key of the partition, so nothing is masked.
#pragma once

#include "cuda/attention/decoder.cuh"
#include "cuda/attention/work_list.cuh"

// The most rows that a block can serve. A power of two, as most groups of samples are.
inline int bundle_rows(const attention &op) {
    int rows = 1;
    while (2 * rows * smaller(op.heads / op.kv_heads, BLOCK_HEADS) <= TILE)
        rows *= 2;
    return rows;
}

template <typename T, int D> struct bundle_decoder {
    using product = products<T, D, false>;

    struct memory {
        char tiles[2][TILE_BYTES<D>]; // by cache_half
        char queries[TILE_BYTES<D>];
    };

    const attention &op;
    head_block block;
    work_item item;
    const key_range &keys;
    memory &shared = *reinterpret_cast<memory *>(tile_memory());
    int queries = item.rows * block.heads;

    DEVICE int row_of(int query) const {
        return item.row + query / block.heads;
    }
    DEVICE int head_of(int query) const {
        return block.first + query % block.heads;
    }

    // Starts a load, as one group of copies.
    DEVICE void load(int half, int tile) const {
        if (tile <= keys.last)
            tile_load<D, WARPGROUP, true>(shared_address(shared.tiles[half]),
                                          cache_at<T>(op, keys.page(tile), block.kv_head, half),
                                          op.head_size, TILE, op.head_size);
        async_commit();
    }

    DEVICE void store_query(const head_part<T, D> &part, int query, uint4 bits) const {
        auto quartet = [&](int column) {
            char *pack = shared.queries + tile_place(query, column / PACK).offset;
            return reinterpret_cast<uint2 *>(pack + column % PACK * sizeof(T));
        };
        if (part.present) {
            *quartet(part.low) = {bits.x, bits.y};
            *quartet(part.high) = {bits.z, bits.w};
        }
    }

    // The first use of `qkv`. The same lanes take all of a row's heads, and ask for them at once.
    DEVICE void prepare() const {
        for (int pack = threadIdx.x; pack < sizeof shared.queries / sizeof(uint4);
             pack += WARPGROUP)
            reinterpret_cast<uint4 *>(shared.queries)[pack] = {};
        __syncthreads();
        for (int first = 0; first < item.rows; first += WARPGROUP / HEAD_LANES<D>) {
            int member = first + threadIdx.x / HEAD_LANES<D>, row = item.row + member;
            head_part<T, D> part(op, member < item.rows);
            head_turns turns = part.turns(op, part.present ? __ldcg(op.positions + row) : 0);
            dependency_wait();
            uint4 bits[BLOCK_HEADS];
#pragma unroll
            for (int i = 0; i < BLOCK_HEADS; i++)
                bits[i] =
                    part.load(qkv_at<T>(op, op.qkv, row, block.first + min(i, block.heads - 1)));
#pragma unroll
            for (int i = 0; i < BLOCK_HEADS; i++)
                if (i < block.heads)
                    store_query(part, member * block.heads + i,
                                head_prepare(op, part, row, block.first + i, bits[i], turns));
        }
    }

    DEVICE void add_bias(const scoring &rules, tile_sums &scores, int tile) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = min(sums_row(2 * half), queries - 1);
            float slope = rules.slope(head_of(query));
            int distance = __ldcg(op.positions + row_of(query)) - tile * TILE;
#pragma unroll
            for (int i = 0; i < TILE / 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                score = scoring::biased(score, slope, distance - sums_column(i / 2, i));
            }
        }
    }

    // Keys load while values are in use, and values while keys are.
    DEVICE void attend(const partials &to) const {
        load(CACHED_KEYS, keys.first);
        load(CACHED_VALUES, keys.first);
        prepare();

        scoring rules(op);
        bool has_queries = warp_row() < queries;
        tile_sums sums[D / TILE] = {};
        row_weights running[2];
        for (int tile = keys.first; tile <= keys.last; tile++) {
            tile_sums scores;
            tile_operand weights;
            async_wait<1>();
            __syncthreads();
            if (has_queries)
                product::start_dots(scores, shared_address(shared.queries),
                                    shared_address(shared.tiles[CACHED_KEYS]));
            __syncthreads();
            load(CACHED_KEYS, tile + 1);
            if (has_queries) {
                float factors[2];
                if (op.slopes)
                    add_bias(rules, scores, tile);
                weigh_tile(rules, scores, running, factors);
                rescale(sums, factors);
                tile_round<T>(weights, scores);
            }
            async_wait<1>();
            __syncthreads();
            if (has_queries)
                product::start_mix(sums, weights, shared_address(shared.tiles[CACHED_VALUES]));
            __syncthreads();
            load(CACHED_VALUES, tile + 1);
        }
        store(to, sums, running);
    }

    DEVICE void store(const partials &to, const tile_sums (&sums)[D / TILE],
                      const row_weights (&running)[2]) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            row_weights weights = running[half].of_all_lanes();
            int query = sums_row(2 * half);
            if (query >= queries)
                continue;
            int index = to.index(op, row_of(query), head_of(query), item.partition);
            if (lane_index() % 4 == 0)
                to.weights[index] = weights;
#pragma unroll
            for (int n = 0; n < D / PACK; n++) {
                const float *pair = &sums[n / 8][n % 8][2 * half];
                if (n * PACK < op.head_size)
                    *reinterpret_cast<float2 *>(to.sums + index * op.head_size +
                                                sums_column(n, 0)) = {pair[0], pair[1]};
            }
        }
    }
};
