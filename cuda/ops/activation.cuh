// The activation functions, for `activate` and for the products that fuse it.
#pragma once

#include <cmath>

#include "cuda/context.cuh"

constexpr float GELU_LINEAR = 1.5957691216F; // 2 * sqrt(2 / pi)
constexpr float GELU_CUBIC = 0.044715F * GELU_LINEAR;

DEVICE float sigmoid(float x) {
    // The intrinsics spend more than half of their instructions on subnormals, which 1 + e loses.
    float e = power_of_two(x * -static_cast<float>(M_LOG2E)), inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + e));
    return inverse;
}

DEVICE float relu(float x) {
    return x <= 0 ? 0 : x;
}

// (1 + tanh(u)) / 2 is sigmoid(2 * u).
DEVICE float gelu_gate(float x) {
    return sigmoid(x * fmaf(GELU_CUBIC, x * x, GELU_LINEAR));
}

DEVICE float gelu(float x) {
    return x * gelu_gate(x);
}

DEVICE float swiglu(float gate, float up) {
    return gate * sigmoid(gate) * up;
}

DEVICE float geglu(float gate, float up) {
    return gelu(gate) * up;
}

DEVICE float gelu_slope(float x) {
    float gate = gelu_gate(x);
    return fmaf(x * gate * (1 - gate), fmaf(3 * GELU_CUBIC, x * x, GELU_LINEAR), gate);
}

// For a gated kind, `x` is the gate. No other kind reads `up`.
DEVICE pack pack_activate(activation kind, pack x, const pack &up) {
    if (kind == ACTIVATION_SWIGLU)
        for (int i = 0; i < PACK; i++)
            x[i] = swiglu(x[i], up[i]);
    else if (kind == ACTIVATION_RELU)
        for (float &value : x.values)
            value = relu(value);
    else if (kind == ACTIVATION_GELU)
        for (float &value : x.values)
            value = gelu(value);
    else if (kind == ACTIVATION_GEGLU)
        for (int i = 0; i < PACK; i++)
            x[i] = geglu(x[i], up[i]);
    return x;
}

// Turns `d` from the gradient of the result into that of `x`. Only a gated kind writes `d_up`.
DEVICE void pack_activate_backward(activation kind, const pack &x, const pack &up, pack &d,
                                   pack &d_up) {
    if (kind == ACTIVATION_SWIGLU)
        for (int i = 0; i < PACK; i++) {
            float open = sigmoid(x[i]);
            d_up[i] = d[i] * x[i] * open;
            d[i] *= up[i] * open * fmaf(x[i], 1 - open, 1);
        }
    else if (kind == ACTIVATION_RELU)
        for (int i = 0; i < PACK; i++)
            d[i] = x[i] > 0 ? d[i] : 0;
    else if (kind == ACTIVATION_GELU)
        for (int i = 0; i < PACK; i++)
            d[i] *= gelu_slope(x[i]);
    else if (kind == ACTIVATION_GEGLU)
        for (int i = 0; i < PACK; i++) {
            d_up[i] = d[i] * gelu(x[i]);
            d[i] *= up[i] * gelu_slope(x[i]);
        }
}
