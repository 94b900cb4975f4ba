// What happens to a head before attention: its norm, its rotation and its way into the cache.
//
// HEAD_LANES lanes share a head. Each holds four elements of its first half and, after them, the
// four of its second half that they rotate with.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/attention/tile.cuh"

constexpr int HEAD_LANES = WIDEST_HEAD / PACK, QUARTET = PACK / 2;

// One lane's part of a head. Lanes with no part hold zeros, and still join in the sums.
template <typename T> struct head_part {
    int first, half;
    bool present;

    DEVICE head_part(const attention &op, bool head_exists)
        : first(threadIdx.x % HEAD_LANES * QUARTET), half(op.head_size / 2),
          present(head_exists && first < half) {
    }

    DEVICE uint4 load(const void *head) const {
        if (!present)
            return {};
        uint2 low = *reinterpret_cast<const uint2 *>(static_cast<const T *>(head) + first);
        uint2 high = *reinterpret_cast<const uint2 *>(static_cast<const T *>(head) + half + first);
        return {low.x, low.y, high.x, high.y};
    }

    DEVICE void store(T *head, uint4 bits) const {
        if (!present)
            return;
        *reinterpret_cast<uint2 *>(head + first) = {bits.x, bits.y};
        *reinterpret_cast<uint2 *>(head + half + first) = {bits.z, bits.w};
    }

    // The cosine and the sine for each of the four pairs.
    DEVICE pack turns(const attention &op, int64_t position) const {
        return present ? pack_load<float>(op.rotations, 2 * (position * half + first)) : pack{};
    }
};

// A `direction` of -1 undoes the rotation, which is also its backward pass.
DEVICE void head_rotate(pack &x, const pack &turns, float direction) {
#pragma unroll
    for (int i = 0; i < QUARTET; i++) {
        float cosine = turns[2 * i], sine = direction * turns[2 * i + 1];
        float low = x[i], high = x[i + QUARTET];
        x[i] = fmaf(low, cosine, -(high * sine));
        x[i + QUARTET] = fmaf(high, cosine, low * sine);
    }
}

// The mean of a * b over the head.
DEVICE float head_mean(const attention &op, const pack &a, const pack &b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PACK; i++)
        sum = fmaf(a[i], b[i], sum);
    return warp_sum<HEAD_LANES>(sum) / static_cast<float>(op.head_size);
}

DEVICE float head_inverse_deviation(const attention &op, const pack &x) {
    return rsqrtf(head_mean(op, x, x) + op.epsilon);
}

// Makes `bits`, a head of `qkv`, what attention uses; values stay as they are. Whole warps call
// this.
template <typename T>
DEVICE uint4 head_prepare(const attention &op, const head_part<T> &part, int64_t row, int head,
                          uint4 bits, const pack &turns) {
    bool is_value = head >= op.heads + op.kv_heads;
    pack x = pack_widen<T>(bits);
    if (op.q_norm) {
        pack weights = pack_widen<T>(part.load(head < op.heads ? op.q_norm : op.k_norm));
        float inverse = head_inverse_deviation(op, x);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            x[i] = x[i] * inverse * weights[i];
    }
    if (op.rotations)
        head_rotate(x, turns, 1);
    if (op.unnormed && !is_value)
        part.store(head_at<T>(op, op.unnormed, op.heads + op.kv_heads, row, head), bits);
    return is_value ? bits : pack_round<T>(x);
}

template <typename T>
DEVICE uint4 head_prepare(const attention &op, const head_part<T> &part, int64_t row, int head,
                          int position) {
    uint4 bits = part.load(qkv_at<T>(op, op.qkv, row, head));
    return head_prepare(op, part, row, head, bits,
                        op.rotations ? part.turns(op, position) : pack{});
}

// Where a key or value head of `qkv` belongs in a page.
template <typename T>
DEVICE T *head_in_page(const attention &op, int page, int position, int head) {
    int half = head < op.heads + op.kv_heads ? CACHED_KEYS : CACHED_VALUES;
    return cache_at<T>(op, page, head - op.heads - half * op.kv_heads, half) +
           position % PAGE_TOKENS * op.head_size;
}

// Prepares q and k in place, and stores keys and values in the cache if there is one.
void attention_prepare(cuda_context *context, const attention &op);

// The gradients of keys and values as fp32 terms that are yet to be added up.
struct key_terms {
    float *data; // [count, rows, 2 * kv_heads, head_size]; NULL when `d_qkv` has the sums
    int count;
};

// Takes `d_qkv` from the prepared heads back to those that came.
void attention_prepare_backward(cuda_context *context, const attention_backward &op,
                                key_terms terms);
