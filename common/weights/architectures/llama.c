// Llama, Mistral, Qwen2 and Qwen3.
#include "common/weights/architectures/llama.h"

const struct config_key llama_family_keys[] = {
    LLAMA_COMMON_KEYS,
    {"hidden_act", KEY_ACTIVATION, LAYER_FIELD(mlp.activation)},
    {0},
};

const struct config_key attention_bias_keys[] = {
    {"attention_bias", KEY_FLAG, LAYER_FIELD(attention.qkv_bias)},
    {"attention_bias", KEY_FLAG, LAYER_FIELD(attention.out_bias)},
    {0},
};

const struct config_key mlp_bias_keys[] = {
    {"mlp_bias", KEY_FLAG, LAYER_FIELD(mlp.bias)},
    {0},
};

const struct config_key window_keys[] = {
    {"sliding_window", KEY_SIZE, LAYER_FIELD(attention.window)},
    {0},
};

bool adjust_qwen_layer(const json_t *config, int32_t number, struct layer_shape *layer,
                       struct error *error) {
    bool used = false;
    int32_t first_layer = 28;
    if (!settings_flag(config, "use_sliding_window", &used, error) ||
        !settings_size(config, "max_window_layers", INT32_MAX, &first_layer, error))
        return false;
    bool listed = json_is_array(json_object_get(config, "layer_types"));
    if (!used || (!listed && number < first_layer))
        layer->attention.window = 0;
    return true;
}

const struct module llama_family_modules[] = {
    LLAMA_OUTER_MODULES, LLAMA_NORM_MODULES, LLAMA_ATTENTION_MODULES, LLAMA_MLP_MODULES, {0},
};

// clang-format off
const struct architecture llama_architecture = {
    .model_type = "llama", .class_name = "Llama",
    .defaults = {LLAMA_FAMILY_DEFAULTS, .vocabulary = 32000, .max_positions = 2048,
                 .MLP.width = 11008},
    .keys = {llama_family_keys, attention_bias_keys, mlp_bias_keys},
    LLAMA_PREFIXES, .modules = llama_family_modules};

const struct architecture mistral_architecture = {
    .model_type = "mistral", .class_name = "Mistral",
    .defaults = {LLAMA_FAMILY_DEFAULTS, .vocabulary = 32000, .max_positions = 131072,
                 .ATTENTION.kv_heads = 8, .ATTENTION.window = 4096, .MLP.width = 14336},
    .keys = {llama_family_keys, window_keys},
    LLAMA_PREFIXES, .modules = llama_family_modules};

const struct architecture qwen2_architecture = {
    .model_type = "qwen2", .class_name = "Qwen2",
    .defaults = {LLAMA_FAMILY_DEFAULTS, .vocabulary = 151936, .max_positions = 32768,
                 .ATTENTION.kv_heads = 32, .ATTENTION.window = 4096, .ATTENTION.qkv_bias = true,
                 .MLP.width = 22016},
    .keys = {llama_family_keys, window_keys}, .adjust_layer = adjust_qwen_layer,
    LLAMA_PREFIXES, .modules = llama_family_modules};

const struct architecture qwen3_architecture = {
    .model_type = "qwen3", .class_name = "Qwen3",
    .defaults = {LLAMA_FAMILY_DEFAULTS, .vocabulary = 151936, .max_positions = 32768,
                 .ATTENTION.kv_heads = 32, .ATTENTION.head_size = 128, .ATTENTION.window = 4096,
                 .ATTENTION.qk_norm = true, .MLP.width = 22016},
    .keys = {llama_family_keys, window_keys, attention_bias_keys},
    .adjust_layer = adjust_qwen_layer,
    LLAMA_PREFIXES, .modules = llama_family_modules};
// clang-format on
