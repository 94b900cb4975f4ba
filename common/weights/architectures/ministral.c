// Ministral 3: Mistral with queries that grow with their position.
#include "common/weights/architectures/llama.h"

// transformers would fill in one published model's YaRN, which no other has a reason to share.
static bool require_rope(const json_t *config, struct model_shape *shape, struct error *error) {
    (void)shape;
    return settings_has(config, "rope_parameters") || settings_has(config, "rope_scaling") ||
           settings_refuse(config, "rope_parameters", "and must describe the rope", error);
}

// clang-format off
const struct architecture ministral3_architecture = {
    .model_type = "ministral3", .class_name = "Ministral3",
    .defaults = {LLAMA_FAMILY_OPTIONS, .layers = 34, .hidden = 4096, .vocabulary = 131072,
                 .max_positions = 262144, .norm_epsilon = 1e-5F,
                 .ATTENTION = {.heads = 32, .kv_heads = 8, .head_size = 128, .rotary_base = 10000},
                 .MLP = {.width = 14336, .activation = ACTIVATION_SWIGLU}},
    .keys = {llama_family_keys, window_keys}, .adjust = require_rope,
    .window_in_every_layer = true, .rope = {.query_growth = true},
    LLAMA_PREFIXES, .modules = llama_family_modules};
// clang-format on
