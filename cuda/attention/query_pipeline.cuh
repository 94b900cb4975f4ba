// The pipeline of the Hopper kernels that own queries.
//
// An item gives each consumer a tile of queries, all of one key head: other heads of the same rows
// where there are any, since those see the same keys. It fills stages with their part of each of
// the kernel's arrays, and then one with each tile of keys and values that any of them sees.
#pragma once

#include "cuda/attention/pipeline.cuh"
#include "cuda/attention/queries.cuh"

// The note of an item's first stage. No rows means that no item follows.
struct query_item {
    query_tile origin; // the slot's first rows, and the key head's first query head
    int before;        // tiles of queries from there, counted through the heads and then down
    int first, last;   // tiles of keys

    DEVICE query_tile of(const attention &op, int consumer) const {
        int group = op.heads / op.kv_heads, down = (before + consumer) / group * TILE;
        return {origin.row + down, origin.position + down, origin.rows - down,
                origin.head + (before + consumer) % group};
    }
};

struct query_maps {
    CUtensorMap qkv, cache, dy; // the last two if there are such
};

inline bool map_queries(cuda_context *context, query_maps *maps, const attention &op,
                        const void *dy) {
    return map_heads(context, &maps->qkv, op, op.qkv, qkv_heads(op)) &&
           (!op.cache.data || map_cache(context, &maps->cache, op)) &&
           (!dy || map_heads(context, &maps->dy, op, dy, op.heads));
}

// The arrays are the queries and, when BACKWARD, `dy`. Their rows past a segment are those of the
// next, and reach only sums that are not stored. Keys past a segment must be zeros, so a tile that
// has any is left to the producer's threads, and all others to the copy engine.
template <typename T, int CONSUMERS, int STAGES, bool BACKWARD>
struct query_pipeline : pipeline<CONSUMERS, STAGES, query_item> {
    using slots = slot<CONSUMERS * TILE>;
    static constexpr int ARRAYS = BACKWARD ? 2 : 1, ARRAY_STAGES = (CONSUMERS + 1) / 2;

    static __host__ __device__ int items(const attention &op) {
        return slots::count(op) * op.heads;
    }

    // Later rows see more keys, so they go first.
    DEVICE void produce(const attention &op, const query_maps &maps, unsigned *taken) {
        this->each_item(items(op), taken, [&](int number) {
            int reversed = items(op) - 1 - number, kv_head = reversed % op.kv_heads;
            slots at(op, reversed / op.heads);
            query_item item = {first_queries(at, kv_head * (op.heads / op.kv_heads)),
                               reversed % op.heads / op.kv_heads * CONSUMERS};
            if (item.of(op, 0).rows <= 0)
                return;
            item.first = scoring(op).first_tile(item.of(op, 0).position);
            item.last = item.of(op, CONSUMERS - 1).last_key_tile();
            fill_array(op, item, maps.qkv, [&](int head) { return qkv_place(op, head); });
            if constexpr (BACKWARD)
                fill_array(op, item, maps.dy, [](int head) { return head; });
            for (int tile = item.first; tile <= item.last; tile++)
                if (item.origin.has_whole_keys(tile))
                    fill_keys(op, maps, at.own, kv_head, tile);
                else
                    this->fill(
                        [&] { load_keys<T, WIDE>(this->tile(0), op, at.own, kv_head, tile); });
        });
        this->fill([&] {
            if (threadIdx.x == 0)
                this->note() = {};
        });
    }

    // Calls `visit(own, first_streamed)` for each item in which the consumer has rows. That takes
    // each array, and consumes the tiles of keys from `first_streamed` to the last that `own` sees.
    template <typename Visit> DEVICE void consume(const attention &op, int consumer, Visit visit) {
        for (;;) {
            this->wait();
            query_item item = this->note();
            if (item.origin.rows == 0)
                return;
            query_tile own = item.of(op, consumer);
            if (own.rows > 0) {
                visit(own, item.first);
                this->skip(item.last - own.last_key_tile());
            } else {
                this->skip(ARRAYS * ARRAY_STAGES + item.last + 1 - item.first);
            }
        }
    }

    DEVICE held_tile<WIDE> take_array(int consumer) {
        int own_stage = ARRAY_STAGES > 1 ? consumer / 2 : 0;
        this->skip(own_stage);
        this->wait();
        held_tile<WIDE> rows(this->tile(consumer % 2));
        async_proxy_fence();
        this->release();
        this->skip(ARRAY_STAGES - 1 - own_stage);
        return rows;
    }

    DEVICE void wait_for_keys(const query_tile &own, int tile) const {
        this->wait();
        if (!own.has_whole_keys(tile))
            async_proxy_fence();
    }

  private:
    // `place(head)` is where a head of queries is in a row of the array.
    template <typename Place>
    DEVICE void fill_array(const attention &op, const query_item &item, const CUtensorMap &map,
                           Place place) {
#pragma unroll 1
        for (int first = 0; first < CONSUMERS; first += 2) {
            int tiles = min(CONSUMERS - first, 2);
            this->fill_from_maps(tiles, [&](uint32_t full) {
#pragma unroll 1
                for (int nth = 0; nth < tiles; nth++) {
                    query_tile own = item.of(op, first + nth);
                    copy_head(this->tile(nth), map, {own.row, place(own.head)}, full, false);
                }
                this->note() = item;
            });
        }
    }

    DEVICE void fill_keys(const attention &op, const query_maps &maps, const segment &own,
                          int kv_head, int tile) {
        bool cached = op.cache.data;
        map_place keys = cached ? map_place{0, 2 * kv_head, pages_of(op, own.source)[tile]}
                                : map_place{key_row(own, tile), qkv_place(op, op.heads + kv_head)};
        map_place values = {keys.row, keys.head + (cached ? 1 : op.kv_heads), keys.page};
        this->fill_from_maps(2, [&](uint32_t full) {
            copy_head(this->tile(0), cached ? maps.cache : maps.qkv, keys, full, false);
            copy_head(this->tile(1), cached ? maps.cache : maps.qkv, values, full, false);
        });
    }
};
