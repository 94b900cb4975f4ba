// What a model is, apart from its weights: a row of options for the one transformer.
#pragma once

#include "common/backend/operations.h"

enum position_kind { POSITION_LEARNED, POSITION_ALIBI, POSITION_ROTARY };

enum head_kind {
    HEAD_LOGITS, // a language model
    HEAD_SCALAR  // a reward model or a critic: one bias-free output for each token
};

// Llama 3's stretching of the slow rotary frequencies. A factor of 0 turns it off.
struct rotary_scaling {
    float factor, low_frequency_factor, high_frequency_factor;
    int32_t original_positions;
};

// Plain data, which travels between processes as it is.
struct model_shape {
    int32_t architecture; // the row of the table of architectures, which names the tensors
    int32_t layers, hidden, feed_forward;
    int32_t heads, kv_heads, head_size;
    int32_t vocabulary;
    int32_t embedding_width; // if not `hidden`, projections lead into and out of the layers
    int32_t max_positions;   // 0 for no limit
    int32_t window;          // of sliding attention; 0 for none

    enum position_kind position;
    int32_t position_offset; // learned: the table's row for position 0
    float rotary_base;
    struct rotary_scaling rotary_scaling;

    enum norm_kind norm; // a layer norm has a bias, an RMS norm none
    float norm_epsilon;
    bool post_norm; // norms follow the residual sums instead of leading the branches
    bool embedding_norm, final_norm, qk_norm;

    enum activation activation;
    bool qkv_bias, out_bias, mlp_bias;

    enum head_kind head;
    bool tied; // the logits' weights are the token embeddings
    float initial_deviation;
};
