// Integer arithmetic for sizes, on the host and in kernels.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define HOST_AND_DEVICE static inline __host__ __device__
#else
#define HOST_AND_DEVICE static inline
#endif

// A truth value for structs that must have no padding.
typedef int32_t bool32;

#define KIB ((int64_t)1 << 10)
#define MIB ((int64_t)1 << 20)
#define GIB ((int64_t)1 << 30)

HOST_AND_DEVICE int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

HOST_AND_DEVICE int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

HOST_AND_DEVICE int64_t divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

HOST_AND_DEVICE int64_t round_up(int64_t value, int64_t multiple) {
    return divide_up(value, multiple) * multiple;
}

// Unlike fmax, it does not hide a NaN.
static inline double larger_or_nan(double a, double b) {
    return a > b || isnan(a) ? a : b;
}
