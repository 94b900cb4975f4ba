// Tiles of 64 rows in shared memory, and the two matrix products that attention makes of them.
//
// A tile is D columns wide, 64, 128 or 256, and holds zeros past the head size. It is stored as
// panels of 64 columns in the 128-byte swizzle, which serves both ldmatrix and wgmma. A warpgroup
// computes 64 rows of a product, 16 in each warp, and the two instructions lay them out alike in
// registers.
#pragma once

#include "cuda/context.cuh"
#include "cuda/linear/hopper.cuh"

constexpr int TILE = PAGE_TOKENS; // rows, and the columns of a panel
constexpr int STEP = 16;          // terms that one instruction sums
constexpr int TILE_STEPS = TILE / STEP;
constexpr int PANEL_ROW_BYTES = TILE * 2, PANEL_BYTES = TILE * PANEL_ROW_BYTES;
template <int D> constexpr int TILE_BYTES = D / TILE *PANEL_BYTES;

// The instance of `function<T, D, ...>` that suits the back end's dtype and a head size.
#define FOR_HEAD_SIZE(context, head_size, function, ...)                                    \
    ((head_size) <= 128 ? FOR_HEAD_SIZE_TO_128(context, head_size, function, ##__VA_ARGS__) \
                        : FOR_DTYPE(context, function, 256, ##__VA_ARGS__))
#define FOR_HEAD_SIZE_TO_128(context, head_size, function, ...)          \
    ((head_size) <= 64 ? FOR_DTYPE(context, function, 64, ##__VA_ARGS__) \
                       : FOR_DTYPE(context, function, 128, ##__VA_ARGS__))

// A thread's part of 64 x 64 sums: [n][i] is at (sums_row(i), sums_column(n, i)).
using tile_sums = float[TILE / 8][4];
// The same, rounded, as the left operand of a product.
using tile_operand = uint32_t[TILE_STEPS][4];

DEVICE int lane_index() {
    return threadIdx.x % WARP;
}

// The first of this warp's rows.
DEVICE int warp_row() {
    return threadIdx.x % WARPGROUP / WARP * STEP;
}

DEVICE int sums_row(int i) {
    return warp_row() + lane_index() / 4 + i / 2 * 8;
}

DEVICE int sums_column(int n, int i) {
    return n * 8 + lane_index() % 4 * 2 + i % 2;
}

// The start of dynamic shared memory, at a multiple of the swizzle's period.
DEVICE char *tile_memory() {
    extern __shared__ __align__(1024) char tiles[];
    return tiles;
}

// Where the pack in a given row and column of packs is, in bytes from the start of a tile.
struct tile_place {
    uint32_t offset;

    DEVICE tile_place(unsigned row, unsigned pack)
        : offset(pack / 8 * PANEL_BYTES + row * PANEL_ROW_BYTES + (pack ^ row) % 8 * 16) {
    }

    // `rows` is a multiple of 8, and `packs` has no bit in common with this place's column.
    DEVICE uint32_t moved(int rows, int packs) const {
        return (offset ^ packs % 8 * 16) + packs / 8 * PANEL_BYTES + rows * PANEL_ROW_BYTES;
    }
};

// The places that a lane gives to ldmatrix, for 16 x 16 elements from `row` on. The four matrices
// go down first, or across first.
DEVICE tile_place matrices_down(int row) {
    return tile_place(row + lane_index() % 16, lane_index() / 16);
}

DEVICE tile_place matrices_across(int row) {
    return tile_place(row + lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
}

// The block's THREADS start to fill a tile. Past `rows` and `width` they read nothing: it is zero.
template <int D, int THREADS, bool READ_ONCE = false, typename T>
DEVICE void tile_load(uint32_t tile, const T *from, int stride, int rows, int width) {
    constexpr int PACKS = D / PACK, ROWS_AT_ONCE = THREADS / PACKS;
    if constexpr (ROWS_AT_ONCE < 8) { // a thread's rows must have one swizzle
        tile_load<D / 2, THREADS, READ_ONCE>(tile, from, stride, rows, width);
        tile_load<D / 2, THREADS, READ_ONCE>(tile + TILE_BYTES<D / 2>, from + D / 2, stride, rows,
                                             width - D / 2);
    } else {
        int row = threadIdx.x / PACKS, pack = threadIdx.x % PACKS;
        int rows_left = pack * PACK < width ? rows - row : 0;
        tile_place place(row, pack);
        from += row * stride + pack * PACK;
#pragma unroll
        for (int down = 0; down < TILE; down += ROWS_AT_ONCE)
            if constexpr (READ_ONCE)
                async_copy_once(tile + place.moved(down, 0), from + down * stride,
                                down < rows_left);
            else
                async_copy(tile + place.moved(down, 0), from + down * stride, down < rows_left);
    }
}

// Waits for every tile that the block has started to fill, and for every reader of the others.
template <bool HOPPER> DEVICE void tiles_wait() {
    async_commit();
    async_wait<0>();
    if constexpr (HOPPER)
        async_proxy_fence();
    __syncthreads();
}

// Stores `rows` x `width` sums, each as `finish(sum, i)`. They pass through a spare tile, so that
// whole packs reach memory.
template <typename T, int PANELS, typename Finish>
DEVICE void tile_store(T *to, int stride, int rows, int width, const tile_sums (&sums)[PANELS],
                       char *spare, Finish finish) {
    constexpr int PACKS = PANELS * TILE / PACK;
    tile_place place(sums_row(0), 0);
#pragma unroll
    for (int pack = 0; pack < PACKS; pack++)
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const float *pair = &sums[pack / 8][pack % 8][i];
            auto *pairs = reinterpret_cast<uint32_t *>(spare + place.moved(4 * i, pack));
            pairs[lane_index() % 4] = pair_round<T>(finish(pair[0], i), finish(pair[1], i));
        }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < STEP; down += WARP / PACKS) {
        int row = warp_row() + down + lane_index() / PACKS, pack = lane_index() % PACKS;
        if (row < rows && pack * PACK < width)
            *reinterpret_cast<uint4 *>(to + row * stride + pack * PACK) =
                *reinterpret_cast<const uint4 *>(spare + tile_place(row, pack).offset);
    }
}

template <typename T> DEVICE void tile_round(tile_operand &to, const tile_sums &sums) {
#pragma unroll
    for (int n = 0; n < TILE / 8; n++) {
        to[n / 2][n % 2 * 2] = pair_round<T>(sums[n][0], sums[n][1]);
        to[n / 2][n % 2 * 2 + 1] = pair_round<T>(sums[n][2], sums[n][3]);
    }
}

template <typename Visit> DEVICE void each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
        visit(i / 4, i % 4);
}

template <int PANELS, typename Visit> DEVICE void each_sum(Visit visit) {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
        each_sum([&](int n, int i) { visit(panel, n, i); });
}

// A warp's rows of a tile in registers, as the left operand of many products.
template <int D> struct held_tile {
    uint32_t steps[D / STEP][4];

    DEVICE explicit held_tile(uint32_t tile) {
        tile_place place = matrices_down(warp_row());
#pragma unroll
        for (int step = 0; step < D / STEP; step++)
            load_matrices(steps[step], tile + place.moved(0, 2 * step));
    }
};

// The products, by mma.sync. Both sum their terms STEP at a time, in rising order.
template <typename T, int D, bool HOPPER> struct products {
    // sums = left * right^T
    static DEVICE void start_dots(tile_sums &sums, uint32_t left, uint32_t right) {
        tile_place left_place = matrices_down(warp_row()), right_place = matrices_across(0);
#pragma unroll
        for (int i = 0; i < TILE / 2; i++)
            sums[i / 4][i % 4] = 0;
#pragma unroll
        for (int step = 0; step < D / STEP; step++) {
            uint32_t a[4], b[4];
            load_matrices(a, left + left_place.moved(0, 2 * step));
#pragma unroll
            for (int n = 0; n < TILE / 8; n += 2) {
                load_matrices(b, right + right_place.moved(8 * n, 2 * step));
                mma<T>(sums[n], a, b[0], b[1]);
                mma<T>(sums[n + 1], a, b[2], b[3]);
            }
        }
    }

    // sums += weights * right
    static DEVICE void start_mix(tile_sums (&sums)[D / TILE], tile_operand &weights,
                                 uint32_t right) {
        tile_place place = matrices_down(0);
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++)
#pragma unroll
            for (int n = 0; n < D / 8; n += 2) {
                uint32_t b[4];
                load_matrices_transposed(b, right + place.moved(step * STEP, n));
                mma<T>(sums[n / 8][n % 8], weights[step], b[0], b[1]);
                mma<T>(sums[n / 8][n % 8 + 1], weights[step], b[2], b[3]);
            }
    }

    // Makes `sums` readable. Their product is not among the LATER that were started last.
    template <int LATER = 0, typename Sums> static DEVICE void finish(Sums &) {
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The instruction names every register of its sums: those of one panel, or of two.
#define PANEL_NAMES                                                          \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TWO_PANEL_NAMES                                                                  \
    PANEL_NAMES                                                                          \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FOUR_OPERANDS(as, four) as(four[0]), as(four[1]), as(four[2]), as(four[3])
#define PANEL_SUMS(as, sums)                                                                \
    FOUR_OPERANDS(as, sums[0]), FOUR_OPERANDS(as, sums[1]), FOUR_OPERANDS(as, sums[2]),     \
        FOUR_OPERANDS(as, sums[3]), FOUR_OPERANDS(as, sums[4]), FOUR_OPERANDS(as, sums[5]), \
        FOUR_OPERANDS(as, sums[6]), FOUR_OPERANDS(as, sums[7])
#define TILE_WGMMA(columns, ...)                                  \
    if constexpr (is_bf16<T>)                                     \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns \
                     "k16.f32.bf16.bf16 " __VA_ARGS__);           \
    else                                                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 " __VA_ARGS__)

// The same products by wgmma, which gives the same bits.
template <typename T, int D> struct products<T, D, true> {
    // clang-format off
    static DEVICE void start_dots(tile_sums &sums, uint32_t left, uint32_t right) {
        uint64_t a = tile_descriptor(left), b = tile_descriptor(right);
        wgmma_begin();
        TILE_WGMMA(64, "{" PANEL_NAMES "}, %32, %33, 0, 1, 1, 0, 0;"
                   : PANEL_SUMS("=f", sums) : "l"(a), "l"(b));
#pragma unroll
        for (int step = 1; step < D / STEP; step++) {
            TILE_WGMMA(64, "{" PANEL_NAMES "}, %32, %33, 1, 1, 1, 0, 0;"
                       : PANEL_SUMS("+f", sums) : "l"(across(a, step)), "l"(across(b, step)));
        }
        wgmma_commit();
    }

    static DEVICE void start_dots(tile_sums &sums, const held_tile<D> &left, uint32_t right) {
        uint64_t b = tile_descriptor(right);
        wgmma_begin();
        TILE_WGMMA(64, "{" PANEL_NAMES "}, {%32, %33, %34, %35}, %36, 0, 1, 1, 0;"
                   : PANEL_SUMS("=f", sums) : FOUR_OPERANDS("r", left.steps[0]), "l"(b));
#pragma unroll
        for (int step = 1; step < D / STEP; step++) {
            TILE_WGMMA(64, "{" PANEL_NAMES "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                       : PANEL_SUMS("+f", sums)
                       : FOUR_OPERANDS("r", left.steps[step]), "l"(across(b, step)));
        }
        wgmma_commit();
    }

    static DEVICE void start_mix(tile_sums (&panels)[D / TILE], tile_operand &weights,
                                 uint32_t right) {
        constexpr uint64_t NEXT_PANEL = PANEL_BYTES / 16 << 16;
        uint64_t top = tile_descriptor(right) | (D > TILE ? NEXT_PANEL : 0);
        pin(panels);
#pragma unroll
        for (int i = 0; i < 4 * TILE_STEPS; i++)
            asm volatile("" : "+r"(weights[i / 4][i % 4]));
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            uint64_t b = moved(top, step * STEP * PANEL_ROW_BYTES);
            if constexpr (D == TILE) {
                TILE_WGMMA(64, "{" PANEL_NAMES "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                           : PANEL_SUMS("+f", panels[0])
                           : FOUR_OPERANDS("r", weights[step]), "l"(b));
            } else {
#pragma unroll
                for (int at = 0; at < D / TILE; at += 2) {
                    TILE_WGMMA(128, "{" TWO_PANEL_NAMES "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                               : PANEL_SUMS("+f", panels[at]), PANEL_SUMS("+f", panels[at + 1])
                               : FOUR_OPERANDS("r", weights[step]), "l"(moved(b, at * PANEL_BYTES)));
                }
            }
        }
        wgmma_commit();
    }

    // sums = left^T * right, for two tall panels. Each is a panel and another, `apart` bytes on.
    static DEVICE void start_columns(tile_sums &sums, uint32_t left, int left_apart, uint32_t right,
                                     int right_apart) {
        uint64_t a = tile_descriptor(left), b = tile_descriptor(right);
        wgmma_begin();
        TILE_WGMMA(64, "{" PANEL_NAMES "}, %32, %33, 0, 1, 1, 1, 1;"
                   : PANEL_SUMS("=f", sums) : "l"(a), "l"(b));
#pragma unroll
        for (int step = 1; step < 2 * TILE_STEPS; step++) {
            int panel = step / TILE_STEPS, down = step % TILE_STEPS * STEP * PANEL_ROW_BYTES;
            TILE_WGMMA(64, "{" PANEL_NAMES "}, %32, %33, 1, 1, 1, 1, 1;"
                       : PANEL_SUMS("+f", sums)
                       : "l"(moved(a, panel * left_apart + down)),
                         "l"(moved(b, panel * right_apart + down)));
        }
        wgmma_commit();
    }
    // clang-format on

    template <int LATER = 0, typename Sums> static DEVICE void finish(Sums &sums) {
        wgmma_wait<LATER>();
        pin(sums);
    }

    // Keeps the compiler from moving work on the sums across the start or finish of a product.
    static DEVICE void pin(tile_sums &sums) {
        wgmma_pin(sums);
    }

    static DEVICE void pin(tile_sums (&panels)[D / TILE]) {
#pragma unroll
        for (tile_sums &sums : panels)
            wgmma_pin(sums);
    }

  private:
    // The address is in the low word, and never carries out of it.
    static DEVICE uint64_t moved(uint64_t descriptor, int bytes) {
        return descriptor >> 32 << 32 | (static_cast<uint32_t>(descriptor) + bytes / 16);
    }

    // To a step of columns.
    static DEVICE uint64_t across(uint64_t descriptor, int step) {
        return moved(descriptor, step / TILE_STEPS * PANEL_BYTES + step % TILE_STEPS * STEP * 2);
    }
};

#endif
