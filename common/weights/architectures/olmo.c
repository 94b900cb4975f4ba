// OLMo 2 and 3: norms on the sublayers' results and none on their inputs, and q and k normed over
// all heads.
#include "common/weights/architectures/llama.h"

static const struct module olmo_modules[] = {
    LLAMA_OUTER_MODULES,
    LLAMA_ATTENTION_MODULES,
    {"post_attention_layernorm", .tensor = TENSOR_MIXER_BRANCH_NORM},
    LLAMA_MLP_MODULES,
    {"post_feedforward_layernorm", .tensor = TENSOR_FEED_FORWARD_BRANCH_NORM},
    {0},
};

// transformers 4 gives rope_theta to every layer, and 5 to the full ones alone.
static bool check_sliding_base(const json_t *config, struct model_shape *shape,
                               struct error *error) {
    const json_t *own =
        json_object_get(json_object_get(config, "rope_parameters"), "sliding_attention");
    if (shape->ATTENTION.rotary_base == architecture_of(shape)->rope.sliding_base ||
        settings_has(own, "rope_theta"))
        return true;
    settings_refuse(config, "rope_theta", "which versions of transformers give to different layers",
                    error);
    return error_hint(
        error,
        "give a rope_theta under both sliding_attention and full_attention in rope_parameters");
}

// clang-format off
#define OLMO_DEFAULTS                                                                         \
    LLAMA_FAMILY_OPTIONS, .layers = 32, .hidden = 4096, .vocabulary = 50304,                  \
    .max_positions = 2048, .norm_epsilon = 1e-5F, .branch_norms = true,                       \
    .unnormed_inputs = true, .ATTENTION.heads = 32, .ATTENTION.qk_norm = true,                \
    .ATTENTION.qk_norm_across_heads = true, .MLP.width = 11008, .MLP.activation = ACTIVATION_SWIGLU

const struct architecture olmo2_architecture = {
    .model_type = "olmo2", .class_name = "Olmo2",
    .defaults = {OLMO_DEFAULTS, .ATTENTION.rotary_base = 10000},
    .keys = {llama_family_keys, attention_bias_keys},
    LLAMA_PREFIXES, .modules = olmo_modules};

const struct architecture olmo3_architecture = {
    .model_type = "olmo3", .class_name = "Olmo3",
    .defaults = {OLMO_DEFAULTS, .ATTENTION.rotary_base = 500000, .ATTENTION.window = 4096},
    .keys = {llama_family_keys, attention_bias_keys, window_keys},
    .layer_pattern = {"sliding_attention", 4}, .adjust = check_sliding_base,
    .rope = {.sliding_base_key = "rope_theta", .sliding_base = 500000},
    LLAMA_PREFIXES, .modules = olmo_modules};
// clang-format on
