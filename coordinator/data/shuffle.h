// A seeded permutation that needs no table.
#pragma once

#include "common/base/random.h"

// Where `index` goes among [0, count). A Feistel network permutes the next power of four, and
// following it until it lands below `count` permutes those.
static inline int64_t shuffle_index(uint64_t key, int64_t count, int64_t index) {
    int half_bits = 3; // a narrower network favours some orders
    while (count > (int64_t)1 << 2 * half_bits)
        half_bits++;
    uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    do {
        uint64_t left = (uint64_t)index >> half_bits, right = (uint64_t)index & mask;
        for (uint64_t round = 0; round < 8; round++) {
            uint64_t mixed = left ^ (random_bits(random_bits(key, round), right) & mask);
            left = right;
            right = mixed;
        }
        index = (int64_t)(left << half_bits | right);
    } while (index >= count);
    return index;
}
