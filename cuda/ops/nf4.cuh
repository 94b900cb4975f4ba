// Turns NF4's codes into values. A warp keeps the levels in its lanes, and looks one up by a
// shuffle.
#pragma once

#include "cuda/context.cuh"

struct nf4_levels {
    float own; // twice round the warp, since a shuffle reads five bits of a code

    DEVICE nf4_levels() {
        static constexpr float LEVELS[NF4_LEVEL_COUNT] = NF4_LEVELS;
        own = LEVELS[threadIdx.x % NF4_LEVEL_COUNT];
    }

    // These take the lowest byte of `codes`, and the whole warp calls them.
    DEVICE float2 of_byte(uint32_t codes) const {
        return {level(codes >> 4), level(codes)};
    }

    template <typename T> DEVICE uint32_t pair(uint32_t codes, float scale) const {
        float2 levels = of_byte(codes);
        return pair_round<T>(levels.x * scale, levels.y * scale);
    }

  private:
    DEVICE float level(uint32_t code) const {
        return __shfl_sync(ALL_LANES, own, static_cast<int>(code));
    }
};
