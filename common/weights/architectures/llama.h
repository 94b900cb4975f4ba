// What the descendants of Llama share: most keys, defaults and names.
#pragma once

#include "common/weights/architecture_table.h"

extern const struct config_key llama_family_keys[];
extern const struct config_key attention_bias_keys[], mlp_bias_keys[], window_keys[];
extern const struct module llama_family_modules[];

// Qwen's window is off unless asked for, and then starts at layer `max_window_layers`, unless
// `layer_types` says where it applies.
bool adjust_qwen_layer(const json_t *config, int32_t number, struct layer_shape *layer,
                       struct error *error);

// clang-format off
#define LLAMA_COMMON_KEYS                                                  \
    {"num_hidden_layers", KEY_SIZE, FIELD(layers)},                        \
    {"hidden_size", KEY_SIZE, FIELD(hidden)},                              \
    {"intermediate_size", KEY_SIZE, LAYER_FIELD(mlp.width)},               \
    {"num_attention_heads", KEY_SIZE, LAYER_FIELD(attention.heads)},       \
    {"num_key_value_heads", KEY_SIZE, LAYER_FIELD(attention.kv_heads)},    \
    {"head_dim", KEY_SIZE, LAYER_FIELD(attention.head_size)},              \
    {"max_position_embeddings", KEY_SIZE, FIELD(max_positions)},           \
    {"rope_theta", KEY_REAL, LAYER_FIELD(attention.rotary_base)},          \
    {"rms_norm_eps", KEY_REAL, FIELD(norm_epsilon)},                       \
    {"initializer_range", KEY_REAL, FIELD(initial_deviation)}

#define LLAMA_FAMILY_OPTIONS \
    .position = POSITION_ROTARY, .norm = NORM_RMS, .final_norm = true, .initial_deviation = 0.02F

#define LLAMA_FAMILY_DEFAULTS                                                  \
    LLAMA_FAMILY_OPTIONS, .layers = 32, .hidden = 4096, .norm_epsilon = 1e-6F, \
    .ATTENTION.heads = 32, .ATTENTION.rotary_base = 10000, .MLP.activation = ACTIVATION_SWIGLU

#define LLAMA_PREFIXES .prefix = "model.", .layer_prefix = "layers."

#define LLAMA_OUTER_MODULES                     \
    {"embed_tokens", .tensor = TENSOR_TOKENS},  \
    {"norm", .tensor = TENSOR_FINAL_NORM}

#define LLAMA_NORM_MODULES                             \
    {"input_layernorm", .tensor = TENSOR_MIXER_NORM},  \
    {"post_attention_layernorm", .tensor = TENSOR_FEED_FORWARD_NORM}

#define LLAMA_ATTENTION_MODULES                                      \
    {"self_attn.q_proj", .tensor = TENSOR_QKV, .part = PART_QUERY},  \
    {"self_attn.k_proj", .tensor = TENSOR_QKV, .part = PART_KEY},    \
    {"self_attn.v_proj", .tensor = TENSOR_QKV, .part = PART_VALUE},  \
    {"self_attn.q_norm", .tensor = TENSOR_Q_NORM},                   \
    {"self_attn.k_norm", .tensor = TENSOR_K_NORM},                   \
    {"self_attn.o_proj", .tensor = TENSOR_OUT}

#define LLAMA_MLP_MODULES                                       \
    {"mlp.gate_proj", .tensor = TENSOR_UP, .part = PART_GATE},  \
    {"mlp.up_proj", .tensor = TENSOR_UP, .part = PART_UP},      \
    {"mlp.down_proj", .tensor = TENSOR_DOWN}
// clang-format on
