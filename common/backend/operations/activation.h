// Activation functions.
#pragma once

#include <stdint.h>

enum activation {
    ACTIVATION_NONE,
    ACTIVATION_RELU,
    ACTIVATION_GELU,  // the tanh form
    ACTIVATION_SWIGLU // an input row is [gate | up], twice as wide as the output: silu(gate) * up
};

// y = activation(x). For ReLU, y may be x.
struct activate {
    enum activation kind;
    int64_t rows;
    int32_t width; // of y
    const void *x;
    void *y;
};

// For ReLU, `x` may be the forward pass's y. Except for SwiGLU, dx may be dy.
struct activate_backward {
    enum activation kind;
    int64_t rows;
    int32_t width; // of dy
    const void *x, *dy;
    void *dx;
};
