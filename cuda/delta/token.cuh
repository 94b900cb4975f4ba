// The steps of DeltaNet that take one token at a time. HEAD_PACKS lanes hold one head of it.
#pragma once

#include "cuda/delta/square.cuh"
#include "cuda/ops/activation.cuh"

constexpr float UNIT_EPSILON = 1e-6F;

// The taps of eight channels, as they are stored.
struct pack_taps {
    uint4 bits[DELTA_TAPS];
};

template <typename T> DEVICE pack_taps taps_load(const void *taps, int column) {
    auto *from =
        reinterpret_cast<const uint4 *>(static_cast<const T *>(taps) + column * DELTA_TAPS);
    return {{from[0], from[1], from[2], from[3]}};
}

template <typename T> DEVICE float tap_at(const pack_taps &taps, int channel, int tap) {
    return pack_widen<T>(taps.bits[channel / 2])[channel % 2 * DELTA_TAPS + tap];
}

// `inputs` are the oldest first.
template <typename T>
DEVICE pack convolve(const pack_taps &taps, const uint4 (&inputs)[DELTA_TAPS]) {
    pack sums = {};
#pragma unroll
    for (int tap = 0; tap < DELTA_TAPS; tap++) {
        pack input = pack_widen<T>(inputs[tap]);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sums[i] = fmaf(tap_at<T>(taps, i, tap), input[i], sums[i]);
    }
    return sums;
}

DEVICE float head_dot(const pack &left, const pack &right) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PACK; i++)
        sum = fmaf(left[i], right[i], sum);
    return warp_sum<HEAD_PACKS>(sum);
}

DEVICE pack pack_silu(pack x) {
#pragma unroll
    for (float &value : x.values)
        value *= sigmoid(value);
    return x;
}

DEVICE float silu_slope(float x) {
    float open = sigmoid(x);
    return open * fmaf(x, 1 - open, 1);
}

DEVICE float unit_scale(const pack &x) {
    return rsqrtf(head_dot(x, x) + UNIT_EPSILON);
}

// From the convolution's sums to q or k, which have unit length, or to v. The whole warp calls it.
template <typename T> DEVICE uint4 mix(const pack &sums, bool unit_length) {
    pack x = pack_silu(sums);
    float scale = unit_scale(x);
#pragma unroll
    for (float &value : x.values)
        value *= unit_length ? scale : 1;
    return pack_round<T>(x);
}

struct alignas(8) token_gates {
    float beta, g;
};

DEVICE float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

template <typename T> DEVICE float element_at(const void *array, int64_t index) {
    return static_cast<float>(static_cast<const T *>(array)[index]);
}

template <typename T>
DEVICE token_gates gates_of(const struct delta &call, const delta_columns &columns, int64_t row,
                            int head) {
    float b = element_at<T>(call.projected, row * columns.width + columns.b + head);
    float a = element_at<T>(call.projected, row * columns.width + columns.a + head);
    float rate = expf(element_at<T>(call.log_rates, head));
    return {sigmoid(b), -rate * softplus(a + element_at<T>(call.step_biases, head))};
}

DEVICE float norm_scale(const struct delta &call, const pack &o) {
    return rsqrtf(head_dot(o, o) / call.shape.value_size + call.epsilon);
}

// The whole warp calls it.
template <typename T>
DEVICE uint4 gated_norm(const struct delta &call, uint4 o, uint4 z, uint4 weights) {
    pack y = pack_widen<T>(o), gate = pack_silu(pack_widen<T>(z)), weight = pack_widen<T>(weights);
    float scale = norm_scale(call, y);
#pragma unroll
    for (int i = 0; i < PACK; i++)
        y[i] = y[i] * scale * weight[i] * gate[i];
    return pack_round<T>(y);
}

// Zeros unless `valid`.
template <typename T> DEVICE uint4 bits_load(const T *from, bool valid = true) {
    return valid ? *reinterpret_cast<const uint4 *>(from) : uint4{};
}

template <typename T> DEVICE void bits_store(T *to, uint4 bits) {
    *reinterpret_cast<uint4 *>(to) = bits;
}
