// A block that owns queries, and streams past them the keys and values that they see.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/attention/softmax.cuh"

// Where a tile of the keys that a segment sees starts, when there is no cache.
DEVICE int key_row(const segment &own, int tile) {
    int position = tile * TILE;
    return (position < own.past ? own.source : own.start - own.past) + position;
}

// A tile of the keys that a segment sees, and that of the values.
template <typename T> struct key_tile {
    const T *keys;
    int stride, to_values, rows;

    DEVICE key_tile(const attention &op, const segment &own, int kv_head, int tile) {
        if (op.cache.data) {
            keys = cache_at<T>(op, pages_of(op, own.source)[tile], kv_head, CACHED_KEYS);
            stride = op.head_size;
            to_values = PAGE_TOKENS * op.head_size;
        } else {
            keys = qkv_at<T>(op, op.qkv, key_row(own, tile), op.heads + kv_head);
            stride = qkv_stride(op);
            to_values = op.kv_heads * op.head_size;
        }
        rows = own.past + own.length - tile * TILE;
    }

    // Starts to load one of the two.
    template <int D, int THREADS = WARPGROUP>
    DEVICE void load(uint32_t to, const attention &op, int half) const {
        tile_load<D, THREADS>(to, keys + half * to_values, stride, rows, op.head_size);
    }
};

// Starts to load a tile of keys, and right after it that of the values.
template <typename T, int D>
DEVICE void load_keys(uint32_t to, const attention &op, const segment &own, int kv_head, int tile) {
    key_tile<T> from(op, own, kv_head, tile);
    from.template load<D>(to, op, CACHED_KEYS);
    from.template load<D>(to + TILE_BYTES<D>, op, CACHED_VALUES);
}

// Keeps the compiler from working out all the multiples of a stride ahead of a loop. A warpgroup
// that only loads has no registers for them.
DEVICE int opaque(int stride) {
    asm volatile("" : "+r"(stride));
    return stride;
}

// One head of up to TILE rows of a segment.
struct query_tile {
    int row, position; // of the first
    int rows;          // that the segment has from there on; may be none, or more than a tile
    int head;

    DEVICE int last_key_tile() const {
        return (position + min(rows, TILE) - 1) / TILE;
    }

    // Whether the segment has every key of that tile.
    DEVICE bool has_whole_keys(int tile) const {
        return (tile + 1) * TILE <= position + rows;
    }

    DEVICE query_tile below(int down) const {
        return {row + down, position + down, rows - down, head};
    }

    // These start to load the tile's queries, and its part of an array that is shaped like `y`.
    template <typename T, int D, int THREADS = WARPGROUP>
    DEVICE void load(uint32_t to, const attention &op) const {
        tile_load<D, THREADS>(to, qkv_at<T>(op, op.qkv, row, head), opaque(qkv_stride(op)), rows,
                              op.head_size);
    }

    template <typename T, int D, int THREADS = WARPGROUP>
    DEVICE void load(uint32_t to, const attention &op, const void *array) const {
        tile_load<D, THREADS>(to, head_at<T>(op, array, op.heads, row, head),
                              opaque(op.heads * op.head_size), rows, op.head_size);
    }

    // A thread's two rows of an array such as `log_sums`.
    DEVICE void load_rows(float (&to)[2], const attention &op, const float *array) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int own = sums_row(2 * half);
            to[half] = own < rows ? array[by_head(op, head, row + own)] : 0;
        }
    }

    // Stores a thread's part of the outputs. They pass through a spare tile.
    template <typename T, int PANELS>
    DEVICE void store(const attention &op, const tile_sums (&sums)[PANELS],
                      const row_weights (&merged)[2], char *spare) const {
        row_end ends[2] = {row_end(merged[0]), row_end(merged[1])};
        tile_store(head_at<T>(op, op.y, op.heads, row, head), op.heads * op.head_size, rows,
                   op.head_size, sums, spare,
                   [&](float sum, int i) { return ends[i / 2].output(sum); });
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            if (op.log_sums && lane_index() % 4 == 0 && sums_row(i) < rows)
                op.log_sums[by_head(op, head, row + sums_row(i))] = ends[i / 2].log_sum;
    }

    // Stores a thread's part of dS K, which the scores' scale makes the queries' gradient.
    template <typename T, int PANELS>
    DEVICE void store_gradient(const attention_backward &back, const tile_sums (&sums)[PANELS],
                               char *spare) const {
        const attention &op = back.forward;
        tile_store(qkv_at<T>(op, back.d_qkv, row, head), qkv_stride(op), rows, op.head_size, sums,
                   spare, [scale = 1 / scoring(op).root](float sum, int) { return sum * scale; });
    }
};

template <int ROWS> DEVICE query_tile first_queries(const slot<ROWS> &at, int head) {
    return {at.own.start + at.first, at.own.past + at.first, at.own.length - at.first, head};
}

// One warpgroup with one tile of queries. Shared memory starts with two stages, each a tile of keys
// and one of values; the kernel's own tiles follow.
template <typename T, int D, bool HOPPER> struct query_block {
    static constexpr int STAGE_BYTES = 2 * TILE_BYTES<D>;

    // `arrays` is how many the kernel loads with `load`.
    static launch_shape shape(const attention &op, int arrays) {
        return {slot<TILE>::count(op) * op.heads, WARPGROUP,
                static_cast<size_t>(2 * STAGE_BYTES + arrays * TILE_BYTES<D>)};
    }

    const attention &op;
    scoring rules;
    slot<TILE> at;
    query_tile queries;
    int kv_head;

    // Later rows see more keys, so they go first.
    DEVICE explicit query_block(const attention &op)
        : op(op), rules(op), at(op, (gridDim.x - 1 - blockIdx.x) / op.heads),
          queries(first_queries(at, blockIdx.x % op.heads)),
          kv_head(queries.head / (op.heads / op.kv_heads)) {
    }

    // Starts to load the kernel's nth tile, as `query_tile::load` does, and returns it.
    template <typename... Array> DEVICE char *load(int nth, Array... array) const {
        char *tile = tile_memory() + 2 * STAGE_BYTES + nth * TILE_BYTES<D>;
        queries.load<T, D>(shared_address(tile), op, array...);
        return tile;
    }

    DEVICE void start_keys() const {
        start_stage(rules.first_tile(queries.position));
    }

    // After `start_keys`, calls `visit(keys, values, tile)` for each tile that the queries see, in
    // order. Afterwards no tile is being read.
    template <typename Visit> DEVICE void each_tile(Visit visit) const {
        int last = queries.last_key_tile();
        for (int tile = rules.first_tile(queries.position); tile <= last; tile++) {
            tiles_wait<HOPPER>();
            if (tile < last)
                start_stage(tile + 1);
            visit(stage(tile), stage(tile) + TILE_BYTES<D>, tile);
        }
        __syncthreads();
    }

  private:
    static DEVICE uint32_t stage(int tile) {
        return shared_address(tile_memory()) + (tile & 1) * STAGE_BYTES;
    }

    DEVICE void start_stage(int tile) const {
        load_keys<T, D>(stage(tile), op, at.own, kv_head, tile);
    }
};
