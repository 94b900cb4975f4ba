// OPT, BLOOM and GPT-2: layer norms, biases, and no rotation.
#include "common/weights/architecture_table.h"

#define GPT_FAMILY_DEFAULTS                                                             \
    .norm = NORM_LAYER, .norm_epsilon = 1e-5F, .final_norm = true, .tied = true,        \
    .initial_deviation = 0.02F, .ATTENTION.qkv_bias = true, .ATTENTION.out_bias = true, \
    .MLP.bias = true

static const struct config_key opt_keys[] = {
    {"num_hidden_layers", KEY_SIZE, FIELD(layers)},
    {"hidden_size", KEY_SIZE, FIELD(hidden)},
    {"ffn_dim", KEY_SIZE, LAYER_FIELD(mlp.width)},
    {"num_attention_heads", KEY_SIZE, LAYER_FIELD(attention.heads)},
    {"word_embed_proj_dim", KEY_SIZE, FIELD(embedding_width)},
    {"max_position_embeddings", KEY_SIZE, FIELD(max_positions)},
    {"do_layer_norm_before", KEY_NEGATED_FLAG, FIELD(post_norm)},
    {"_remove_final_layer_norm", KEY_NEGATED_FLAG, FIELD(final_norm)},
    {"activation_function", KEY_ACTIVATION, LAYER_FIELD(mlp.activation)},
    {"enable_bias", KEY_FLAG, LAYER_FIELD(attention.qkv_bias)},
    {"enable_bias", KEY_FLAG, LAYER_FIELD(attention.out_bias)},
    {"enable_bias", KEY_FLAG, LAYER_FIELD(mlp.bias)},
    {"init_std", KEY_REAL, FIELD(initial_deviation)},
    {0},
};

static const struct requirement opt_requirements[] = {
    {"layer_norm_elementwise_affine", "true"},
    {0},
};

static bool adjust_opt(const json_t *config, struct model_shape *shape, struct error *error) {
    (void)config, (void)error;
    shape->final_norm = shape->final_norm && !shape->post_norm;
    return true;
}

static const struct module opt_modules[] = {
    {"decoder.embed_tokens", .tensor = TENSOR_TOKENS},
    {"decoder.embed_positions", .tensor = TENSOR_POSITIONS},
    {"decoder.project_in", .tensor = TENSOR_PROJECT_IN},
    {"self_attn_layer_norm", .tensor = TENSOR_MIXER_NORM},
    {"self_attn.q_proj", .tensor = TENSOR_QKV, .part = PART_QUERY},
    {"self_attn.k_proj", .tensor = TENSOR_QKV, .part = PART_KEY},
    {"self_attn.v_proj", .tensor = TENSOR_QKV, .part = PART_VALUE},
    {"self_attn.out_proj", .tensor = TENSOR_OUT},
    {"final_layer_norm", .tensor = TENSOR_FEED_FORWARD_NORM},
    {"fc1", .tensor = TENSOR_UP},
    {"fc2", .tensor = TENSOR_DOWN},
    {"decoder.final_layer_norm", .tensor = TENSOR_FINAL_NORM},
    {"decoder.project_out", .tensor = TENSOR_PROJECT_OUT},
    {0},
};

static const struct config_key bloom_keys[] = {
    {"n_layer", KEY_SIZE, FIELD(layers)},
    {"num_hidden_layers", KEY_SIZE, FIELD(layers)},
    {"hidden_size", KEY_SIZE, FIELD(hidden)},
    {"n_embed", KEY_SIZE, FIELD(hidden)},
    {"n_head", KEY_SIZE, LAYER_FIELD(attention.heads)},
    {"num_attention_heads", KEY_SIZE, LAYER_FIELD(attention.heads)},
    {"layer_norm_epsilon", KEY_REAL, FIELD(norm_epsilon)},
    {"initializer_range", KEY_REAL, FIELD(initial_deviation)},
    {0},
};

static const struct requirement bloom_requirements[] = {
    {"apply_residual_connection_post_layernorm", "false"},
    {0},
};

static const struct module bloom_modules[] = {
    {"word_embeddings", .tensor = TENSOR_TOKENS},
    {"word_embeddings_layernorm", .tensor = TENSOR_EMBEDDING_NORM},
    {"input_layernorm", .tensor = TENSOR_MIXER_NORM},
    {"self_attention.query_key_value", .tensor = TENSOR_QKV, .order = ORDER_BY_HEAD},
    {"self_attention.dense", .tensor = TENSOR_OUT},
    {"post_attention_layernorm", .tensor = TENSOR_FEED_FORWARD_NORM},
    {"mlp.dense_h_to_4h", .tensor = TENSOR_UP},
    {"mlp.dense_4h_to_h", .tensor = TENSOR_DOWN},
    {"ln_f", .tensor = TENSOR_FINAL_NORM},
    {0},
};

static const struct config_key gpt2_keys[] = {
    {"n_layer", KEY_SIZE, FIELD(layers)},
    {"num_hidden_layers", KEY_SIZE, FIELD(layers)},
    {"n_embd", KEY_SIZE, FIELD(hidden)},
    {"hidden_size", KEY_SIZE, FIELD(hidden)},
    {"n_inner", KEY_SIZE, LAYER_FIELD(mlp.width)},
    {"n_head", KEY_SIZE, LAYER_FIELD(attention.heads)},
    {"num_attention_heads", KEY_SIZE, LAYER_FIELD(attention.heads)},
    {"n_positions", KEY_SIZE, FIELD(max_positions)},
    {"max_position_embeddings", KEY_SIZE, FIELD(max_positions)},
    {"layer_norm_epsilon", KEY_REAL, FIELD(norm_epsilon)},
    {"activation_function", KEY_ACTIVATION, LAYER_FIELD(mlp.activation)},
    {"initializer_range", KEY_REAL, FIELD(initial_deviation)},
    {0},
};

static const struct requirement gpt2_requirements[] = {
    {"scale_attn_weights", "true"},
    {"scale_attn_by_inverse_layer_idx", "false"},
    {"add_cross_attention", "false"},
    {0},
};

static const struct module gpt2_modules[] = {
    {"wte", .tensor = TENSOR_TOKENS},
    {"wpe", .tensor = TENSOR_POSITIONS},
    {"ln_1", .tensor = TENSOR_MIXER_NORM},
    {"attn.c_attn", .tensor = TENSOR_QKV, .order = ORDER_TRANSPOSED},
    {"attn.c_proj", .tensor = TENSOR_OUT, .order = ORDER_TRANSPOSED},
    {"ln_2", .tensor = TENSOR_FEED_FORWARD_NORM},
    {"mlp.c_fc", .tensor = TENSOR_UP, .order = ORDER_TRANSPOSED},
    {"mlp.c_proj", .tensor = TENSOR_DOWN, .order = ORDER_TRANSPOSED},
    {"ln_f", .tensor = TENSOR_FINAL_NORM},
    {0},
};

// clang-format off
const struct architecture opt_architecture = {
    .model_type = "opt", .class_name = "OPT",
    .defaults = {GPT_FAMILY_DEFAULTS, .layers = 12, .hidden = 768, .vocabulary = 50272,
                 .max_positions = 2048, .position = POSITION_LEARNED, .position_offset = 2,
                 .ATTENTION.heads = 12, .MLP.width = 3072, .MLP.activation = ACTIVATION_RELU},
    .keys = {opt_keys}, .requirements = opt_requirements, .adjust = adjust_opt,
    .prefix = "model.", .layer_prefix = "decoder.layers.", .modules = opt_modules};

const struct architecture bloom_architecture = {
    .model_type = "bloom", .class_name = "Bloom",
    .defaults = {GPT_FAMILY_DEFAULTS, .layers = 2, .hidden = 64, .vocabulary = 250880,
                 .position = POSITION_ALIBI, .embedding_norm = true,
                 .ATTENTION.heads = 8, .MLP.activation = ACTIVATION_GELU},
    .keys = {bloom_keys}, .requirements = bloom_requirements,
    .prefix = "transformer.", .layer_prefix = "h.", .modules = bloom_modules};

const struct architecture gpt2_architecture = {
    .model_type = "gpt2", .class_name = "GPT2", .causal_class = "LMHeadModel",
    .defaults = {GPT_FAMILY_DEFAULTS, .layers = 12, .hidden = 768, .vocabulary = 50257,
                 .max_positions = 1024, .position = POSITION_LEARNED,
                 .ATTENTION.heads = 12, .MLP.activation = ACTIVATION_GELU},
    .keys = {gpt2_keys}, .requirements = gpt2_requirements,
    .prefix = "transformer.", .layer_prefix = "h.", .buffer_suffix = ".attn.bias",
    .modules = gpt2_modules};
// clang-format on
