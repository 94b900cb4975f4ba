// Counter-based random numbers: each is a pure function of a key and a counter, with the same bits
// on the host and in kernels, so no result depends on who drew it or when.
#pragma once

#include "common/base/number.h"

// The uses of a job's seed. Each draws from its own key, random_bits(seed, purpose).
enum random_purpose { RANDOM_WEIGHTS, RANDOM_SPLIT, RANDOM_ORDER, RANDOM_SAMPLING };

// Output `counter` of the SplitMix64 stream that starts at `key`. It serves as a key in turn.
HOST_AND_DEVICE uint64_t random_bits(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
    return bits ^ (bits >> 31);
}

// Uniform in [0, 1).
HOST_AND_DEVICE float random_uniform(uint64_t key, uint64_t counter) {
    return (float)(random_bits(key, counter) >> 40) * 0x1p-24F;
}

// Bell-shaped with mean 0 and deviation 1: the sum of four uniform integers, which needs no
// library function whose last bit might differ between back ends.
HOST_AND_DEVICE float random_bell(uint64_t key, uint64_t counter) {
    uint64_t bits = random_bits(key, counter);
    uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return (float)((int32_t)sum - 2 * 0xffff) * (1.7320508F / 65536);
}
