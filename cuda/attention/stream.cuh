// What the kernels for heads wider than 128 have in common.
//
// A tile of such heads is 32 KiB, and one sum of that width is half of a thread's registers. So
// each warpgroup keeps one sum, for 64 rows of its own, and single tiles stream past them all.
#pragma once

#include "cuda/attention/tile.cuh"

constexpr int WIDEST = MAX_HEAD_SIZE, WIDEST_PANELS = WIDEST / TILE;

// OWN is the number of tiles that a warpgroup holds throughout. Before Hopper, a block may have no
// more than 99 KiB. `load(address)` starts to load the next tile of the stream, if there is one.
template <bool HOPPER, int OWN> struct tile_stream {
    static constexpr int GROUPS = HOPPER ? 2 : 1, THREADS = GROUPS * WARPGROUP;
    static constexpr int ROWS = GROUPS * TILE;
    static constexpr int SLOTS = (HOPPER ? 7 : 3) - GROUPS * OWN;
    static constexpr int BYTES = (GROUPS * OWN + SLOTS) * TILE_BYTES<WIDEST>;

    int filling = 0, reading = 0; // slots

    // The shuffle tells the compiler that the whole warp agrees.
    static DEVICE int group() {
        return GROUPS == 1 ? 0 : __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    }

    static DEVICE char *own(int group, int nth) {
        return tile_memory() + (SLOTS + group * OWN + nth) * TILE_BYTES<WIDEST>;
    }

    // Comes after the loads of the warpgroups' own tiles have been started.
    template <typename Load> DEVICE void start(Load &load) {
#pragma unroll 1
        for (int i = 1; i < SLOTS; i++)
            fill(load);
    }

    // Returns the next tile, once it is there. Every product of the one before has finished.
    template <typename Load> DEVICE uint32_t next(Load &load) {
        if constexpr (SLOTS == 1) {
            __syncthreads();
            fill(load);
        }
        async_wait<SLOTS == 1 ? 0 : SLOTS - 2>();
        if constexpr (HOPPER)
            async_proxy_fence();
        __syncthreads();
        if constexpr (SLOTS > 1 && !HOPPER)
            fill(load);
        return take(reading);
    }

    // Follows each `next`, while the first product of its tile is running.
    template <typename Load> DEVICE void refill(Load &load) {
        if constexpr (HOPPER)
            fill(load);
    }

  private:
    static DEVICE uint32_t take(int &slot) {
        uint32_t address = shared_address(tile_memory()) + slot * TILE_BYTES<WIDEST>;
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
        return address;
    }

    template <typename Load> DEVICE void fill(Load &load) {
        load(take(filling));
        async_commit();
    }
};

// Whether a kernel's body belongs in the code that is being compiled: only sm_90a runs Hopper's.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <bool HOPPER> constexpr bool IS_COMPILED = true;
#else
template <bool HOPPER> constexpr bool IS_COMPILED = !HOPPER;
#endif

// The instance of `function<T, HOPPER>` for the back end.
#define FOR_GENERATION(context, function) \
    ((context)->hopper ? FOR_DTYPE(context, function, true) : FOR_DTYPE(context, function, false))
