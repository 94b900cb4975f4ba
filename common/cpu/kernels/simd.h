// Vectors of fp32, and the arithmetic on them that C has no operator for. This is the only file
// that knows an instruction set. LANES divides 8, and so every width.
#pragma once

#include <math.h>
#include <string.h>

#include "common/base/dtype.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES))); // a comparison gives 0 or -1
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE floats splat(float value) {
    return value - (floats){0};
}

// first, first + 1, ...
INLINE integers count_from(int32_t first) {
    static const int32_t steps[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    integers lanes;
    memcpy(&lanes, steps, sizeof lanes);
    return lanes + first;
}

INLINE floats choose(integers condition, floats yes, floats no) {
    return (floats)((condition & (integers)yes) | (~condition & (integers)no));
}

// a * b + c, rounded once where the instruction set can.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// `b` if either is NaN.
INLINE floats maximum(floats a, floats b) {
#if LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE floats square_root(floats x) {
    for (int i = 0; i < LANES; i++)
        x[i] = sqrtf(x[i]);
    return x;
}

INLINE float sum_of_lanes(floats x) {
    float sum = (x[0] + x[1]) + (x[2] + x[3]);
#if LANES == 8
    sum += (x[4] + x[5]) + (x[6] + x[7]);
#endif
    return sum;
}

INLINE float largest_lane(floats x) {
    float largest = x[0];
    for (int i = 1; i < LANES; i++)
        largest = x[i] > largest ? x[i] : largest;
    return largest;
}

// e^x = 2^n e^r, where n is the integer nearest x / ln 2, and e^r is its Taylor series, which for
// |r| <= ln 2 / 2 is exact to fp32. Gives 0 below -87, stops growing at 87, and passes NaN on.
INLINE floats exponential(floats x) {
    const float limit = 87, rounder = 0x1.8p23F; // adding it leaves an integer in the low bits
    integers vanishes = x < -limit;
    x = -maximum(splat(-limit), -maximum(splat(-limit), x));
    floats shifted = multiply_add(x, splat((float)M_LOG2E), splat(rounder));
    floats n = shifted - rounder;
    floats r = multiply_add(n, splat(-0.693359375F), x); // ln 2 in two parts, the first exact
    r = multiply_add(n, splat(2.12194440e-4F), r);
    static const float terms[] = {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
    floats series = splat(1.F / 5040);
    for (int i = 0; i < 7; i++)
        series = multiply_add(series, r, splat(terms[i]));
    floats power = (floats)(((words)shifted + 127) << 23);
    return (floats)(~vanishes & (integers)(series * power));
}

INLINE floats sigmoid(floats x) {
    return 1.0F / (1.0F + exponential(-x));
}

// The address of an element. Like strchr, it leaves constness to the caller.
INLINE void *element(const void *data, enum dtype dtype, int64_t index) {
    return (char *)data + index * dtype_bytes(dtype);
}

INLINE floats load_floats(const float *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store_floats(float *to, floats x) {
    memcpy(to, &x, sizeof x);
}

// Widens the LANES elements from `index` on.
INLINE floats load(const void *data, enum dtype dtype, int64_t index) {
    if (dtype == DTYPE_FP32)
        return load_floats((const float *)data + index);
    halves bits;
    memcpy(&bits, (const uint16_t *)data + index, sizeof bits);
#if LANES == 8
    if (dtype == DTYPE_BF16)
        return (floats)((words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
    return _mm256_cvtph_ps((__m128i)bits);
#else
    if (dtype == DTYPE_BF16)
        return (floats)(__builtin_convertvector(bits, words) << 16);
    float wide[LANES];
    dtype_convert(wide, DTYPE_FP32, &bits, dtype, LANES);
    return load_floats(wide);
#endif
}

// Rounds as dtype_convert does.
INLINE void store(void *data, enum dtype dtype, int64_t index, floats x) {
    if (dtype == DTYPE_FP32) {
        store_floats((float *)data + index, x);
        return;
    }
    halves bits;
    if (dtype == DTYPE_BF16) {
        words is_nan = (words)(((integers)x & 0x7fffffff) > 0x7f800000);
        words rounded = ((words)x + 0x7fff + ((words)x >> 16 & 1)) >> 16;
        bits = __builtin_convertvector((rounded & ~is_nan) | (0x7fc0 & is_nan), halves);
    } else {
#if LANES == 8
        bits = (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
        dtype_convert(&bits, dtype, &(floats[]){x}, DTYPE_FP32, LANES);
#endif
    }
    memcpy((uint16_t *)data + index, &bits, sizeof bits);
}

INLINE void widen(float *to, const void *from, enum dtype dtype, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_floats(to + i, load(from, dtype, i));
}

INLINE void narrow(void *to, enum dtype dtype, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store(to, dtype, i, load_floats(from + i));
}

// Of a square, in place. Each pass interleaves rows half the square apart.
INLINE void transpose(floats rows[LANES]) {
#if LANES == 8
    // Shuffles within the two halves of a vector are the cheap ones, so only the first pass
    // crosses.
    floats halved[8];
    for (int i = 0; i < 4; i++) {
        halved[i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        halved[i + 4] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
    memcpy(rows, halved, sizeof halved);
#define INTERLEAVE(a, b, n)                                                                   \
    __builtin_shufflevector(a, b, (n), (n) + 8, (n) + 1, (n) + 9, (n) + 4, (n) + 12, (n) + 5, \
                            (n) + 13)
#else
#define INTERLEAVE(a, b, n) __builtin_shufflevector(a, b, (n), (n) + 4, (n) + 1, (n) + 5)
#endif
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < LANES; i += 4) {
            floats a = rows[i], b = rows[i + 1], c = rows[i + 2], d = rows[i + 3];
            rows[i] = INTERLEAVE(a, c, 0);
            rows[i + 1] = INTERLEAVE(a, c, 2);
            rows[i + 2] = INTERLEAVE(b, d, 0);
            rows[i + 3] = INTERLEAVE(b, d, 2);
        }
    }
}

// The widest vectors, for matrix products alone: their sums never cross lanes, so the width does
// not show in the result.
#if defined(__AVX512F__) && LANES == 8
#define WIDE_LANES 16
#define wide_multiply_add _mm512_fmadd_ps
#else
#define WIDE_LANES LANES
#define wide_multiply_add multiply_add
#endif
typedef float wide_floats __attribute__((vector_size(4 * WIDE_LANES)));
