// What the backward kernels that own keys have in common.
#pragma once

#include "cuda/attention/prepare.cuh"
#include "cuda/attention/queries.cuh"

// The tiles of queries that see one slot of keys: in its own segment, then in each that shares it.
struct query_walk {
    const attention &op;
    int first_head, end_head;
    int key_position, reach; // no query from `reach` on has one of the keys in its window
    bool shareable;

    int index; // of the segment
    segment in;
    int begin; // this and `first` are rows within it
    int head, first;

    template <int ROWS>
    DEVICE query_walk(const attention &op, const slot<ROWS> &keys, int window, int first_head,
                      int end_head)
        : op(op), first_head(first_head), end_head(end_head),
          key_position(keys.own.past + keys.first), reach(key_position + ROWS - 1 + window),
          shareable(keys.own.past == 0), index(keys.index), in(keys.own), begin(keys.first),
          head(first_head), first(begin) {
    }

    DEVICE int distance() const {
        return in.past + first - key_position;
    }

    DEVICE query_tile tile() const {
        return {in.start + first, in.past + first, in.length - first, head};
    }

    // Returns false at the end.
    DEVICE bool advance() {
        first += TILE;
        if (in_reach())
            return true;
        first = begin;
        if (++head < end_head)
            return true;
        head = first_head;
        first = begin = 0;
        while (shareable && ++index < op.segment_count) {
            in = op.segments[index];
            if (in.past == 0)
                break;
            if (in.past > key_position && in_reach())
                return true;
        }
        return false;
    }

  private:
    DEVICE bool in_reach() const {
        return first < in.length && in.past + first < reach;
    }
};

// Such keys have many times the work of others, and must not be among the last to start.
template <int ROWS> DEVICE bool in_shared_prefix(const attention &op, const slot<ROWS> &at) {
    return at.own.past == 0 && at.index + 1 < op.segment_count &&
           op.segments[at.index + 1].past > at.first;
}

// A grid of two layers covers the slots twice, and its first layer takes only shared prefixes.
template <int ROWS> DEVICE bool in_this_layer(const attention &op, const slot<ROWS> &at) {
    return gridDim.y == 1 || in_shared_prefix(op, at) == (blockIdx.y == 0);
}

template <int PANELS>
DEVICE void store_term(float *to, int stride, int rows, int width, const tile_sums (&sums)[PANELS],
                       float scale) {
#pragma unroll
    for (int n = 0; n < PANELS * 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            if (sums_row(i) < rows && n * 8 < width)
                *reinterpret_cast<float2 *>(to + sums_row(i) * stride + sums_column(n, i)) = {
                    sums[n / 8][n % 8][i] * scale, sums[n / 8][n % 8][i + 1] * scale};
}

// Stores the gradient of a tile of keys or values: as one of its terms, or else whole, by way of a
// spare tile.
template <typename T, int PANELS>
DEVICE void store_key_sums(const attention_backward &back, key_terms terms, int term, int row,
                           int rows, int head, const tile_sums (&sums)[PANELS], float scale,
                           char *spare) {
    const attention &op = back.forward;
    if (terms.data)
        store_term(
            head_at<float>(op, terms.data, 2 * op.kv_heads, term * op.rows + row, head - op.heads),
            2 * op.kv_heads * op.head_size, rows, op.head_size, sums, scale);
    else
        tile_store(qkv_at<T>(op, back.d_qkv, row, head), qkv_stride(op), rows, op.head_size, sums,
                   spare, [&](float sum, int) { return sum * scale; });
}

// A warpgroup starts to load two numbers for each row of a tile: zeros for those past its segment.
DEVICE void load_row_numbers(const attention_backward &back, const query_tile &tile,
                             float *log_sums, float *deltas) {
    const attention &op = back.forward;
    static_assert(WARPGROUP == 2 * TILE);
    int own = threadIdx.x % TILE;
    bool is_delta = threadIdx.x >= TILE;
    float *to = (is_delta ? deltas : log_sums) + own;
    const float *from =
        (is_delta ? back.scratch : op.log_sums) + by_head(op, tile.head, tile.row + own);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(own < tile.rows ? 4 : 0)
                 : "memory");
}

// Starts to load the tile that `walk` is at. Rows past the segment are all zeros, and so add
// nothing.
template <typename T, int D>
DEVICE void load_queries(const attention_backward &back, const query_walk &walk, uint32_t queries,
                         uint32_t dy, float *log_sums, float *deltas) {
    query_tile tile = walk.tile();
    tile.load<T, D>(queries, back.forward);
    tile.load<T, D>(dy, back.forward, back.dy);
    load_row_numbers(back, tile, log_sums, deltas);
}
