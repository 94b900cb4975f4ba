// Qwen3 MoE.
#include "common/weights/architectures/experts.h"

#include "common/weights/architectures/llama.h"

const struct config_key experts_keys[] = {
    {"num_experts", KEY_SIZE, LAYER_FIELD(experts.count)},
    {"num_local_experts", KEY_SIZE, LAYER_FIELD(experts.count)},
    {"num_experts_per_tok", KEY_SIZE, LAYER_FIELD(experts.chosen)},
    {"moe_intermediate_size", KEY_SIZE, LAYER_FIELD(experts.width)},
    {0},
};

// transformers adds its balancing loss only under output_router_logits.
bool check_balancing_loss(const json_t *config, struct error *error) {
    bool enabled = false;
    if (!settings_flag(config, "output_router_logits", &enabled, error))
        return false;
    const json_t *given = json_object_get(config, "router_aux_loss_coef");
    if (!enabled || (json_is_number(given) && json_number_value(given) == 0))
        return true;
    settings_refuse(config, "output_router_logits",
                    "which asks for a load-balancing loss, and Baton does not implement one",
                    error);
    return error_hint(error, "set it to false, or router_aux_loss_coef to 0");
}

bool check_experts(const json_t *config, struct model_shape *shape, struct error *error) {
    (void)config;
    const struct experts_shape *experts = &shape->EXPERTS;
    if (experts->chosen > experts->count)
        return error_set(error, "num_experts_per_tok is %d, and there are %d experts",
                         experts->chosen, experts->count);
    return true;
}

static const struct config_key qwen3_moe_keys[] = {
    {"norm_topk_prob", KEY_FLAG, LAYER_FIELD(experts.normalize)},
    {0},
};

static const struct size_rule qwen3_moe_size_rules[] = {EXPERTS_SIZE_RULES, {0}};

static bool is_listed_as_dense(const json_t *config, int32_t number, bool *listed,
                               struct error *error) {
    const json_t *list = json_object_get(config, "mlp_only_layers");
    bool valid = !list || json_is_null(list) || json_is_array(list);
    for (size_t i = 0; i < json_array_size(list); i++) {
        valid &= json_is_integer(json_array_get(list, i));
        *listed |= json_integer_value(json_array_get(list, i)) == number;
    }
    return valid ||
           settings_refuse(config, "mlp_only_layers", "and must be a list of layer numbers", error);
}

static bool adjust_qwen3_moe_layer(const json_t *config, int32_t number, struct layer_shape *layer,
                                   struct error *error) {
    bool sliding = false, dense = false;
    int32_t step = 1;
    if (!settings_flag(config, "use_sliding_window", &sliding, error) ||
        !settings_size(config, "decoder_sparse_step", INT32_MAX, &step, error) ||
        !is_listed_as_dense(config, number, &dense, error))
        return false;
    if (step == 0)
        return settings_refuse(config, "decoder_sparse_step", "and must be above 0", error);
    if (!sliding)
        layer->attention.window = 0;
    if (!dense && (number + 1) % step == 0)
        layer->feed_forward = FEED_FORWARD_EXPERTS;
    return true;
}

static const struct module qwen3_moe_modules[] = {
    LLAMA_OUTER_MODULES, LLAMA_NORM_MODULES, LLAMA_ATTENTION_MODULES,
    LLAMA_MLP_MODULES,   EXPERTS_MODULES,    {0},
};

// clang-format off
const struct architecture qwen3_moe_architecture = {
    .model_type = "qwen3_moe", .class_name = "Qwen3Moe",
    .defaults = {LLAMA_FAMILY_OPTIONS, .layers = 24, .hidden = 2048, .norm_epsilon = 1e-6F,
                 .vocabulary = 151936, .max_positions = 32768,
                 .ATTENTION = {.heads = 32, .kv_heads = 4, .window = 4096, .rotary_base = 10000,
                               .qk_norm = true},
                 .MLP = {.width = 6144, .activation = ACTIVATION_SWIGLU},
                 .EXPERTS = {.count = 128, .chosen = 8, .width = 768}},
    .keys = {llama_family_keys, window_keys, attention_bias_keys, experts_keys, qwen3_moe_keys},
    .size_rules = qwen3_moe_size_rules, .window_in_every_layer = true,
    .adjust = check_experts, .adjust_layer = adjust_qwen3_moe_layer,
    .check_training = check_balancing_loss,
    LLAMA_PREFIXES, .modules = qwen3_moe_modules};
// clang-format on
