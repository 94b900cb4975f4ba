// The activation functions, for `activate` and for the products that fuse it.
#pragma once

#include "cuda/device.cuh"

constexpr float GELU_LINEAR = 1.5957691216F; // 2 * sqrt(2 / pi)
constexpr float GELU_CUBIC = 0.044715F * GELU_LINEAR;

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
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
