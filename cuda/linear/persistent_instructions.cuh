// Wrappers for the Hopper instructions that only the persistent product uses.
#pragma once

#include "cuda/linear/hopper.cuh"

namespace persistent {

// The maps have the dimensions [row, column]. What a box holds outside the matrix, on any side,
// reads as zero.
DEVICE void box_copy(uint32_t to, const CUtensorMap &map, int row, int column, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier)
                 : "memory");
}

// One read of L2 fills the same place, and counts on the same barrier, in both blocks of a cluster.
DEVICE void box_copy_to_pair(uint32_t to, const CUtensorMap &map, int row, int column,
                             uint32_t barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], 3, %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
                 : "memory");
}

// The inverse of `load_matrices`.
DEVICE void store_matrices(uint32_t address, const uint32_t (&from)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

#define NAMES_136 NAMES_128 ", %66, %67, %68, %69"
#define NAMES_256                                                                                  \
    NAMES_144 ", %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, " \
              "%90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, "   \
              "%105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "     \
              "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define SUMS_136 SUMS_128, GROUP(16)
#define SUMS_256                                                                           \
    SUMS_144, GROUP(18), GROUP(19), GROUP(20), GROUP(21), GROUP(22), GROUP(23), GROUP(24), \
        GROUP(25), GROUP(26), GROUP(27), GROUP(28), GROUP(29), GROUP(30), GROUP(31)

#define STEP(width, type, keep_name, transposed_name)                                  \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " keep_name ", 0;\n"            \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type   \
                 " {" NAMES_##width "}, %0, %1, keep, 1, 1, 0, " transposed_name "; }" \
                 : "+l"(x), "+l"(weights), SUMS_##width                                \
                 : "r"(int{keep}), "n"(int{TRANSPOSED}))

// As `wgmma`, but the old sums count only if they are to be kept, and TRANSPOSED weights are
// [16, width].
#define DEFINE_STEP(width, ...)                                                           \
    template <typename T, bool TRANSPOSED>                                                \
    DEVICE void wgmma_step(uint32_t(&sums)[(width) / 8][4], uint64_t x, uint64_t weights, \
                           bool keep) {                                                   \
        if constexpr (is_bf16<T>)                                                         \
            STEP(width, "bf16", __VA_ARGS__);                                             \
        else                                                                              \
            STEP(width, "f16", __VA_ARGS__);                                              \
    }
DEFINE_STEP(136, "%70", "%71")
DEFINE_STEP(256, "%130", "%131")

} // namespace persistent
