// The sums of single partitions, which wait in the workspace to be merged.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/attention/softmax.cuh"

// For the rows of one launch. Only the partitions in which a row sees a key are written.
struct partials {
    int first_row, rows;
    int partitions;       // that a row of the page table has
    float *sums;          // [rows, heads, partitions, head_size]
    row_weights *weights; // [rows, heads, partitions]
    // Counts the items that blocks have taken, and is set back by whoever merges.
    unsigned *taken;
    // NULL if the rows are always split. Otherwise the device decides, and says so here.
    int *were_split;

    DEVICE int index(const attention &op, int row, int head, int partition) const {
        return ((row - first_row) * op.heads + head) * partitions + partition;
    }
};

// Four columns in each lane, from `first_column` on.
template <typename T>
DEVICE void merge_columns(const attention &op, const partials &from, int row, int head,
                          int position, int first_column) {
    constexpr int AT_ONCE = 16; // partitions whose loads are in flight together
    int column =
        min(first_column + 4 * lane_index(), op.head_size - 4); // spare lanes repeat the last
    int first = from.index(op, row, head, scoring(op).first_tile(position) / PARTITION_TILES);
    int end = position < 0 ? first : from.index(op, row, head, position / PARTITION_KEYS + 1);
    row_weights merged;
    float4 sums = {};
    for (; first < end; first += AT_ONCE) {
        float2 weights =
            __ldcg(reinterpret_cast<float2 *>(from.weights + min(first + lane_index(), end - 1)));
        const float *lane_sums = from.sums + first * op.head_size + column;
        float4 next[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            next[i] = first + i < end
                          ? __ldcg(reinterpret_cast<const float4 *>(lane_sums + i * op.head_size))
                          : float4{};
        if (first + lane_index() >= end)
            weights = {FIRST_OFFSET, 0};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            partition_merge merge(merged, {__shfl_sync(ALL_LANES, weights.x, i),
                                           __shfl_sync(ALL_LANES, weights.y, i)});
            sums = {merge.sum(sums.x, next[i].x), merge.sum(sums.y, next[i].y),
                    merge.sum(sums.z, next[i].z), merge.sum(sums.w, next[i].w)};
        }
    }
    if (position < 0)
        merged.total = 1;
    row_end ending(merged);
    *reinterpret_cast<uint2 *>(head_at<T>(op, op.y, op.heads, row, head) + column) = {
        pair_round<T>(ending.output(sums.x), ending.output(sums.y)),
        pair_round<T>(ending.output(sums.z), ending.output(sums.w))};
    if (op.log_sums && column == 0)
        op.log_sums[by_head(op, head, row)] = ending.log_sum;
}

// A warp merges one head of a row into `y`.
template <typename T>
DEVICE void partials_merge(const attention &op, const partials &from, int row, int head,
                           int position) {
#pragma unroll 1
    for (int column = 0; column < op.head_size; column += 4 * WARP)
        merge_columns<T>(op, from, row, head, position, column);
}
