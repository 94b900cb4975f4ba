// Stores a warp's finished sums: 16 rows by GROUPS groups of 8 columns, each group laid out as the
// sums of mma.m16n8k16.
#pragma once

#include "cuda/experts/products.cuh"
#include "cuda/ops/activation.cuh"

// The four lanes of a row each have a pair of columns of four groups, and leave with one group.
DEVICE uint4 gather_group(uint4 pairs) {
    auto exchange = [](uint32_t &low, uint32_t &high, int distance) {
        bool upper = threadIdx.x & distance;
        uint32_t received = __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
        low = upper ? received : low;
        high = upper ? high : received;
    };
    exchange(pairs.x, pairs.y, 1);
    exchange(pairs.z, pairs.w, 1);
    exchange(pairs.x, pairs.z, 2);
    exchange(pairs.y, pairs.w, 2);
    return pairs;
}

// Stores pair(group) for COUNT groups from `to` on, as far as `columns`. A whole warp calls this.
template <int COUNT, typename T, typename Pair>
DEVICE void store_groups(T *to, int columns, Pair pair) {
    int lane = threadIdx.x % 4;
    if constexpr (COUNT % 4 == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            uint4 group = gather_group({pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
            if ((i + lane) * PACK < columns)
                reinterpret_cast<uint4 *>(to)[i + lane] = group;
        }
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (i * PACK < columns)
                reinterpret_cast<uint32_t *>(to)[4 * i + lane] = pair(i);
    }
}

// With an activation, the first half of the groups are gates from `column` on, and the second half
// are their ups.
template <typename T, int GROUPS>
DEVICE void store_product(const grouped_product &product, const float (&sums)[GROUPS][4],
                          int first_place, int end_place, int column) {
    constexpr int HALF = GROUPS / 2;
    int width = product.activated ? product.columns / 2 : product.columns;
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        int64_t place = first_place + 8 * lower + threadIdx.x % WARP / 4;
        int columns = place < end_place ? width - column : 0;
        uint32_t y[GROUPS];
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
            y[i] = pair_round<T>(product.scale * sums[i][2 * lower],
                                 product.scale * sums[i][2 * lower + 1]);
        if (product.y) {
            T *to = static_cast<T *>(product.y) + place * product.columns + column;
            store_groups<HALF>(to, columns, [&](int i) { return y[i]; });
            store_groups<HALF>(to + (product.activated ? width : HALF * PACK),
                               product.activated ? columns : columns - HALF * PACK,
                               [&](int i) { return y[HALF + i]; });
        }
        if (!product.activated)
            continue;
        const routing &routing = product.routing;
        float weight = columns > 0 ? __ldcg(routing.weights + __ldcg(routing.origins + place)) : 0;
        T *to = static_cast<T *>(product.activated) + place * width + column;
        store_groups<HALF>(to, columns, [&](int i) {
            float2 gate = pair_widen<T>(y[i]), up = pair_widen<T>(y[HALF + i]);
            return pair_round<T>(weight * swiglu(gate.x, up.x), weight * swiglu(gate.y, up.y));
        });
    }
}

// Adds to an expert's sums from [row, column] on.
template <int GROUPS>
DEVICE void add_outer_product(const grouped_outer_product &product, const float (&sums)[GROUPS][4],
                              int expert, int row, int column) {
    constexpr int AT_ONCE = GROUPS < 8 ? GROUPS : 8; // loads in flight
    int rows = product.left.width, columns = product.right.width;
    row += threadIdx.x % WARP / 4;
    column += threadIdx.x % 4 * 2;
#pragma unroll
    for (int lower = 0; lower < 2; lower++, row += 8) {
        auto *to = reinterpret_cast<float2 *>(product.sums +
                                              (int64_t{expert} * rows + row) * columns + column);
        auto has = [&](int group) { return row < rows && column + group * PACK < columns; };
#pragma unroll
        for (int first = 0; first < GROUPS; first += AT_ONCE) {
            float2 old[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                old[i] = has(first + i) ? to[4 * (first + i)] : float2{};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (has(first + i))
                    to[4 * (first + i)] = {old[i].x + sums[first + i][2 * lower],
                                           old[i].y + sums[first + i][2 * lower + 1]};
        }
    }
}
