// The arithmetic from a dot product to an output. Every forward kernel is made of these steps.
//
// A score is kept as the bare dot product until it is exponentiated, in base 2. A row carries an
// offset, the largest scaled score of the tiles so far, and sums that are relative to it.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/attention/tile.cuh"

// Finite, so that a row which has seen only masked keys subtracts no infinities.
constexpr float FIRST_OFFSET = -FLT_MAX;

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// A distance is a query's position less a key's.
struct scoring {
    float scale; // from a dot product to an exponent
    int window;
    const float *slopes;
    float root; // of the head size

    DEVICE explicit scoring(const attention &op) : slopes(op.slopes) {
        constexpr int FARTHEST = 1 << 30;
        root = sqrtf(static_cast<float>(op.head_size));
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

// The end of a row, from the totals of its four lanes.
struct row_end {
    float inverse, log_sum; // in base 2

    DEVICE row_end(float lane_total, float offset) {
        float total = warp_sum<4>(lane_total);
        inverse = 1 / total;
        log_sum = offset + log2f(total);
    }

    // Adding zero makes every zero positive, however many masked keys went into it.
    DEVICE float output(float sum) const {
        return fmaf(sum, inverse, 0.0F);
    }
};
