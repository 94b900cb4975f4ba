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

// Where a sublayer takes the buffers that only it knows of.
struct sublayer_memory {
    struct arena saved;           // from its forward pass to its backward pass
    struct arena scratch;         // within its backward pass, or a forward pass that one follows
    int64_t rows;                 // the most that T will be
    int64_t column_bytes;         // of that many rows, in the model's dtype
    int32_t hidden, adapter_rank; // the second as stored, and 0 without LoRA
    bool backward;                // a backward pass follows
};

// A sublayer's result, before any norm of its own.
struct unnormed_branch {
    void *result; // [T, H]
    float *statistics;
};

// All are [T, H] but the statistics and `low_rank`.
struct layer_activations {
    void *input;              // the residual stream
    void *mixer_input;        // `input`, normed if a norm leads the sublayers
    void *middle;             // input + the mixer's result
    void *feed_forward_input; // `middle`, normed unless the model has `unnormed_inputs`
    void *output;             // post-norm only: feed_forward_input + the feed-forward's result
    float *mixer_statistics, *feed_forward_statistics;
    struct unnormed_branch mixer_branch, feed_forward_branch;
    void *low_rank[TENSOR_COUNT]; // of each adapted tensor: see `struct linear_adapters`
    struct sublayer_memory mixer, feed_forward;
};

struct activations {
    struct activation_sizes sizes;

    void *narrow;   // [T, embedding_width], before the projection in
    void *embedded; // [T, H], before the embedding norm
    float *embedding_statistics;

    // The layers' inputs, of which there is one more than layers, and their other buffers. Either
    // lie one after another if they are retained, and otherwise over one another.
    char *inputs, *layers;
    int64_t input_stride;                // in bytes
    int64_t type_bytes[MAX_LAYER_TYPES]; // of the other buffers of one layer
    void *branch;                        // [T, H]: the newest sublayer's result

    void *shares;      // every rank's, in one join of a slice
    void *dequantized; // one matrix at a time, of a model that has them in NF4

    void *selected, *normed, *features; // [O, ...]: the head's steps; one that is skipped aliases
    float *final_statistics;
    float *logits; // [logit_rows, output width]

    // Backward.
    void *d_stream, *d_branch, *d_low_rank;
    void *d_logits, *d_features, *d_normed;
    void *scratch; // of one sublayer at a time, over the head's buffers
};

struct activations activations_lay_out(struct arena *arena, const struct model *model,
                                       struct activation_sizes sizes);

struct layer_activations activations_of_layer(const struct activations *all,
                                              const struct model *model, int32_t layer);

// The columns of `logits`: the padded vocabulary, or a scalar followed by zeros.
int32_t activations_output_width(const struct model *model);
