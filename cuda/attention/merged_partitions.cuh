// The partitions that a warpgroup has finished, where registers have no room for their sums.
#pragma once

#include "cuda/attention/softmax.cuh"

// `kept(n)` is the place of a thread's nth four sums.
template <int PANELS, typename Kept> struct merged_partitions {
    static constexpr int QUADS = PANELS * TILE / 8;

    Kept kept;
    row_weights weights[2];
    bool any = false;

    // Leaves in `sums` those of all the partitions so far.
    DEVICE void merge(tile_sums (&sums)[PANELS], const row_weights (&next)[2]) {
        partition_merge upper(weights[0], next[0].of_all_lanes());
        partition_merge lower(weights[1], next[1].of_all_lanes());
        if (!any)
            return;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            float4 earlier = kept(quad);
            float *four = sums[quad / 8][quad % 8];
            four[0] = upper.sum(earlier.x, four[0]);
            four[1] = upper.sum(earlier.y, four[1]);
            four[2] = lower.sum(earlier.z, four[2]);
            four[3] = lower.sum(earlier.w, four[3]);
        }
    }

    // Merges a partition that is not the last, and clears the arguments for the next.
    DEVICE void take(tile_sums (&sums)[PANELS], row_weights (&running)[2]) {
        merge(sums, running);
        any = true;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            float *four = sums[quad / 8][quad % 8];
            kept(quad) = {four[0], four[1], four[2], four[3]};
            four[0] = four[1] = four[2] = four[3] = 0;
        }
        running[0] = running[1] = {};
    }
};
