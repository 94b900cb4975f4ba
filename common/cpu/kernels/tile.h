// Products of small fp32 matrices that are already in the cache: the inner loop of linear layers
// and of attention. Every element of a result is one chain of multiply-adds in order of depth, so
// its bits depend on its own row and column alone, however the work was cut up.
#pragma once

#include "common/cpu/kernels/kernels.h"

// The sums that stay in registers.
enum { TILE_ROWS = WIDE_LANES == 16 ? 8 : 6, TILE_COLUMNS = 2 * WIDE_LANES };

// c = a * b, or with `resume` the chains in c carried on.
struct tiles {
    int rows, columns, depth; // `columns` is rounded up to whole tiles, for which b and c have room
    const float *a;           // a[row * a_stride + k * a_step]
    int64_t a_stride, a_step;
    const float *b; // b[k * b_stride + column]
    int64_t b_stride;
    float *c; // c[row * c_stride + column]
    int64_t c_stride;
    bool resume;

    // Memory that the caller needs next: ahead + k * ahead_step is prefetched at each depth k.
    const char *ahead;
    int64_t ahead_step;
};

#define tiles_multiply AT_LEVEL(tiles_multiply)
void tiles_multiply(const struct tiles *tiles);

// Elements of any dtype, in rows that are `stride` apart.
struct matrix {
    const void *data;
    enum dtype dtype;
    int64_t stride;
};

INLINE struct matrix matrix_from(struct matrix matrix, int64_t row, int64_t column) {
    matrix.data = element(matrix.data, matrix.dtype, row * matrix.stride + column);
    return matrix;
}

// These widen the first `rows` and `columns` of `from`; `columns` is a multiple of LANES. The
// second writes whole vectors, and so repeats the last row up to a multiple of LANES.
#define matrix_copy AT_LEVEL(matrix_copy)
void matrix_copy(float *to, int64_t to_stride, struct matrix from, int rows, int columns);
#define matrix_transpose AT_LEVEL(matrix_transpose)
void matrix_transpose(float *to, int64_t to_stride, struct matrix from, int rows, int columns);
