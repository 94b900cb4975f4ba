// How the Hopper product is divided among blocks, and how far ahead each block reads.
#pragma once

#include "cuda/linear/linear.cuh"

constexpr int GROUP_ROWS = 64; // of a warpgroup; a block has one or two
constexpr int MAX_STAGES = 16;
constexpr int LINE_BYTES = SLAB * 2;

struct tile_plan {
    int rows, columns; // of a block's tile
    int depth;         // slabs in a stage
    int stages;
    unsigned cluster; // 1 or 2 blocks, side by side
};

tile_plan plan_hopper(const cuda_context *context, const linear &op);

// Tiles of rows are along x. Along y come `low_rank_blocks`, and then the blocks of the outputs.
dim3 grid_of(const linear &op, const tile_plan &plan);
unsigned low_rank_blocks(const linear &op, const tile_plan &plan);

// The blocks that make `low_rank` have the same ring as the others, and use this much of its width.
HOST_AND_DEVICE constexpr int low_rank_columns(int columns) {
    return columns < 32 ? columns : 32;
}

// The shared memory that a block needs after its ring, for b and `low_rank`.
int update_bytes(const linear &op, const tile_plan &plan);
