// The stream of the kernels that own queries of heads wider than 128.
#pragma once

#include "cuda/attention/queries.cuh"
#include "cuda/attention/stream.cuh"

// The warpgroups have consecutive rows of one head, and all visit every tile that any of them sees.
// Keys and values alternate in the stream, and FIRST_HALF comes first.
template <typename T, typename Stream, int FIRST_HALF> struct key_source {
    using slots = slot<Stream::ROWS>;

    static launch_shape shape(const attention &op) {
        return {slots::count(op) * op.heads, Stream::THREADS, Stream::BYTES};
    }

    const attention &op;
    slots at;
    query_tile top;           // of the first warpgroup
    int kv_head, first, last; // the last two are tiles
    int loaded;               // twice the tile, and one more for its second half

    // Later rows see more keys, so they go first.
    DEVICE explicit key_source(const attention &op)
        : op(op), at(op, (gridDim.x - 1 - blockIdx.x) / op.heads),
          top(first_queries(at, blockIdx.x % op.heads)),
          kv_head(top.head / (op.heads / op.kv_heads)), first(scoring(op).first_tile(top.position)),
          last(top.below(Stream::ROWS - TILE).last_key_tile()), loaded(2 * first) {
    }

    // Starts to load each warpgroup's nth tile, as `query_tile::load` does.
    template <typename... Array> DEVICE void load_own(int nth, Array... array) const {
#pragma unroll 1
        for (int group = 0; group < Stream::GROUPS; group++)
            top.below(group * TILE)
                .template load<T, WIDEST, Stream::THREADS>(shared_address(Stream::own(group, nth)),
                                                           op, array...);
    }

    DEVICE void operator()(uint32_t to) {
        if (loaded / 2 <= last)
            key_tile<T>(op, at.own, kv_head, loaded / 2)
                .template load<WIDEST, Stream::THREADS>(to, op, (loaded & 1) ^ FIRST_HALF);
        loaded++;
    }
};
