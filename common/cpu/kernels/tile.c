// The register tile, and the copies that feed it.
#include "common/cpu/kernels/tile.h"

// `rows` is a constant wherever this is inlined, which lets the sums live in registers.
INLINE void multiply_tile(const struct tiles *tiles, const int rows, int first_row, int column) {
    const int64_t a_stride = tiles->a_stride, a_step = tiles->a_step, b_stride = tiles->b_stride;
    const int64_t c_stride = tiles->c_stride, ahead_step = tiles->ahead_step;
    const float *a = tiles->a + first_row * a_stride, *b = tiles->b + column;
    float *c = tiles->c + first_row * c_stride + column;
    const char *ahead = tiles->ahead ? tiles->ahead : (const char *)b;
    typedef wide_floats unaligned __attribute__((aligned(4), may_alias));

    wide_floats left[TILE_ROWS], right[TILE_ROWS];
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        left[row] = right[row] = (wide_floats){0};
        if (tiles->resume) {
            left[row] = ((const unaligned *)(c + row * c_stride))[0];
            right[row] = ((const unaligned *)(c + row * c_stride))[1];
        }
    }
#pragma GCC unroll 2
    for (int k = tiles->depth; k > 0; k--, a += a_step, b += b_stride, ahead += ahead_step) {
        wide_floats b_left = ((const unaligned *)b)[0], b_right = ((const unaligned *)b)[1];
        __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            wide_floats factor = a[row * a_stride] - (wide_floats){0};
            left[row] = wide_multiply_add(factor, b_left, left[row]);
            right[row] = wide_multiply_add(factor, b_right, right[row]);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        ((unaligned *)(c + row * c_stride))[0] = left[row];
        ((unaligned *)(c + row * c_stride))[1] = right[row];
    }
}

void tiles_multiply(const struct tiles *tiles) {
    for (int row = 0; row < tiles->rows; row += TILE_ROWS) {
        int64_t rows = smaller(TILE_ROWS, tiles->rows - row);
        for (int column = 0; column < tiles->columns; column += TILE_COLUMNS) {
#pragma GCC unroll 8
            for (int constant = TILE_ROWS; constant > 0; constant--)
                if (rows == constant)
                    multiply_tile(tiles, constant, row, column);
        }
    }
}

void matrix_copy(float *to, int64_t to_stride, struct matrix from, int rows, int columns) {
    for (int row = 0; row < rows; row++)
        widen(to + row * to_stride, matrix_from(from, row, 0).data, from.dtype, columns);
}

INLINE void transpose_band(float *to, int64_t to_stride, const void *const rows[LANES],
                           enum dtype dtype, int columns) {
    for (int column = 0; column < columns; column += LANES) {
        floats square[LANES];
        for (int i = 0; i < LANES; i++)
            square[i] = load(rows[i], dtype, column);
        transpose(square);
        for (int i = 0; i < LANES; i++)
            store_floats(to + (column + i) * to_stride, square[i]);
    }
}

void matrix_transpose(float *to, int64_t to_stride, struct matrix from, int rows, int columns) {
    for (int row = 0; row < rows; row += LANES) {
        const void *band[LANES];
        for (int i = 0; i < LANES; i++)
            band[i] = matrix_from(from, smaller(row + i, rows - 1), 0).data;
        // Decoding passes every weight through here, so each dtype gets a loop of its own.
        if (from.dtype == DTYPE_FP32)
            transpose_band(to + row, to_stride, band, DTYPE_FP32, columns);
        else if (from.dtype == DTYPE_BF16)
            transpose_band(to + row, to_stride, band, DTYPE_BF16, columns);
        else
            transpose_band(to + row, to_stride, band, DTYPE_FP16, columns);
    }
}
