// NF4, the 4-bit format of QLoRA, as bitsandbytes stores it. A value is one of 16 levels times the
// fp32 scale of its block, rounded to the dtype.
#pragma once

#include <stdbool.h>

#include "common/base/number.h"

enum { NF4_BLOCK = 64, NF4_LEVEL_COUNT = 16 };

// Quantiles of the normal distribution, stretched to [-1, 1].
#define NF4_LEVELS                                                                                \
    {                                                                                             \
        -1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,                 \
            -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,            \
            0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,                     \
            0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, \
            1.0F                                                                                  \
    }

// A multiple of NF4_BLOCK values.
struct nf4 {
    uint8_t *codes; // two in a byte, the first in its high half
    float *scales;  // one for each block; they need only their own alignment
};

struct quantize {
    int64_t count;
    const float *from;
    struct nf4 to;
};

struct dequantize {
    int64_t count;
    struct nf4 from; // no earlier operation still in flight writes it
    void *to;        // may then serve as the `weight` of a product
};

// Gives each value the code of its nearest level. Returns whether that lost nothing.
HOST_AND_DEVICE bool nf4_encode_block(const float *values, float scale, uint8_t *codes) {
    const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;
    float inverse = scale == 0 ? 0 : 1 / scale;
    bool exact = true;
    for (int i = 0; i < NF4_BLOCK; i++) {
        int code = 0;
        for (int above = 1; above < NF4_LEVEL_COUNT; above++)
            code += values[i] * inverse > (levels[above - 1] + levels[above]) / 2;
        exact &= levels[code] * scale == values[i];
        codes[i / 2] = (uint8_t)(i % 2 ? codes[i / 2] | code : code << 4);
    }
    return exact;
}

// Returns the scale, which is the largest magnitude. Values that came from NF4 in fp32 get their
// codes back, also where double quantisation had made a tiny scale negative.
HOST_AND_DEVICE float nf4_quantize_block(const float *values, uint8_t *codes) {
    float largest = 0;
    for (int i = 0; i < NF4_BLOCK; i++) {
        float magnitude = values[i] < 0 ? -values[i] : values[i];
        largest = magnitude > largest ? magnitude : largest;
    }
    if (largest > 0 && nf4_encode_block(values, -largest, codes))
        return -largest;
    nf4_encode_block(values, largest, codes);
    return largest;
}
