// Granite: Llama with four multipliers.
#include "common/weights/architectures/llama.h"

static const struct config_key granite_keys[] = {
    {"embedding_multiplier", KEY_POSITIVE, FIELD(embedding_scale)},
    {"residual_multiplier", KEY_POSITIVE, FIELD(branch_scale)},
    {"attention_multiplier", KEY_POSITIVE, LAYER_FIELD(attention.score_scale)},
    {"logits_scaling", KEY_POSITIVE, FIELD(logits_divisor)},
    {0},
};

// clang-format off
const struct architecture granite_architecture = {
    .model_type = "granite", .class_name = "Granite", .lacks_classifier = true,
    .defaults = {LLAMA_FAMILY_DEFAULTS, .vocabulary = 32000, .max_positions = 2048,
                 .embedding_scale = 1, .branch_scale = 1, .logits_divisor = 1,
                 .ATTENTION.score_scale = 1, .MLP.width = 11008},
    .keys = {llama_family_keys, granite_keys, attention_bias_keys, mlp_bias_keys},
    LLAMA_PREFIXES, .modules = llama_family_modules};
// clang-format on
