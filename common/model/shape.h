// What a model is, apart from its weights: the options of the one transformer, and a description of
// each layer. It is plain data, which travels between processes as it is and is never stored.
#pragma once

#include "common/backend/operations.h"

enum { MAX_LAYERS = 1024, MAX_LAYER_TYPES = 8 };

enum position_kind { POSITION_LEARNED, POSITION_ALIBI, POSITION_ROTARY };

enum head_kind {
    HEAD_LOGITS, // a language model
    HEAD_SCALAR  // a reward model or a critic: one bias-free output for each token
};

enum rope_kind { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG };

// How the rotary frequencies are lowered, for a context longer than `original_positions`.
struct rotary_scaling {
    enum rope_kind kind;
    float factor; // divides every frequency, or for Llama 3 and YaRN the slow ones
    int32_t original_positions;
    float amplitude;                                   // multiplies cos and sin; 0 for 1
    float low_frequency_factor, high_frequency_factor; // Llama 3
    float ramp_start, ramp_end;                        // YaRN, in pairs
    float short_factors[MAX_HEAD_SIZE / 2], long_factors[MAX_HEAD_SIZE / 2]; // LongRoPE
};

struct attention_shape {
    int32_t heads, kv_heads, head_size;
    int32_t window;    // of sliding attention; 0 for none
    float rotary_base; // 0 in a layer that does not rotate
    struct rotary_scaling rotary_scaling;
    int32_t rotary_size; // the elements at a head's start that rotate, a multiple of 8; 0 for all
    float score_scale;   // 0 for 1 / sqrt(head_size)
    float query_growth;  // q is multiplied by 1 + growth * log(1 + floor(position / period))
    int32_t query_growth_period;
    float qk_norm_offset; // added to the weights of those norms
    bool qk_norm, qk_norm_across_heads;
    bool gated; // the output, by a sigmoid; each query head's rows are followed by its gates'
    bool qkv_bias, out_bias;
};

static inline int32_t attention_rotary_size(const struct attention_shape *shape) {
    return shape->rotary_size ? shape->rotary_size : shape->head_size;
}

struct mlp_shape {
    int32_t width;
    enum activation activation;
    bool bias;
};

struct experts_shape {
    int32_t count, chosen; // a token goes through `chosen` of them
    int32_t width;         // of one, whose activation is SwiGLU
    bool normalize;        // the chosen ones' weights sum to 1
    bool shared;           // every token also goes through the layer's `mlp`, scaled by a gate
};

// A layer is two sublayers: a token mixer, then a feed-forward. sublayer.c has a row for each kind.
enum mixer_kind { MIXER_ATTENTION, MIXER_DELTA, MIXER_KINDS };
enum feed_forward_kind { FEED_FORWARD_MLP, FEED_FORWARD_EXPERTS, FEED_FORWARD_KINDS };

// In a slice of a model, into how many shares each of these is cut: see parallel.h. The sizes of
// heads and feed-forwards are then a share's. A whole model has zeros.
struct ways {
    int32_t mixer, mlp, experts;
    int32_t results; // the hidden columns, as each sublayer ends
};

static inline int32_t ways_of(int32_t ways) {
    return ways ? ways : 1;
}

struct layer_shape {
    enum mixer_kind mixer;
    struct attention_shape attention;
    struct delta_shape delta;
    enum feed_forward_kind feed_forward;
    struct mlp_shape mlp;
    struct experts_shape experts;
    struct ways ways;
};

struct model_shape {
    int32_t architecture; // the row of the table of architectures, which names the tensors
    int32_t wrapper;      // 1 + the row of the multimodal model round it; 0 for none
    bool stacked_experts; // its files have a tensor for all experts, and not one for each
    bool stored_in_nf4;   // by bitsandbytes, in its files
    int32_t layers, hidden;
    int32_t vocabulary;
    int32_t embedding_width; // if not `hidden`, projections lead into and out of the layers
    int32_t max_positions;   // 0 for no limit

    enum position_kind position;
    int32_t position_offset; // learned: the table's row for position 0

    enum norm_kind norm; // a layer norm has a bias, an RMS norm none
    float norm_epsilon;
    bool zero_centered_norms; // they multiply by 1 + weight
    bool post_norm;           // norms follow the residual sums instead of leading the sublayers
    bool embedding_norm, final_norm;
    bool branch_norms;    // each sublayer's result is normed before it is added to the stream
    bool unnormed_inputs; // and its input is not

    // On the token embeddings, on each sublayer's result, and on the logits. 0 for none.
    float embedding_scale, branch_scale, logits_divisor;

    enum head_kind head;
    bool tied;          // the logits' weights are the token embeddings
    int32_t logit_ways; // as in `struct ways`
    float initial_deviation;

    // Layers that are alike share a type, and whatever follows from a layer's description is worked
    // out once for the type.
    int32_t type_count;
    struct layer_shape types[MAX_LAYER_TYPES];
    uint8_t type_of_layer[MAX_LAYERS];
};

static inline const struct layer_shape *shape_of_layer(const struct model_shape *shape,
                                                       int32_t layer) {
    return &shape->types[shape->type_of_layer[layer]];
}

bool shape_has_experts(const struct model_shape *shape);

// Describes one layer, adding a type if it is a new one. Fails if there is no room for that.
bool shape_set_layer(struct model_shape *shape, int32_t layer, const struct layer_shape *type);

// The sum over the first `layers` layers of a size that is given for each type.
int64_t shape_sum_layers(const struct model_shape *shape, const int64_t *type_sizes,
                         int32_t layers);
