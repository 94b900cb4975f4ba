// Turns a warp's finished sums into what `linear` stores.
#pragma once

#include "cuda/linear/linear.cuh"
#include "cuda/ops/activation.cuh"

// A warp holds 16 rows by GROUPS groups of 8 columns, each laid out as the sums of mma.m16n8k16.
// In a gated product the first half of the groups are gates, and the second their ups.
template <typename T, int GROUPS> struct warp_output {
    static constexpr int HALF = GROUPS / 2;
    const linear &op;
    int64_t row;              // this lane has it and the eighth after it
    int columns[2];           // this lane's first, in each half of the groups; it has the next too
    int spans[2];             // from there to the end of the matrix, or of its gates
    int width;                // of `activated`
    uint32_t addends[GROUPS]; // the biases, or the old y

    // Made before the sums, so that the wait for the biases is hidden.
    DEVICE warp_output(const linear &op, int64_t first_row, int first_column)
        : op(op), row(first_row + threadIdx.x % WARP / 4), width(op.outputs / linear_parts(op)) {
        columns[0] = first_column + threadIdx.x % 4 * 2;
        columns[1] = columns[0] + (activation_is_gated(op.activation) ? width : 8 * HALF);
        spans[0] = width - columns[0];
        spans[1] = op.outputs - columns[1];
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            addends[group] = op.bias && has(group) ? pair<uint32_t>(op.bias, 0, group) : 0;
    }

    DEVICE bool has(int group) const {
        return group % HALF * 8 < spans[group / HALF];
    }

    // This lane's two elements of a group, in the row that starts at element `start`.
    template <typename Pair> DEVICE Pair &pair(const void *matrix, int64_t start, int group) const {
        Pair *half = static_cast<Pair *>(const_cast<void *>(matrix)) +
                     ((start + columns[group / HALF]) >> 1);
        return half[group % HALF * 4];
    }

    // Takes the sums to y as it would be stored, so that more can be added before `store`.
    DEVICE void add_bias_and_round(float (&sums)[GROUPS][4]) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            float2 bias = pair_widen<T>(addends[group]);
            addends[group] = 0;
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                float2 y = pair_widen<T>(
                    pair_round<T>(sums[group][i] + bias.x, sums[group][i + 1] + bias.y));
                sums[group][i] = y.x;
                sums[group][i + 1] = y.y;
            }
        }
    }

    // Stores make(group) for each of the first COUNT groups.
    template <int COUNT, typename Make>
    DEVICE void write(void *to, int64_t start, Make make) const {
#pragma unroll
        for (int group = 0; group < COUNT; group++) {
            float2 value = make(group);
            if (has(group))
                pair<uint32_t>(to, start, group) = pair_round<T>(value.x, value.y);
        }
    }

    DEVICE void store_row(float2 (&y)[GROUPS], int64_t at) {
        int64_t start = at * op.y_stride;
        if (op.wide) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                if (has(group))
                    pair<float2>(op.y, start, group) = y[group];
            return;
        }
        if (op.accumulate) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                if (has(group))
                    addends[group] = pair<uint32_t>(op.y, start, group);
        }
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            float2 addend = pair_widen<T>(addends[group]);
            y[group] = pair_widen<T>(pair_round<T>(fmaf(op.scale, y[group].x, addend.x),
                                                   fmaf(op.scale, y[group].y, addend.y)));
        }

        if (op.activation == ACTIVATION_NONE || !op.y_is_scratch)
            write<GROUPS>(op.y, start, [&](int group) { return y[group]; });
        if (op.activation == ACTIVATION_RELU)
            write<GROUPS>(op.activated, at * width, [&](int group) {
                return float2{relu(y[group].x), relu(y[group].y)};
            });
        else if (op.activation == ACTIVATION_GELU)
            write<GROUPS>(op.activated, at * width, [&](int group) {
                return float2{gelu(y[group].x), gelu(y[group].y)};
            });
        else if (op.activation == ACTIVATION_SWIGLU)
            write<HALF>(op.activated, at * width, [&](int group) {
                float2 gate = y[group], up = y[group + HALF];
                return float2{swiglu(gate.x, up.x), swiglu(gate.y, up.y)};
            });
        else if (op.activation == ACTIVATION_GEGLU)
            write<HALF>(op.activated, at * width, [&](int group) {
                float2 gate = y[group], up = y[group + HALF];
                return float2{geglu(gate.x, up.x), geglu(gate.y, up.y)};
            });
    }

    // Stores the rows before `end_row`.
    DEVICE void store(const float (&sums)[GROUPS][4], int64_t end_row) {
#pragma unroll 1
        for (int lower = 0; lower < 2 && row + 8 * lower < end_row; lower++) {
            float2 y[GROUPS];
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                y[group] = lower ? float2{sums[group][2], sums[group][3]}
                                 : float2{sums[group][0], sums[group][1]};
            store_row(y, row + 8 * lower);
        }
    }
};
