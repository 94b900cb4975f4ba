// Activation functions.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/number.h"

enum activation {
    ACTIVATION_NONE,
    ACTIVATION_RELU,
    ACTIVATION_GELU,   // the tanh form
    ACTIVATION_SWIGLU, // silu(gate) * up
    ACTIVATION_GEGLU   // gelu(gate) * up
};

// An input row of a gated activation is [gate | up], twice as wide as the output.
HOST_AND_DEVICE bool activation_is_gated(enum activation kind) {
    return kind == ACTIVATION_SWIGLU || kind == ACTIVATION_GEGLU;
}

// y = activation(x). For ReLU, y may be x.
struct activate {
    enum activation kind;
    int64_t rows;
    int32_t width; // of y
    const void *x;
    void *y;
};

// For ReLU, `x` may be the forward pass's y. Unless the kind is gated, dx may be dy.
struct activate_backward {
    enum activation kind;
    int64_t rows;
    int32_t width; // of dy
    const void *x, *dy;
    void *dx;
};
