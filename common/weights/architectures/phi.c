// Phi-3 and Phi-4, whose files have q, k, v and gate, up fused as Baton does.
#include "common/weights/architectures/llama.h"

// Keys of the code that comes with the models.
static const struct requirement phi3_requirements[] = {
    {"attention_bias", "false"},
    {"mlp_bias", "false"},
    {"lm_head_bias", "false"},
    {0},
};

static const struct module phi3_modules[] = {
    LLAMA_OUTER_MODULES,
    LLAMA_NORM_MODULES,
    {"self_attn.qkv_proj", .tensor = TENSOR_QKV},
    {"self_attn.o_proj", .tensor = TENSOR_OUT},
    {"mlp.gate_up_proj", .tensor = TENSOR_UP},
    {"mlp.down_proj", .tensor = TENSOR_DOWN},
    {0},
};

// clang-format off
const struct architecture phi3_architecture = {
    .model_type = "phi3", .class_name = "Phi3",
    .defaults = {LLAMA_FAMILY_OPTIONS, .layers = 32, .hidden = 3072, .vocabulary = 32064,
                 .max_positions = 4096, .norm_epsilon = 1e-5F,
                 .ATTENTION = {.heads = 32, .rotary_base = 10000},
                 .MLP = {.width = 8192, .activation = ACTIVATION_SWIGLU}},
    .keys = {llama_family_keys, window_keys}, .requirements = phi3_requirements,
    .window_in_every_layer = true,
    .rope = {.fraction = 1, .original_positions = 4096, .old_longrope_names = true},
    LLAMA_PREFIXES, .modules = phi3_modules};
// clang-format on
