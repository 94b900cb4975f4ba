// What happens to a head before attention: its norm, its rotation and its way into the cache.
//
// HEAD_LANES lanes share a head. Each holds two quartets of elements: one of the first half of the
// part that rotates and the one that it pairs with, or else two neighbours from the rest.
#pragma once

#include "cuda/attention/layout.cuh"

template <int D> constexpr int HEAD_LANES = (D <= 128 ? 128 : 256) / PACK;
constexpr int QUARTET = PACK / 2;

// What its position does to a lane's part of a head.
struct head_turns {
    pack angles;  // the cosine and the sine for each of the four pairs
    float growth; // of a query
};

// One lane's part of a head. Lanes with no part hold zeros, and still join in the sums.
template <typename T, int D> struct head_part {
    static constexpr int LANES = HEAD_LANES<D>;

    int low, high; // the columns of its quartets
    bool present, rotates;

    DEVICE head_part(const attention &op, bool head_exists) {
        int start = threadIdx.x % LANES * PACK;
        bool paired = start < op.rotary_size;
        low = paired ? start / 2 : start;
        high = low + (paired ? op.rotary_size / 2 : QUARTET);
        present = head_exists && start < op.head_size;
        rotates = present && paired && op.rotations;
    }

    DEVICE uint4 load(const void *head) const {
        if (!present)
            return {};
        uint2 first = *reinterpret_cast<const uint2 *>(static_cast<const T *>(head) + low);
        uint2 second = *reinterpret_cast<const uint2 *>(static_cast<const T *>(head) + high);
        return {first.x, first.y, second.x, second.y};
    }

    DEVICE void store(T *head, uint4 bits) const {
        if (!present)
            return;
        *reinterpret_cast<uint2 *>(head + low) = {bits.x, bits.y};
        *reinterpret_cast<uint2 *>(head + high) = {bits.z, bits.w};
    }

    DEVICE pack weights(const attention &op, int head) const {
        bool is_query = head < op.heads;
        int before = op.norm_across_heads ? (is_query ? head : head - op.heads) * op.head_size : 0;
        pack weights =
            pack_widen<T>(load(static_cast<const T *>(is_query ? op.q_norm : op.k_norm) + before));
#pragma unroll
        for (int i = 0; i < PACK; i++)
            weights[i] += op.norm_offset;
        return weights;
    }

    DEVICE head_turns turns(const attention &op, int position) const {
        head_turns turns = {{}, 1};
        if (rotates)
            turns.angles =
                pack_load<float>(op.rotations, int64_t{position} * op.rotary_size + 2 * low);
        if (op.query_growth != 0)
            turns.growth =
                fmaf(op.query_growth,
                     __logf(static_cast<float>(1 + position / op.query_growth_period)), 1);
        return turns;
    }

    // With a `direction` of -1 this is its own backward pass.
    DEVICE void turn(const attention &op, int head, pack &x, const head_turns &turns,
                     float direction) const {
#pragma unroll
        for (int i = 0; rotates && i < QUARTET; i++) {
            float cosine = turns.angles[2 * i], sine = direction * turns.angles[2 * i + 1];
            float first = x[i], second = x[i + QUARTET];
            x[i] = fmaf(first, cosine, -(second * sine));
            x[i + QUARTET] = fmaf(second, cosine, first * sine);
        }
#pragma unroll
        for (int i = 0; i < PACK; i++)
            x[i] *= head < op.heads ? turns.growth : 1;
    }

    // The mean of a * b over the head.
    static DEVICE float mean(const attention &op, const pack &a, const pack &b) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum = fmaf(a[i], b[i], sum);
        return warp_sum<LANES>(sum) / static_cast<float>(op.head_size);
    }

    static DEVICE float inverse_deviation(const attention &op, const pack &x) {
        return rsqrtf(mean(op, x, x) + op.epsilon);
    }
};

// Makes `bits`, a head of `qkv`, what attention uses; values stay as they are. Whole warps call
// this. A norm across heads needs `row_inverse`, the inverse deviation of all of them.
template <typename T, int D>
DEVICE uint4 head_prepare(const attention &op, const head_part<T, D> &part, int64_t row, int head,
                          uint4 bits, const head_turns &turns, const float *row_inverse = nullptr) {
    int last_key = op.heads + op.kv_heads - 1;
    pack x = pack_widen<T>(bits);
    if (op.q_norm) {
        pack weights = part.weights(op, min(head, last_key));
        float inverse = row_inverse ? *row_inverse : part.inverse_deviation(op, x);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            x[i] = x[i] * inverse * weights[i];
    }
    part.turn(op, head, x, turns, 1);
    if (op.unnormed && head <= last_key)
        part.store(head_at<T>(op, op.unnormed, op.heads + op.kv_heads, row, head), bits);
    return head > last_key ? bits : pack_round<T>(x);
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

// Multiplies `y` by the sigmoid of the gates.
void attention_gate(cuda_context *context, const attention &op);

// The gradients of keys and values as fp32 terms that are yet to be added up.
struct key_terms {
    float *data; // [count, rows, 2 * kv_heads, head_size]; NULL when there are none
    int count;
};

// The gradients of all heads in fp32, as fused_hopper.cu sums them. Those of queries and keys have
// yet to be multiplied by the scores' scale.
struct gradient_sums {
    static constexpr int WIDTH = 128;
    float *data; // [heads + 2 * kv_heads, rows, WIDTH]; NULL when there are none

    DEVICE float *at(const attention &op, int head, int64_t row) const {
        return data + by_head(op, head, row) * WIDTH;
    }

    // Packs change places within a row, so that shared memory takes four rows at once.
    static DEVICE int place(int row, int column) {
        return column ^ row % 4 * PACK;
    }
};

// Takes the gradients of the prepared heads back to `d_qkv`, of those that came. Any that neither
// `terms` nor `sums` has are in `d_qkv`.
void attention_prepare_backward(cuda_context *context, const attention_backward &op,
                                key_terms terms, gradient_sums sums);
