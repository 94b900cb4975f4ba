// A block that owns queries, and streams past them the keys and values that they see.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/attention/softmax.cuh"

// One head of GROUPS * TILE rows of a segment, a tile for each warpgroup. Shared memory starts with
// two stages, each a tile of keys and one of values; the kernel's own tiles follow.
template <typename T, int D, bool HOPPER, int GROUPS> struct query_block {
    static constexpr int THREADS = GROUPS * WARPGROUP;
    static constexpr int STAGE_BYTES = 2 * TILE_BYTES<D>;
    using slots = slot<GROUPS * TILE>;

    // `arrays` is how many the kernel loads with `load`.
    static launch_shape shape(const attention &op, int arrays) {
        return {slots::count(op) * op.heads, THREADS,
                static_cast<size_t>(2 * STAGE_BYTES + arrays * GROUPS * TILE_BYTES<D>)};
    }

    const attention &op;
    scoring rules;
    slots at;
    int head, kv_head;
    int group; // this thread's warpgroup

    // Later rows see more keys, so they go first.
    DEVICE explicit query_block(const attention &op)
        : op(op), rules(op), at(op, (gridDim.x - 1 - blockIdx.x) / op.heads),
          head(blockIdx.x % op.heads), kv_head(head / (op.heads / op.kv_heads)),
          group(GROUPS > 1 ? __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0) : 0) {
    }

    // The warpgroup's first row, and how many of the segment's are left from there.
    DEVICE int64_t row() const {
        return at.own.start + at.first + group * TILE;
    }
    DEVICE int rows() const {
        return at.own.length - at.first - group * TILE;
    }

    // Starts to load this block's part of the kernel's nth array. Returns the warpgroup's tile.
    DEVICE char *load(int nth, const void *array, int heads) const {
        char *tiles = tile_memory() + 2 * STAGE_BYTES + nth * GROUPS * TILE_BYTES<D>;
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            int first = at.first + i * TILE;
            tile_load<D, THREADS>(shared_address(tiles) + i * TILE_BYTES<D>,
                                  head_at<T>(op, array, heads, at.own.start + first, head),
                                  heads * op.head_size, at.own.length - first, op.head_size);
        }
        return tiles + group * TILE_BYTES<D>;
    }

    DEVICE void start_keys() const {
        load_keys(first_tile());
    }

    // After `start_keys`, calls `visit(keys, values, distance)` for each tile that the warpgroup
    // sees, in order. Afterwards no tile is being read.
    template <typename Visit> DEVICE void each_tile(Visit visit) const {
        int position = at.own.past + at.first + group * TILE;
        int last = (at.own.past + min(at.first + GROUPS * TILE, at.own.length) - 1) / TILE;
        int own_first = rules.first_tile(position);
        int own_last = rows() > 0 ? (position + min(rows(), TILE) - 1) / TILE : -1;
        for (int tile = first_tile(); tile <= last; tile++) {
            tiles_wait<HOPPER>();
            if (tile < last)
                load_keys(tile + 1);
            if (GROUPS == 1 || (tile >= own_first && tile <= own_last))
                visit(stage(tile), stage(tile) + TILE_BYTES<D>, position - tile * TILE);
        }
        __syncthreads();
    }

  private:
    DEVICE int first_tile() const {
        return rules.first_tile(at.own.past + at.first);
    }

    static DEVICE uint32_t stage(int tile) {
        return shared_address(tile_memory()) + (tile & 1) * STAGE_BYTES;
    }

    DEVICE void load_keys(int tile) const {
        const segment &own = at.own;
        int position = tile * TILE, stride, to_values;
        const T *keys;
        if (op.cache.data) {
            keys = cache_at<T>(op, pages_of(op, own.source)[tile], kv_head, CACHED_KEYS);
            stride = op.head_size;
            to_values = PAGE_TOKENS * op.head_size;
        } else {
            int first = position < own.past ? own.source : own.start - own.past;
            keys = qkv_at<T>(op, op.qkv, first + position, op.heads + kv_head);
            stride = qkv_stride(op);
            to_values = op.kv_heads * op.head_size;
        }
        int count = own.past + own.length - position;
        tile_load<D, THREADS>(stage(tile), keys, stride, count, op.head_size);
        tile_load<D, THREADS>(stage(tile) + TILE_BYTES<D>, keys + to_values, stride, count,
                              op.head_size);
    }
};
