// Qwen3.5, dense and with experts, and the later models that keep its types: Gated DeltaNet, and
// gated attention in every fourth layer.
#include <math.h>
#include <string.h>

#include "common/base/random.h"
#include "common/weights/architectures/experts.h"
#include "common/weights/architectures/llama.h"

#define DELTA types[0].delta

static const struct config_key delta_keys[] = {
    {"linear_num_key_heads", KEY_SIZE, LAYER_FIELD(delta.key_heads)},
    {"linear_num_value_heads", KEY_SIZE, LAYER_FIELD(delta.value_heads)},
    {"linear_key_head_dim", KEY_SIZE, LAYER_FIELD(delta.key_size)},
    {"linear_value_head_dim", KEY_SIZE, LAYER_FIELD(delta.value_size)},
    {0},
};

// It comes after `intermediate_size`, which a model with experts does not use.
static const struct config_key shared_expert_keys[] = {
    {"shared_expert_intermediate_size", KEY_SIZE, LAYER_FIELD(mlp.width)},
    {0},
};

static const struct requirement requirements[] = {
    {"linear_conv_kernel_dim", "4"},
    {"attn_output_gate", "true"},
    {"mlp_only_layers", "null, []"},
    {0},
};

static void make_linear(struct layer_shape *layer) {
    layer->mixer = MIXER_DELTA;
    memset(&layer->attention, 0, sizeof layer->attention);
}

static const struct layer_type layer_types[] = {
    {"full_attention", NULL},
    {"linear_attention", make_linear},
    {0},
};

static bool check_delta(const json_t *config, struct model_shape *shape, struct error *error) {
    (void)config;
    const struct delta_shape *delta = &shape->DELTA;
    if (delta->key_heads && delta->value_heads % delta->key_heads)
        return error_set(error,
                         "linear_num_key_heads is %d, which does not divide the %d value heads",
                         delta->key_heads, delta->value_heads);
    return true;
}

static bool check_delta_and_experts(const json_t *config, struct model_shape *shape,
                                    struct error *error) {
    return check_delta(config, shape, error) && check_experts(config, shape, error);
}

// As in transformers, the rates of decay are uniform from 0.01 to 16.
static void start_vector(enum tensor_id id, uint64_t random_key, int32_t count, float *values) {
    for (int32_t i = 0; i < count; i++) {
        if (id == TENSOR_DELTA_LOG_RATES)
            values[i] = logf(0.01F + 15.99F * random_uniform(random_key, i));
        else if (id == TENSOR_DELTA_STEP_BIASES || id == TENSOR_DELTA_NORM)
            values[i] = 1;
    }
}

// clang-format off
#define DELTA_SIZE_RULES                                                               \
    {"linear_num_key_heads", LAYER_FIELD(delta.key_heads), 1, MAX_DELTA_HEADS, 1},     \
    {"linear_num_value_heads", LAYER_FIELD(delta.value_heads), 1, MAX_DELTA_HEADS, 1}, \
    {"linear_key_head_dim", LAYER_FIELD(delta.key_size), 16, MAX_DELTA_SIZE, 16},      \
    {"linear_value_head_dim", LAYER_FIELD(delta.value_size), 16, MAX_DELTA_SIZE, 16}

static const struct size_rule dense_size_rules[] = {DELTA_SIZE_RULES, {0}};
static const struct size_rule moe_size_rules[] = {DELTA_SIZE_RULES, EXPERTS_SIZE_RULES, {0}};

#define COMMON_MODULES                                                                     \
    LLAMA_OUTER_MODULES, LLAMA_NORM_MODULES, LLAMA_ATTENTION_MODULES,                      \
    {"linear_attn.in_proj_qkv", .tensor = TENSOR_DELTA_IN, .part = PART_DELTA_QKV},        \
    {"linear_attn.in_proj_z", .tensor = TENSOR_DELTA_IN, .part = PART_DELTA_Z},            \
    {"linear_attn.in_proj_b", .tensor = TENSOR_DELTA_IN, .part = PART_DELTA_B},            \
    {"linear_attn.in_proj_a", .tensor = TENSOR_DELTA_IN, .part = PART_DELTA_A},            \
    {"linear_attn.conv1d", .tensor = TENSOR_DELTA_TAPS, .kind = MODULE_CONVOLUTION},       \
    {"linear_attn.A_log", .tensor = TENSOR_DELTA_LOG_RATES, .kind = MODULE_PARAMETER},     \
    {"linear_attn.dt_bias", .tensor = TENSOR_DELTA_STEP_BIASES, .kind = MODULE_PARAMETER}, \
    {"linear_attn.norm", .tensor = TENSOR_DELTA_NORM},                                     \
    {"linear_attn.out_proj", .tensor = TENSOR_DELTA_OUT}

static const struct module dense_modules[] = {COMMON_MODULES, LLAMA_MLP_MODULES, {0}};
static const struct module moe_modules[] = {
    COMMON_MODULES, EXPERTS_MODULES, SHARED_EXPERT_MODULES, {0}};

#define COMMON_DEFAULTS                                                                \
    LLAMA_FAMILY_OPTIONS, .zero_centered_norms = true, .norm_epsilon = 1e-6F,          \
    .vocabulary = 248320, .max_positions = 32768, .MLP.activation = ACTIVATION_SWIGLU, \
    .ATTENTION.heads = 16, .ATTENTION.head_size = 256, .ATTENTION.rotary_base = 10000, \
    .ATTENTION.qk_norm = true, .ATTENTION.qk_norm_offset = 1, .ATTENTION.gated = true, \
    .DELTA = {.key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128}

#define COMMON_RULES                                                     \
    .requirements = requirements, .layer_types = layer_types,            \
    .layer_pattern = {"linear_attention", 4, "full_attention_interval"}, \
    .rope = {.fraction = 0.25F}, .start_vector = start_vector, LLAMA_PREFIXES

const struct architecture qwen3_5_text_architecture = {
    .model_type = "qwen3_5_text", .class_name = "Qwen3_5",
    .scalar_class = "TextForSequenceClassification",
    .defaults = {COMMON_DEFAULTS, .layers = 32, .hidden = 4096, .ATTENTION.kv_heads = 4,
                 .MLP.width = 12288},
    .keys = {llama_family_keys, attention_bias_keys, delta_keys},
    .size_rules = dense_size_rules, .adjust = check_delta,
    COMMON_RULES, .modules = dense_modules};

const struct architecture qwen3_5_moe_text_architecture = {
    .model_type = "qwen3_5_moe_text", .class_name = "Qwen3_5Moe", .lacks_classifier = true,
    .defaults = {COMMON_DEFAULTS, .layers = 40, .hidden = 2048, .ATTENTION.kv_heads = 2,
                 .MLP.width = 512, .types[0].feed_forward = FEED_FORWARD_EXPERTS,
                 .EXPERTS = {.count = 256, .chosen = 8, .width = 512, .normalize = true,
                             .shared = true}},
    .keys = {llama_family_keys, attention_bias_keys, delta_keys, experts_keys, shared_expert_keys},
    .size_rules = moe_size_rules, .adjust = check_delta_and_experts,
    .check_training = check_balancing_loss,
    COMMON_RULES, .modules = moe_modules};
// clang-format on
