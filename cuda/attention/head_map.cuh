// Tiles of heads from 72 to 128 wide, brought into shared memory by Hopper's copy engine.
//
// A map has the dimensions [page, head, row, column]. An array of packed rows is a single page.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/tensor_map.cuh"

constexpr int WIDE = 128, WIDE_PANELS = WIDE / TILE;

// Of an array with `heads` heads in each of the operation's rows.
inline bool map_heads(cuda_context *context, CUtensorMap *map, const attention &op,
                      const void *array, cuuint64_t heads) {
    cuuint64_t width = op.head_size, rows = op.rows, row_bytes = 2 * width * heads;
    return map_tensor(context, map, array,
                      {.dimensions = 4,
                       .sizes = {width, rows, heads, 1},
                       .stride_bytes = {row_bytes, 2 * width, rows * row_bytes},
                       .box = {TILE, TILE, 1, 1}});
}

// Each head of keys is followed by that of their values, as in `cache_at`.
inline bool map_cache(cuda_context *context, CUtensorMap *map, const attention &op) {
    cuuint64_t width = op.head_size, heads = 2 * op.kv_heads, stride = op.cache.page_stride;
    return map_tensor(context, map, op.cache.data,
                      {.dimensions = 4,
                       .sizes = {width, PAGE_TOKENS, heads, cuuint64_t(op.cache.page_count)},
                       .stride_bytes = {2 * width, 2 * width * PAGE_TOKENS, 2 * stride},
                       .box = {TILE, TILE, 1, 1}});
}

// A tile's first row.
struct map_place {
    int row, head, page = 0;
};

// Starts to copy TILE_BYTES<WIDE>. Columns past the head and rows past the array are zeros.
DEVICE void copy_head(uint32_t to, const CUtensorMap &map, map_place from, uint32_t barrier,
                      bool read_once) {
#pragma unroll
    for (int panel = 0; panel < WIDE_PANELS; panel++)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(
                         to + panel * PANEL_BYTES),
                     "l"(&map), "r"(panel * TILE), "r"(from.row), "r"(from.head), "r"(from.page),
                     "r"(barrier), "l"(cache_policy(read_once))
                     : "memory");
}
