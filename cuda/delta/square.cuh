// Squares of 16 x 16 elements in a warp's registers, their product, and the tiles that they come
// from. Every matrix product of DeltaNet is made of these.
#pragma once

#include "cuda/context.cuh"

constexpr int SIDE = DELTA_CHUNK;
constexpr int HEAD_SQUARES = MAX_DELTA_SIZE / SIDE, HEAD_PACKS = MAX_DELTA_SIZE / PACK;

// A block has a warp for each square of a tile, and a thread for each pack.
constexpr int TILE_THREADS = SIDE * HEAD_PACKS;
static_assert(TILE_THREADS == HEAD_SQUARES * WARP);

DEVICE int lane_number() {
    return threadIdx.x % WARP;
}

DEVICE int warp_number() {
    return threadIdx.x / WARP;
}

DEVICE int pack_row() {
    return threadIdx.x / HEAD_PACKS;
}

DEVICE int pack_column() {
    return threadIdx.x % HEAD_PACKS * PACK;
}

// A lane's eight sums. Element i is at (square_row(i), square_column(i)).
struct square {
    float halves[2][4];
    DEVICE float &operator[](int i) {
        return halves[i / 4][i % 4];
    }
    DEVICE float operator[](int i) const {
        return halves[i / 4][i % 4];
    }
};

DEVICE int square_row(int i) {
    return lane_number() / 4 + i / 2 % 2 * 8;
}

DEVICE int square_column(int i) {
    return lane_number() % 4 * 2 + i % 2 + i / 4 * 8;
}

// The same elements in 16 bits each, as either factor of a product.
using operand = uint4;

template <typename Element> DEVICE square square_of(Element element) {
    square result;
#pragma unroll
    for (int i = 0; i < 8; i++)
        result[i] = element(i);
    return result;
}

template <typename T> DEVICE operand square_round(const square &s) {
    return {pair_round<T>(s[0], s[1]), pair_round<T>(s[2], s[3]), pair_round<T>(s[4], s[5]),
            pair_round<T>(s[6], s[7])};
}

template <typename T> DEVICE square square_widen(operand bits) {
    pack values = pack_widen<T>(bits);
    return square_of([&](int i) { return values[i]; });
}

// sums += left * right^T
template <typename T> DEVICE void multiply(square &sums, operand left, operand right) {
    const uint32_t factor[4] = {left.x, left.y, left.z, left.w};
    mma<T>(sums.halves[0], factor, right.x, right.z);
    mma<T>(sums.halves[1], factor, right.y, right.w);
}

DEVICE uint32_t quarter_transpose(uint32_t bits) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(bits));
    return bits;
}

DEVICE operand square_transpose(operand bits) {
    return {quarter_transpose(bits.x), quarter_transpose(bits.z), quarter_transpose(bits.y),
            quarter_transpose(bits.w)};
}

// The square at `corner` in shared memory, whose rows are `stride` elements apart.
template <typename T> DEVICE operand square_load(const T *corner, int stride) {
    int lane = lane_number();
    uint32_t bits[4];
    load_matrices(bits, shared_address(corner + lane % 16 * stride + lane / 16 * 8));
    return {bits[0], bits[1], bits[2], bits[3]};
}

template <typename T> DEVICE operand square_load_transposed(const T *corner, int stride) {
    int lane = lane_number(), row = lane % 8 + lane / 16 * 8;
    uint32_t bits[4];
    load_matrices_transposed(bits, shared_address(corner + row * stride + lane / 8 % 2 * 8));
    return {bits[0], bits[1], bits[2], bits[3]};
}

// Stores the first `rows` rows, in any memory.
template <typename T>
DEVICE void square_store(T *corner, int stride, operand bits, int rows = SIDE) {
    const uint32_t pairs[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 8; i += 2)
        if (square_row(i) < rows)
            *reinterpret_cast<uint32_t *>(corner + square_row(i) * stride + square_column(i)) =
                pairs[i / 2];
}

// One head of a chunk in shared memory. It holds zeros past the chunk's rows and the head's size.
template <typename T> struct alignas(16) head_tile {
    static constexpr int STRIDE = MAX_DELTA_SIZE + PACK; // so that eight rows meet all the banks
    T rows[SIDE][STRIDE];

    DEVICE operand load(int index) const {
        return square_load(&rows[0][index * SIDE], STRIDE);
    }
    DEVICE operand load_transposed(int index) const {
        return square_load_transposed(&rows[0][index * SIDE], STRIDE);
    }
    DEVICE void store(int index, operand bits) {
        square_store(&rows[0][index * SIDE], STRIDE, bits);
    }
    DEVICE uint4 &pack_at(int row) {
        return *reinterpret_cast<uint4 *>(&rows[row][pack_column()]);
    }
    // The whole block starts to fill it.
    DEVICE void fetch(const T *from, int stride, int count, int size) {
        bool valid = pack_row() < count && pack_column() < size;
        async_copy(shared_address(&pack_at(pack_row())),
                   valid ? from + pack_row() * stride + pack_column() : from, valid);
    }
};

// left * right^T, over a whole head.
template <typename T>
DEVICE square tiles_multiply(const head_tile<T> &left, const head_tile<T> &right) {
    square sums = {};
#pragma unroll
    for (int index = 0; index < HEAD_SQUARES; index++)
        multiply<T>(sums, left.load(index), right.load(index));
    return sums;
}

template <typename Layout> DEVICE Layout &block_memory() {
    extern __shared__ __align__(16) char delta_memory[];
    return *reinterpret_cast<Layout *>(delta_memory);
}
