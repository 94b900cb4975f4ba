// Seeded random choices for property tests.
#pragma once

#include "common/base/random.h"

struct dice {
    uint64_t seed, rolls;
};

// From `low` to `high`, both included.
static inline int32_t roll(struct dice *dice, int64_t low, int64_t high) {
    return (int32_t)(low + (int64_t)(random_bits(dice->seed, dice->rolls++) % (high - low + 1)));
}

static inline float roll_real(struct dice *dice, float low, float high) {
    return low + (high - low) * random_uniform(dice->seed, dice->rolls++);
}
