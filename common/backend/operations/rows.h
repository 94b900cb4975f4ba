// Gathering and scattering rows.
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
