// Sums and multiples of rows, where no norm or product can do them on its way.
#pragma once

#include <stdint.h>

// y = x + scale * addend.
struct add_scaled {
    int64_t rows;
    int32_t width;
    const void *x; // NULL for zeros
    const void *addend;
    float scale;
    void *y; // may be either input
};
