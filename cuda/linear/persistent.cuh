// What the parts of the persistent product share: its arguments, its tiles and their epilogues.
#pragma once

#include "cuda/linear/hopper.cuh"
#include "cuda/linear/linear.cuh"

namespace persistent {

constexpr int ROWS = 128;  // of a block's tile, whose columns are two halves
constexpr int CLUSTER = 2; // blocks, one above the other

// The sums are left * weights^T, or backward left * weights.
struct arguments {
    CUtensorMap left, weights;
    CUtensorMap low_rank, b[2]; // b has the rows for each half
    int first_ranks[2];         // the column of `low_rank` that each half's b starts at
    int slabs, update_slabs;    // of the inputs, and of `low_rank`
    int rows, width;            // of the activation's result
    int row_tiles, column_tiles;
    activation kind;
    const void *bias;
    void *unactivated; // forward it is written, unless NULL; backward it is read
    void *result;      // `activated`, or `d_unactivated`
};

struct corner {
    int row, column;
};

// The rounded sums of a tile. An odd length puts any eight rows in different banks.
template <int HALF> using staged_tile = uint4[ROWS][2 * HALF / PACK + 1];

} // namespace persistent
