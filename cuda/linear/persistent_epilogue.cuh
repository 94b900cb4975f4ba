// Takes a persistent product's tile from shared memory to global memory, through the activation or
// its gradient. Any number of whole warps may share a tile.
#pragma once

#include "cuda/linear/persistent.cuh"
#include "cuda/ops/activation.cuh"

namespace persistent {

DEVICE uint4 *pack_at(void *matrix, int64_t offset) {
    return reinterpret_cast<uint4 *>(static_cast<uint16_t *>(matrix) + offset);
}

// A GATED tile has gates in its first half, and their ups in the second.
template <typename T, int HALF, bool GATED>
DEVICE void activate_tile(const arguments &in, const staged_tile<HALF> &sums, corner tile,
                          int thread, int threads) {
    constexpr int PACKS = (GATED ? HALF : 2 * HALF) / PACK; // in a row of the result
    int64_t stride = GATED ? 2 * in.width : in.width;
    int count = min(ROWS, in.rows - tile.row) * PACKS;
#pragma unroll 2
    for (int i = thread; i < count; i += threads) {
        int line = i / PACKS, index = i % PACKS, column = tile.column + index * PACK;
        int64_t row = tile.row + line;
        uint4 x = sums[line][index], up = {};
        if constexpr (GATED)
            up = sums[line][index + PACKS];
        if (column >= in.width)
            continue;
        uint4 result = pack_round<T>(pack_activate(in.kind, pack_widen<T>(x), pack_widen<T>(up)));
        if (!in.unactivated) {
            *pack_at(in.result, row * in.width + column) = result;
            continue;
        }
        // Training writes far more than L2 holds, which should keep the operands instead.
        __stcs(pack_at(in.result, row * in.width + column), result);
        __stcs(pack_at(in.unactivated, row * stride + column), x);
        if (GATED)
            __stcs(pack_at(in.unactivated, row * stride + in.width + column), up);
    }
}

// Three warps must keep up with the product, so a batch of rows has no branch: those past the last
// repeat it. A warp works on one batch while the loads of another are in flight.
template <typename T, int HALF, activation KIND>
DEVICE void activate_tile_backward(const arguments &in, const staged_tile<HALF> &sums, corner tile,
                                   int thread, int threads) {
    static_assert(2 * HALF == WARP * PACK);
    constexpr int BATCH = 4;
    bool gated = activation_is_gated(KIND);
    int index = thread % WARP, column = tile.column + index * PACK, step = threads / WARP * BATCH;
    int stride = gated ? 2 * in.width : in.width;
    int rows = column < in.width ? min(ROWS, in.rows - tile.row) : 0;
    int64_t start = int64_t{tile.row} * stride + column;
    uint4 *from = pack_at(in.unactivated, start), *to = pack_at(in.result, start);

    struct batch {
        uint4 x[BATCH], up[BATCH];
    };
    auto load = [&](int first) {
        batch loaded = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int offset = min(first + i, rows - 1) * stride;
            if (first < rows)
                loaded.x[i] = __ldcs(pack_at(from, offset));
            if (first < rows && gated)
                loaded.up[i] = __ldcs(pack_at(from, offset + in.width));
        }
        return loaded;
    };

    auto store = [&](int first, const batch &now) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int line = min(first + i, rows - 1);
            pack d = pack_widen<T>(sums[line][index]), d_up = {};
            pack_activate_backward(KIND, pack_widen<T>(now.x[i]), pack_widen<T>(now.up[i]), d,
                                   d_up);
            __stcs(pack_at(to, line * stride), pack_round<T>(d));
            if (gated)
                __stcs(pack_at(to, line * stride + in.width), pack_round<T>(d_up));
        }
    };

    int first = thread / WARP * BATCH;
    batch even = load(first), odd = load(first + step);
    for (; first < rows; first += 2 * step) {
        store(first, even);
        even = load(first + 2 * step);
        if (first + step >= rows)
            break;
        store(first + step, odd);
        odd = load(first + 3 * step);
    }
}

template <typename T, int HALF>
DEVICE void activate_tile_backward(const arguments &in, const staged_tile<HALF> &sums, corner tile,
                                   int thread, int threads) {
    if (in.kind == ACTIVATION_SWIGLU)
        activate_tile_backward<T, HALF, ACTIVATION_SWIGLU>(in, sums, tile, thread, threads);
    else if (in.kind == ACTIVATION_GEGLU)
        activate_tile_backward<T, HALF, ACTIVATION_GEGLU>(in, sums, tile, thread, threads);
    else if (in.kind == ACTIVATION_GELU)
        activate_tile_backward<T, HALF, ACTIVATION_GELU>(in, sums, tile, thread, threads);
    else
        activate_tile_backward<T, HALF, ACTIVATION_RELU>(in, sums, tile, thread, threads);
}

} // namespace persistent
