// The widest wgmma, with either operand stored either way round.
#pragma once

#include "cuda/experts/tensor_copies.cuh"

constexpr int WIDE_GROUPS = 32; // of 8 columns

// Describes the 16 of depth at `step` of an operand whose boxes follow one another. If it is
// BY_DEPTH, a line is a step of depth, and otherwise a row or column.
template <bool BY_DEPTH> DEVICE uint64_t operand_descriptor(uint32_t boxes, int step) {
    constexpr uint64_t NEXT_BOX = BOX_BYTES / 16 << 16;
    if constexpr (BY_DEPTH)
        return tile_descriptor(boxes + step * 16 * BOX_LINE_BYTES) | NEXT_BOX;
    else
        return tile_descriptor(boxes + step * 32);
}

#define WIDE_FOUR(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define WIDE_16(i) WIDE_FOUR(i), WIDE_FOUR(i + 1), WIDE_FOUR(i + 2), WIDE_FOUR(i + 3)
#define WIDE_64(i) WIDE_16(i), WIDE_16(i + 4), WIDE_16(i + 8), WIDE_16(i + 12)
#define WIDE_TEN(tens)                                                                      \
    "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
    "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define WIDE_THIRTY(a, b, c) WIDE_TEN(a) WIDE_TEN(b) WIDE_TEN(c)
#define WIDE_SIXTY(a, b, c, d, e, f) WIDE_THIRTY(a, b, c) WIDE_THIRTY(d, e, f)
#define WIDE_LAST "%120, %121, %122, %123, %124, %125, %126, %127"
#define WIDE_NAMES WIDE_SIXTY(, 1, 2, 3, 4, 5) WIDE_SIXTY(6, 7, 8, 9, 10, 11) WIDE_LAST
#define WIDE_WGMMA(type)                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" WIDE_NAMES     \
                 "}, %128, %129, 1, 1, 1, %130, %131;"                                            \
                 : WIDE_64(0), WIDE_64(16)                                                        \
                 : "l"(operand_descriptor<LEFT_BY_DEPTH>(left, step)),                            \
                   "l"(operand_descriptor<RIGHT_BY_DEPTH>(right, step)), "n"(int{LEFT_BY_DEPTH}), \
                   "n"(int{RIGHT_BY_DEPTH}))

// sums[64, 256] += one step of a box times four boxes, by a warpgroup.
template <typename T, bool LEFT_BY_DEPTH, bool RIGHT_BY_DEPTH>
DEVICE void wide_wgmma(uint32_t (&sums)[WIDE_GROUPS][4], uint32_t left, uint32_t right, int step) {
    if constexpr (is_bf16<T>)
        WIDE_WGMMA("bf16");
    else
        WIDE_WGMMA("f16");
}
