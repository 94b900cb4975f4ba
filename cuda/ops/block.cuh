// Sums over a block of whole warps, in an order that depends on its size alone.
#pragma once

#include "cuda/device.cuh"

// In all of these `partials` is WARP values of shared memory, which no later call may use until
// the block has passed another barrier. Every thread gets the same bits.
template <typename Number> DEVICE Number block_sum(Number value, Number *partials) {
    unsigned lane = threadIdx.x % WARP;
    value = warp_sum(value);
    if (lane == 0)
        partials[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? partials[lane] : Number{});
}

DEVICE float block_max(float value, float *partials) {
    unsigned lane = threadIdx.x % WARP;
    value = warp_max(value);
    if (lane == 0)
        partials[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_max(partials[lane < blockDim.x / WARP ? lane : 0]);
}

// The sum of the values of the threads before this one, and that of all.
template <typename Number> struct scan { Number before, total; };

template <typename Number> DEVICE scan<Number> block_scan(Number value, Number *partials) {
    unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        Number earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance)
            value += earlier;
    }
    if (lane == WARP - 1)
        partials[warp] = value;
    Number within = __shfl_up_sync(ALL_LANES, value, 1);
    __syncthreads();

    scan<Number> result = {};
    for (unsigned other = 0; other < blockDim.x / WARP; other++) {
        if (other == warp)
            result.before = lane == 0 ? result.total : result.total + within;
        result.total += partials[other];
    }
    return result;
}
