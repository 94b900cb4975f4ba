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

// The arrays are the queries and, when BACKWARD, `dy`.
template <typename T, int CONSUMERS, int STAGES, bool BACKWARD>
struct query_pipeline : pipeline<CONSUMERS, STAGES, query_item> {
    using slots = slot<CONSUMERS * TILE>;
    static constexpr int ARRAYS = BACKWARD ? 2 : 1, ARRAY_STAGES = (CONSUMERS + 1) / 2;

    static __host__ __device__ int items(const attention &op) {
        return slots::count(op) * op.heads;
    }

    // Later rows see more keys, so they go first.
    DEVICE void produce(const attention &op, const void *dy, unsigned *taken) {
        this->each_item(items(op), taken, [&](int number) {
            int reversed = items(op) - 1 - number, kv_head = reversed % op.kv_heads;
            slots at(op, reversed / op.heads);
            query_item item = {first_queries(at, kv_head * (op.heads / op.kv_heads)),
                               reversed % op.heads / op.kv_heads * CONSUMERS};
            if (item.of(op, 0).rows <= 0)
                return;
            item.first = scoring(op).first_tile(item.of(op, 0).position);
            item.last = item.of(op, CONSUMERS - 1).last_key_tile();
            fill_array(op, item);
            if constexpr (BACKWARD)
                fill_array(op, item, dy);
            for (int tile = item.first; tile <= item.last; tile++)
                this->fill([&] { load_keys<T, WIDE>(this->tile(0), op, at.own, kv_head, tile); });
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
        this->release();
        this->skip(ARRAY_STAGES - 1 - own_stage);
        return rows;
    }

  private:
    template <typename... Array>
    DEVICE void fill_array(const attention &op, const query_item &item, Array... array) {
#pragma unroll 1
        for (int first = 0; first < CONSUMERS; first += 2)
            this->fill([&] {
#pragma unroll 1
                for (int consumer = first; consumer < min(first + 2, CONSUMERS); consumer++)
                    item.of(op, consumer).load<T, WIDE>(this->tile(consumer % 2), op, array...);
                if (threadIdx.x == 0)
                    this->note() = item;
            });
    }
};
