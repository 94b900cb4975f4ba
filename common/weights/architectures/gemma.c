// Gemma 3: four norms in a layer, and sliding and full layers with a rope each.
#include <math.h>

#include "common/weights/architectures/llama.h"

// Some files have Llama's hidden_act too, which transformers does not read here.
static const struct config_key gemma3_keys[] = {
    LLAMA_COMMON_KEYS,
    {"hidden_activation", KEY_ACTIVATION, LAYER_FIELD(mlp.activation)},
    {0},
};

static const struct requirement gemma3_requirements[] = {
    {"final_logit_softcapping", "null"},
    {"attn_logit_softcapping", "null"},
    {"use_bidirectional_attention", "false"},
    {0},
};

static bool adjust_gemma3(const json_t *config, struct model_shape *shape, struct error *error) {
    float scalar = 256;
    if (!settings_positive(config, "query_pre_attn_scalar", &scalar, error))
        return false;
    shape->ATTENTION.score_scale = 1 / sqrtf(scalar);
    shape->embedding_scale = sqrtf((float)shape->hidden);
    return true;
}

static const struct module gemma3_modules[] = {
    LLAMA_OUTER_MODULES,
    {"input_layernorm", .tensor = TENSOR_MIXER_NORM},
    LLAMA_ATTENTION_MODULES,
    {"post_attention_layernorm", .tensor = TENSOR_MIXER_BRANCH_NORM},
    {"pre_feedforward_layernorm", .tensor = TENSOR_FEED_FORWARD_NORM},
    LLAMA_MLP_MODULES,
    {"post_feedforward_layernorm", .tensor = TENSOR_FEED_FORWARD_BRANCH_NORM},
    {0},
};

// clang-format off
const struct architecture gemma3_text_architecture = {
    .model_type = "gemma3_text", .class_name = "Gemma3",
    .scalar_class = "TextForSequenceClassification",
    .defaults = {LLAMA_FAMILY_OPTIONS, .layers = 26, .hidden = 2304, .vocabulary = 262208,
                 .max_positions = 131072, .norm_epsilon = 1e-6F, .tied = true,
                 .zero_centered_norms = true, .branch_norms = true,
                 .ATTENTION = {.heads = 8, .kv_heads = 4, .head_size = 256, .window = 4096,
                               .rotary_base = 1e6F, .qk_norm = true, .qk_norm_offset = 1},
                 .MLP = {.width = 9216, .activation = ACTIVATION_GEGLU}},
    .keys = {gemma3_keys, window_keys, attention_bias_keys},
    .requirements = gemma3_requirements, .adjust = adjust_gemma3,
    .layer_pattern = {"sliding_attention", 6, "sliding_window_pattern"},
    .rope = {.sliding_base_key = "rope_local_base_freq", .sliding_base = 10000},
    LLAMA_PREFIXES, .modules = gemma3_modules};
// clang-format on
