// A block's product by cp.async and mma.sync, whatever its operands are copied from.
#pragma once

#include "cuda/device.cuh"

// LINES lines of WIDTH elements in shared memory. Padding puts eight lines in different banks.
template <int LINES, int WIDTH> struct padded_lines {
    static constexpr int LINE_BYTES = 2 * (WIDTH + PACK), BYTES = LINES * LINE_BYTES;
    uint32_t start;

    DEVICE uint32_t at(int line, int element) const {
        return start + line * LINE_BYTES + 2 * element;
    }

    // Calls copy(address, line, element) for this thread's share of the packs.
    template <int THREADS, typename Copy> DEVICE void for_each_pack(Copy copy) const {
        constexpr int PACKS = WIDTH / PACK, LINES_AT_ONCE = THREADS / PACKS;
        int element = threadIdx.x % PACKS * PACK;
#pragma unroll
        for (int i = 0; i < LINES; i += LINES_AT_ONCE) {
            int line = i + threadIdx.x / PACKS;
            if (LINES % LINES_AT_ONCE == 0 || line < LINES)
                copy(at(line, element), line, element);
        }
    }
};

// A tile of ROWS by COLUMNS sums, shared among DOWN by ACROSS warps, and a ring of STAGES stages
// that are each DEPTH deep.
template <int ROWS_, int COLUMNS_, int DOWN, int ACROSS, int DEPTH_, int STAGES_>
struct warp_tiles {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr int THREADS = DOWN * ACROSS * WARP;
    static constexpr int WARP_ROWS = ROWS / DOWN, WARP_COLUMNS = COLUMNS / ACROSS;
    static constexpr int STRIPS = WARP_ROWS / 16, GROUPS = WARP_COLUMNS / 8;

    static DEVICE int warp_row() {
        return threadIdx.x / WARP % DOWN * WARP_ROWS;
    }
    static DEVICE int warp_column() {
        return threadIdx.x / WARP / DOWN * WARP_COLUMNS;
    }
};

// An operand that is `BY_DEPTH` has a line for each step of depth, and not for each row or column.
template <typename T, typename Tiles, bool LEFT_BY_DEPTH, bool RIGHT_BY_DEPTH>
struct block_product {
    template <bool BY_DEPTH, int SIZE>
    using operand = std::conditional_t<BY_DEPTH, padded_lines<Tiles::DEPTH, SIZE>,
                                       padded_lines<SIZE, Tiles::DEPTH>>;
    using left_lines = operand<LEFT_BY_DEPTH, Tiles::ROWS>;
    using right_lines = operand<RIGHT_BY_DEPTH, Tiles::COLUMNS>;
    static constexpr int STAGE_BYTES = left_lines::BYTES + right_lines::BYTES;
    static constexpr int SHARED_BYTES = Tiles::STAGES * STAGE_BYTES;

    float sums[Tiles::STRIPS][Tiles::GROUPS][4] = {};

    DEVICE void add_step(left_lines left, right_lines right, int depth) {
        int line = threadIdx.x % 8, odd = threadIdx.x & 8, late = (threadIdx.x & 16) / 2;
        uint32_t strips[Tiles::STRIPS][4], groups[4];
#pragma unroll
        for (int i = 0; i < Tiles::STRIPS; i++) {
            int row = Tiles::warp_row() + 16 * i + odd;
            if constexpr (LEFT_BY_DEPTH)
                load_matrices_transposed(strips[i], left.at(depth + late + line, row));
            else
                load_matrices(strips[i], left.at(row + line, depth + late));
        }
#pragma unroll
        for (int group = 0; group < Tiles::GROUPS; group += 2) {
            int column = Tiles::warp_column() + 8 * group + late;
            if constexpr (RIGHT_BY_DEPTH)
                load_matrices_transposed(groups, right.at(depth + odd + line, column));
            else
                load_matrices(groups, right.at(column + line, depth + odd));
#pragma unroll
            for (int i = 0; i < Tiles::STRIPS; i++) {
                mma<T>(sums[i][group], strips[i], groups[0], groups[1]);
                mma<T>(sums[i][group + 1], strips[i], groups[2], groups[3]);
            }
        }
    }

    // copy(stage, left, right) starts the copies of a stage, with zeros past the operands' depth.
    template <typename Copy> DEVICE void run(int stages, Copy copy) {
        extern __shared__ __align__(128) char shared[];
        auto left = [&](int stage) {
            return left_lines{shared_address(shared) + stage % Tiles::STAGES * STAGE_BYTES};
        };
        auto right = [&](int stage) { return right_lines{left(stage).start + left_lines::BYTES}; };
#pragma unroll 1
        for (int stage = 1 - Tiles::STAGES; stage < stages; stage++) {
            async_wait<Tiles::STAGES - 2>();
            __syncthreads();
            int ahead = stage + Tiles::STAGES - 1;
            if (ahead < stages)
                copy(ahead, left(ahead), right(ahead));
            async_commit();
            if (stage < 0)
                continue;
#pragma unroll
            for (int depth = 0; depth < Tiles::DEPTH; depth += 16)
                add_step(left(stage), right(stage), depth);
        }
    }
};
