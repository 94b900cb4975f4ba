// A warp's sums, arranged so that a lane can load and store them 16 bytes at a time.
#pragma once

#include "cuda/device.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 32, TILE_GROUPS = TILE_COLUMNS / 8;

// mma gives a lane two neighbouring columns of each group of eight. Here the groups are interleaved
// in pairs of columns, so lane l has pack l % 4 of row l / 4, and of the eighth row after it.
struct pack_tile {
    float sums[TILE_GROUPS][4];

    // `right` has, for each group, this lane's part of the column `operand_column(group)`.
    template <typename T>
    DEVICE void add_product(const uint32_t (&left)[4], const uint32_t (&right)[TILE_GROUPS][2]) {
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; group++)
            mma<T>(sums[group], left, right[group][0], right[group][1]);
    }

    DEVICE pack row(int lower) const {
        pack values;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            values[i] = sums[i / 2][2 * lower + i % 2];
        return values;
    }
};

// Where a group's column `index`, of eight, is in the tile.
DEVICE int interleaved_column(int group, int index) {
    return index / 2 * PACK + 2 * group + index % 2;
}

DEVICE int operand_column(int group) {
    return interleaved_column(group, threadIdx.x % WARP / 4);
}
