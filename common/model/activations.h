// The buffers of one pass through a model. T is the pass's rows, O its outputs, H the hidden width.
#pragma once

#include "common/base/arena.h"
#include "common/model/model.h"

enum retention {
    RETAIN_NOTHING, // no backward pass follows: all layers share one set of buffers
    RETAIN_INPUTS,  // backward runs each layer forward again from its input
    RETAIN_ALL
};

struct activation_sizes {
    enum retention retention;
    int64_t rows, outputs; // the most that T and O will be
    int64_t logit_rows;    // outputs in one chunk of logits
};

struct layer_activations {
    void *input;           // [T, H]: the residual stream
    void *attention_input; // [T, H]: `input`, normed unless the model is post-norm
    void *qkv, *unnormed, *attended;
    float *log_sums;
    void *middle;    // [T, H]: input + the attention branch
    void *mlp_input; // [T, H]: `middle`, normed
    void *up, *activated;
    void *output; // [T, H], post-norm only: mlp_input + the MLP branch
    float *attention_statistics, *mlp_statistics;
    void *low_rank[MAX_ADAPTERS]; // [T, rank]: scale * x * A^T
};

struct activations {
    enum retention retention;

    void *narrow;   // [T, embedding_width], before the projection in
    void *embedded; // [T, H], before the embedding norm
    float *embedding_statistics;

    // Layer l's buffers are layer 0's, l strides further on. There is one more input than layers.
    struct layer_activations first_layer;
    int64_t input_stride, layer_stride; // in bytes
    void *branch;                       // [T, H]: the newest branch's result

    void *selected, *normed, *features; // [O, ...]: the head's stages; one that is skipped aliases
    float *final_statistics;
    float *logits; // [logit_rows, output width]

    // Backward. The head's, the MLP's and attention's lie over one another.
    void *d_stream, *d_branch, *d_low_rank;
    void *d_logits, *d_features, *d_normed;
    void *d_activated, *d_up;
    void *d_attended, *d_qkv;
    float *attention_scratch;
};

struct activations activations_lay_out(struct arena *arena, const struct model *model,
                                       struct activation_sizes sizes);

struct layer_activations activations_of_layer(const struct activations *activations, int32_t layer);

// The columns of `logits`: the padded vocabulary, or a scalar followed by zeros.
int32_t activations_output_width(const struct model *model);
