// Mixtures of experts: routing rows to experts, the experts' products, and the sum of the results.
//
// Each row chooses some experts. A choice has the number row * chosen + its rank, and a *place*:
// its position when all choices are sorted stably by expert. No count is ever known to the host.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_EXPERTS = 512, MAX_CHOSEN_EXPERTS = 32 };

// `route` writes the arrays, and the other operations read them. There are fewer than 2^31 places.
struct routing {
    int64_t rows;
    int32_t experts, chosen;
    int32_t *choices; // [rows, chosen]: experts, by falling logit, with ties to the lower index
    float *weights;   // [rows, chosen]
    int32_t *places;  // [rows, chosen]
    int32_t *origins; // [places]: the choice at each
    int32_t *starts;  // [experts + 1]: each expert's first place
};

static inline int64_t routing_places(const struct routing *routing) {
    return routing->rows * routing->chosen;
}

// Counts over several routings.
struct expert_tally {
    uint64_t experts, touched; // the second are those that some row chose
};

// A row's weights are the softmax of its logits, at the experts that it chose. Whatever the logits
// hold, NaN included, it chooses different experts that exist.
struct route {
    struct routing routing;
    const float *logits; // [rows, experts]
    int32_t stride;
    bool normalize;             // the softmax is over the chosen alone
    struct expert_tally *tally; // added to, unless NULL
};

struct route_backward {
    struct route forward;
    const float *d_weights; // [rows, chosen]
    void *d_logits;         // [rows, stride], with zeros past the experts
};

// LoRA's update to every expert's matrix. A rank of 0 is none.
struct grouped_adapter {
    int32_t rank;
    float scale;
    const void *a, *b; // [experts, rank, inputs] and [experts, outputs, rank]
    float *d_a, *d_b;
    void *low_rank;   // [places, rank]: scale * x * a^T, which the backward pass reads
    void *d_low_rank; // [places, rank]: scratch for the backward pass
};

// y = x * weight^T + low_rank * b^T, at each place with the matrices of its expert.
struct grouped_linear {
    struct routing routing;
    int32_t inputs, outputs;
    const void *x;      // [places, inputs]
    bool x_by_row;      // x is [rows, inputs] instead, and a place reads the row that chose it
    const void *weight; // [experts, outputs, inputs]
    struct grouped_adapter adapter;
    void *y; // [places, outputs]; may be NULL

    // Unless NULL, [places, outputs / 2]: the choice's weight times SwiGLU of y as that would be
    // stored. Weighting here, and not after the next product, spares backward that product's
    // result.
    void *activated;
};

// dx = dy * weight + d_low_rank * a, where d_low_rank = scale * dy * b. For each expert, over its
// places: d_weight += dy^T * x, d_b += dy^T * low_rank and d_a += d_low_rank^T * x.
struct grouped_linear_backward {
    struct routing routing;
    int32_t inputs, outputs;
    const void *x, *dy;
    bool x_by_row, dy_by_row;
    const void *weight;
    struct grouped_adapter adapter;
    void *dx; // [places, inputs]
    float *d_weight;
};

// The gradients of `grouped_linear`'s activation.
struct grouped_activate_backward {
    struct routing routing;
    int32_t width; // of `d_activated`
    const void *y, *d_activated;
    void *dy;
    float *d_weights; // [rows, chosen]; written, not added to
};

// A row of y is the sum of these, in this order: the old y when accumulating, x at each of the
// row's places by rank, and sigmoid(gate) * shared.
struct combine {
    struct routing routing;
    int32_t width;
    const void *x; // [places, width]
    void *y;       // [rows, width]
    bool accumulate;
    const void *shared; // [rows, width]; may be NULL
    const float *gates; // one for each row
    int32_t gate_stride;
};

// The gradients of the last term of `combine`. That of x is dy itself, read by row.
struct combine_backward {
    int64_t rows;
    int32_t width;
    const void *shared, *dy;
    const float *gates;
    int32_t gate_stride;      // of `d_gates` too
    void *d_shared, *d_gates; // `gates` and `d_gates` need no alignment
};
