// What kernels are built from: 16-byte packs, sums over a warp, and wrappers for PTX instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include <type_traits>

#define DEVICE __device__ __forceinline__

using bf16 = __nv_bfloat16;
using fp16 = __half;
template <typename T> constexpr bool is_bf16 = std::is_same_v<T, bf16>;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int PACK = 8; // elements in 16 bytes

// Two values rounded to T, the first in the low half.
template <typename T> DEVICE uint32_t pair_round(float low, float high) {
    uint32_t pair;
    if constexpr (is_bf16<T>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <typename T> DEVICE float2 pair_widen(uint32_t pair) {
    if constexpr (is_bf16<T>)
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    else
        return __half22float2(*reinterpret_cast<const __half2 *>(&pair));
}

// Gives zero in place of a subnormal.
DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Eight consecutive elements, in fp32.
struct pack {
    float values[PACK];
    DEVICE float &operator[](int i) {
        return values[i];
    }
    DEVICE float operator[](int i) const {
        return values[i];
    }
};

template <typename T> DEVICE pack pack_widen(uint4 bits) {
    float2 a = pair_widen<T>(bits.x), b = pair_widen<T>(bits.y);
    float2 c = pair_widen<T>(bits.z), d = pair_widen<T>(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <typename T> DEVICE uint4 pack_round(const pack &p) {
    return {pair_round<T>(p[0], p[1]), pair_round<T>(p[2], p[3]), pair_round<T>(p[4], p[5]),
            pair_round<T>(p[6], p[7])};
}

// The elements from `offset` on of an array of T, which may be float.
template <typename T> DEVICE pack pack_load(const void *array, int64_t offset) {
    const T *from = static_cast<const T *>(array) + offset;
    if constexpr (std::is_same_v<T, float>) {
        float4 a = reinterpret_cast<const float4 *>(from)[0];
        float4 b = reinterpret_cast<const float4 *>(from)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    } else {
        return pack_widen<T>(*reinterpret_cast<const uint4 *>(from));
    }
}

template <typename T> DEVICE void pack_store(void *array, int64_t offset, const pack &p) {
    T *to = static_cast<T *>(array) + offset;
    if constexpr (std::is_same_v<T, float>) {
        reinterpret_cast<float4 *>(to)[0] = {p[0], p[1], p[2], p[3]};
        reinterpret_cast<float4 *>(to)[1] = {p[4], p[5], p[6], p[7]};
    } else {
        *reinterpret_cast<uint4 *>(to) = pack_round<T>(p);
    }
}

// Over each aligned group of LANES lanes. Every lane gets the same bits.
template <int LANES = WARP, typename Number> DEVICE Number warp_sum(Number value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = WARP> DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Programmatic dependent launch: see launch_shape. Both do nothing in a plain launch.
DEVICE void dependency_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void dependency_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An L2 policy: data that is read once should be the first to leave.
DEVICE uint64_t cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// Starts a copy of 16 bytes to shared memory; of zeros, reading nothing, unless `valid`.
DEVICE void async_copy(uint32_t to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

// The same copy, of data that is read once.
// ptxas 13.0 makes an illegal instruction of it if part of `to` stays in a uniform register, which
// shows in the SASS as `desc[UR1]`.
DEVICE void async_copy_once(uint32_t to, const void *from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(valid ? 16 : 0), "l"(cache_policy(true))
                 : "memory");
}

DEVICE void async_copy_word(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the newest PENDING.
template <int PENDING> DEVICE void async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices. Lane 8 * m + r gives the address of row r of matrix m.
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

// sums[16, 8] += a[16, 16] * b[16, 8], in the fragment layouts of mma.m16n8k16.
template <typename T>
DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(type)                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (is_bf16<T>)
        MMA("bf16");
    else
        MMA("f16");
#undef MMA
}
