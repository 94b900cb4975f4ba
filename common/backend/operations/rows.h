// Gathering, scattering and copying rows.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// to[r] = from[index[r]], plus the old to[r] when accumulating. A negative index reads as zeros,
// and a NULL `index` as index[r] = r.
struct gather_rows {
    int64_t rows;
    int32_t width;
    const void *from;
    const int32_t *index;
    void *to; // [rows, width]
    bool accumulate;
};

// Copies a run of `bytes` for each i < counts[0] and j < counts[1], at i * strides[0] +
// j * strides[1] on either side. All these are in bytes, and need only be even.
struct copy_strided {
    int64_t bytes, counts[2];
    const void *from;
    int64_t from_strides[2];
    void *to;
    int64_t to_strides[2];
};

// to[index[r]] += from[r]. Rows with one index are summed in fp32, in the order given.
struct scatter_rows {
    int64_t rows;
    int32_t width;
    const void *from;     // [rows, width]
    const int32_t *index; // [rows]
    const int32_t *order; // [rows]: the row numbers, sorted stably by index
    void *to;
    bool wide; // `to` is fp32
};
