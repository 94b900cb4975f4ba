// SmolLM3: Llama with some layers that do not rotate.
#include "common/weights/architectures/llama.h"

// In spite of its name, no_rope_layers has a 1 for each layer that rotates.
static bool read_rotates(const json_t *config, int32_t number, bool *rotates, struct error *error) {
    if (settings_has(config, "no_rope_layers")) {
        const json_t *entry = json_array_get(json_object_get(config, "no_rope_layers"), number);
        *rotates = json_is_true(entry) || json_integer_value(entry) != 0;
        return json_is_integer(entry) || json_is_boolean(entry) ||
               settings_refuse(config, "no_rope_layers", "and must have 0 or 1 for each layer",
                               error);
    }
    int32_t interval = 4;
    if (!settings_size(config, "no_rope_layer_interval", INT32_MAX, &interval, error))
        return false;
    if (interval == 0)
        return settings_refuse(config, "no_rope_layer_interval", "and must be above 0", error);
    *rotates = (number + 1) % interval != 0;
    return true;
}

// Unless `layer_types` says where the window applies, it is in the layers that do not rotate.
static bool adjust_smollm3_layer(const json_t *config, int32_t number, struct layer_shape *layer,
                                 struct error *error) {
    bool rotates = true, windowed = false;
    if (!read_rotates(config, number, &rotates, error) ||
        !settings_flag(config, "use_sliding_window", &windowed, error))
        return false;
    if (!rotates)
        layer->attention.rotary_base = 0;
    if (!json_is_array(json_object_get(config, "layer_types")) && (rotates || !windowed))
        layer->attention.window = 0;
    return true;
}

// clang-format off
const struct architecture smollm3_architecture = {
    .model_type = "smollm3", .class_name = "SmolLM3",
    .defaults = {LLAMA_FAMILY_OPTIONS, .layers = 36, .hidden = 2048, .vocabulary = 128256,
                 .max_positions = 32768, .norm_epsilon = 1e-6F, .tied = true,
                 .ATTENTION = {.heads = 16, .kv_heads = 4, .rotary_base = 2e6F},
                 .MLP = {.width = 11008, .activation = ACTIVATION_SWIGLU}},
    .keys = {llama_family_keys, window_keys, attention_bias_keys, mlp_bias_keys},
    .adjust_layer = adjust_smollm3_layer,
    LLAMA_PREFIXES, .modules = llama_family_modules};
// clang-format on
