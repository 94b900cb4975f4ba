// The arithmetic from a dot product to an output. Every forward kernel is made of these steps.
//
// A score is kept as the bare dot product until it is exponentiated, in base 2. Within a partition
// of the keys a row carries an offset, the largest scaled score of the tiles so far, and sums that
// are relative to it. The partitions' sums are then merged in rising order.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/attention/tile.cuh"

constexpr int PARTITION_TILES = 8, PARTITION_KEYS = PARTITION_TILES * TILE;

// Finite, so that a row which has seen only masked keys subtracts no infinities.
constexpr float FIRST_OFFSET = -FLT_MAX;

// A distance that masks a whole tile, and goes on doing so when any position is added to it.
constexpr int OUT_OF_SIGHT = -(1 << 29);

// A distance is a query's position less a key's.
struct scoring {
    float scale; // from a dot product to an exponent
    int window;
    const float *slopes;
    float root; // what a dot product is divided by: by default the root of the head size

    DEVICE explicit scoring(const attention &op) : slopes(op.slopes) {
        constexpr int FARTHEST = 1 << 30;
        root = op.scale != 0 ? 1 / op.scale : sqrtf(static_cast<float>(op.head_size));
        scale = static_cast<float>(M_LOG2E) / root;
        window = op.window ? min(op.window, FARTHEST) : FARTHEST;
    }

    DEVICE float slope(int head) const {
        return -slopes[head] * root;
    }

    static DEVICE float biased(float score, float slope, int distance) {
        return fmaf(slope, static_cast<float>(distance), score);
    }

    DEVICE float masked(float score, int distance) const {
        return static_cast<unsigned>(distance) < static_cast<unsigned>(window) ? score : -INFINITY;
    }

    // The first tile of keys that the query at `position` sees.
    DEVICE int first_tile(int position) const {
        return max(position - window + 1, 0) / TILE;
    }

    // Biases and masks a tile whose corner is at `distance`. Its rows are queries and its columns
    // keys, or the reverse when TRANSPOSED.
    template <bool TRANSPOSED = false>
    DEVICE void adjust(tile_sums &scores, int head, int distance) const {
        auto each = [&](auto change) {
#pragma unroll
            for (int n = 0; n < TILE / 8; n++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    int below = sums_row(i) - sums_column(n, i);
                    scores[n][i] = change(scores[n][i], distance + (TRANSPOSED ? -below : below));
                }
        };
        if (slopes)
            each([by = slope(head)](float score, int apart) { return biased(score, by, apart); });
        if (distance < TILE - 1 || distance + TILE > window)
            each([&](float score, int apart) { return masked(score, apart); });
    }

    DEVICE float weight(float score, float offset) const {
        return power_of_two(fmaf(score, scale, -offset));
    }

    // Moves `offset` on for a tile. Returns the factor for the row's sums: exactly 1 if it stays.
    DEVICE float raise(float &offset, float highest_score) const {
        float before = offset;
        offset = fmaxf(before, highest_score * scale);
        return power_of_two(before - offset);
    }
};

// A lane has four of a row's weights in each step of 16 keys, and keeps its own total of them.
DEVICE float step_total(float a, float b, float c, float d) {
    return (a + b) + (c + d);
}

// Of a row's weights over some keys. Within a partition, each of its four lanes has its own total.
struct alignas(8) row_weights {
    float offset = FIRST_OFFSET, total = 0;

    // At the end of a partition.
    DEVICE row_weights of_all_lanes() const {
        return {offset, warp_sum<4>(total)};
    }
};

// Merges the next partition into those before it. Where either has seen no key, the other's sums
// keep their bits.
struct partition_merge {
    float earlier_factor, next_factor;

    DEVICE partition_merge(row_weights &earlier, row_weights next) {
        float offset = fmaxf(earlier.offset, next.offset);
        earlier_factor = power_of_two(earlier.offset - offset);
        next_factor = power_of_two(next.offset - offset);
        earlier = {offset, sum(earlier.total, next.total)};
    }

    DEVICE float sum(float earlier, float next) const {
        return fmaf(next, next_factor, earlier * earlier_factor);
    }
};

// The end of a row, once all of its partitions are merged.
struct row_end {
    float inverse, log_sum; // in base 2

    DEVICE explicit row_end(row_weights merged)
        : inverse(1 / merged.total), log_sum(merged.offset + log2f(merged.total)) {
    }

    // Adding zero makes every zero positive, however many masked keys went into it.
    DEVICE float output(float sum) const {
        return fmaf(sum, inverse, 0.0F);
    }
};

// Turns a thread's two rows of scores into weights. Gives the factors for what they have summed.
DEVICE void weigh_tile(const scoring &rules, tile_sums &scores, row_weights (&rows)[2],
                       float (&factors)[2]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int i = 2 * half;
        row_weights &row = rows[half];
        float highest = -INFINITY;
#pragma unroll
        for (auto &four : scores)
            highest = fmaxf(highest, fmaxf(four[i], four[i + 1]));
        factors[half] = rules.raise(row.offset, warp_max<4>(highest));
#pragma unroll
        for (auto &four : scores) {
            four[i] = rules.weight(four[i], row.offset);
            four[i + 1] = rules.weight(four[i + 1], row.offset);
        }
        row.total *= factors[half];
#pragma unroll
        for (int n = 0; n < TILE / 8; n += 2)
            row.total +=
                step_total(scores[n][i], scores[n][i + 1], scores[n + 1][i], scores[n + 1][i + 1]);
    }
}

template <int PANELS> DEVICE void rescale(tile_sums (&sums)[PANELS], const float (&factors)[2]) {
    each_sum<PANELS>([&](int panel, int n, int i) { sums[panel][n][i] *= factors[i / 2]; });
}
