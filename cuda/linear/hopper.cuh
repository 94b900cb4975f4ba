// Wrappers for the Hopper instructions that the product uses: barriers, tile copies and wgmma.
#pragma once

#include <cuda.h>

#include "cuda/device.cuh"

constexpr int WARPGROUP = 4 * WARP;

// Orders a thread's ordinary use of shared memory before that of wgmma and of the copy engine. It
// follows stores that either will read, and also loads of what the copy engine will overwrite: an
// arrival at a barrier does not wait for those. Does nothing before Hopper.
DEVICE void async_proxy_fence() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
    async_proxy_fence();
}

DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's `async_copy`s so far have landed.
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier that has this address in one of the cluster's blocks.
DEVICE void barrier_arrive_in(uint32_t barrier, unsigned block) {
    asm volatile("{ .reg .b32 theirs;\n"
                 "mapa.shared::cluster.u32 theirs, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(barrier),
                 "r"(block)
                 : "memory");
}

// Arrives, and holds the phase open until copies of `bytes` have landed.
DEVICE void barrier_expect(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE void barrier_wait(uint32_t barrier, int parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Waits for the cluster's threads that have not ended, and shows them this block's new barriers.
DEVICE void cluster_meet() {
    asm volatile("fence.mbarrier_init.release.cluster;\n"
                 "barrier.cluster.arrive.relaxed;\n"
                 "barrier.cluster.wait;" ::
                     : "memory");
}

// Starts to bring data that is read once into L2. Does nothing before Hopper.
DEVICE void prefetch_once([[maybe_unused]] const void *from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
                 "r"(bytes), "l"(cache_policy(true)));
#endif
}

DEVICE void map_prefetch(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The maps have the dimensions [slab, part, row, input in the slab].
DEVICE void tile_copy(uint32_t to, const CUtensorMap &map, int row, int slab, uint32_t barrier,
                      uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(slab), "r"(barrier), "l"(policy)
                 : "memory");
}

// One read of L2 fills the same place, and counts on the same barrier, in both blocks of a cluster.
DEVICE void tile_copy_to_pair(uint32_t to, const CUtensorMap &map, int row, int slab,
                              uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {0, %2, 0, %3}], [%4], 3;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(slab), "r"(barrier)
                 : "memory");
}

// Describes rows of 128 swizzled bytes, which start at `address`, to wgmma.
DEVICE uint64_t tile_descriptor(uint32_t address) {
    constexpr uint64_t SWIZZLE_128 = 1ULL << 62, EIGHT_ROWS = 1024ULL / 16 << 32;
    return SWIZZLE_128 | EIGHT_ROWS | address / 16;
}

DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wgmma_begin or wgmma_wait.
template <int GROUPS> DEVICE void wgmma_pin(float (&sums)[GROUPS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int GROUPS> DEVICE void wgmma_pin(uint32_t (&sums)[GROUPS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++)
        asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
}

// The instruction names every register, so each width has its own list.
#define NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_32 NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define NAMES_48 NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define NAMES_64 NAMES_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define NAMES_80 NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define NAMES_96 NAMES_80 ", %42, %43, %44, %45, %46, %47, %48, %49"
#define NAMES_112 NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57"
#define NAMES_128 NAMES_112 ", %58, %59, %60, %61, %62, %63, %64, %65"
#define NAMES_144 NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73"
#define GROUP(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define SUMS_16 GROUP(0), GROUP(1)
#define SUMS_32 SUMS_16, GROUP(2), GROUP(3)
#define SUMS_48 SUMS_32, GROUP(4), GROUP(5)
#define SUMS_64 SUMS_48, GROUP(6), GROUP(7)
#define SUMS_96 SUMS_64, GROUP(8), GROUP(9), GROUP(10), GROUP(11)
#define SUMS_128 SUMS_96, GROUP(12), GROUP(13), GROUP(14), GROUP(15)
#define SUMS_144 SUMS_128, GROUP(16), GROUP(17)

#define EACH_TILE_WIDTH(DO) DO(16) DO(32) DO(48) DO(64) DO(96) DO(128) DO(144)

#define WGMMA(width, type)                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type \
                 " {" NAMES_##width "}, %0, %1, 1, 1, 1, 0, 0;"                      \
                 : "+l"(x), "+l"(weights), SUMS_##width)

// sums[64, width] += x[64, 16] * weights[width, 16]^T, by a warpgroup. The sums are the bits of
// floats: the compiler may hold a float array as integers, and its moves then serialize the wgmma.
#define DEFINE_WGMMA(width)                                                            \
    template <typename T>                                                              \
    DEVICE void wgmma(uint32_t(&sums)[(width) / 8][4], uint64_t x, uint64_t weights) { \
        if constexpr (is_bf16<T>)                                                      \
            WGMMA(width, "bf16");                                                      \
        else                                                                           \
            WGMMA(width, "f16");                                                       \
    }
EACH_TILE_WIDTH(DEFINE_WGMMA)
