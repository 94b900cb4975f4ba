// What Qwen's mixtures of experts share: their keys, limits and names.
#pragma once

#include "common/weights/architecture_table.h"

#define EXPERTS types[0].experts

extern const struct config_key experts_keys[];

// Checks the keys that depend on one another.
bool check_experts(const json_t *config, struct model_shape *shape, struct error *error);

bool check_balancing_loss(const json_t *config, struct error *error); // refuses one

// clang-format off
#define EXPERTS_SIZE_RULES                                                                \
    {"num_experts", LAYER_FIELD(experts.count), 1, MAX_EXPERTS, 1},                       \
    {"num_experts_per_tok", LAYER_FIELD(experts.chosen), 1, MAX_CHOSEN_EXPERTS, 1},       \
    {"moe_intermediate_size", LAYER_FIELD(experts.width), 8, 1 << 14, 8}

// The router is no linear module in PyTorch, and takes no adapter.
#define EXPERTS_MODULES                                                                           \
    {"mlp.gate.weight", TENSOR_ROUTER, PART_ROUTER, .kind = MODULE_PARAMETER},                    \
    {"mlp.experts.gate_up_proj", TENSOR_EXPERTS_UP, .kind = MODULE_STACKED_EXPERTS},              \
    {"mlp.experts.down_proj", TENSOR_EXPERTS_DOWN, .kind = MODULE_STACKED_EXPERTS},               \
    {"mlp.experts.*.gate_proj", TENSOR_EXPERTS_UP, PART_EXPERT_GATE, .kind = MODULE_EACH_EXPERT}, \
    {"mlp.experts.*.up_proj", TENSOR_EXPERTS_UP, PART_EXPERT_UP, .kind = MODULE_EACH_EXPERT},     \
    {"mlp.experts.*.down_proj", TENSOR_EXPERTS_DOWN, .kind = MODULE_EACH_EXPERT}

// The shared expert is the layer's `mlp`. Its gate is a row of the router, and takes no adapter.
#define SHARED_EXPERT_MODULES                                                 \
    {"mlp.shared_expert.gate_proj", .tensor = TENSOR_UP, .part = PART_GATE},  \
    {"mlp.shared_expert.up_proj", .tensor = TENSOR_UP, .part = PART_UP},      \
    {"mlp.shared_expert.down_proj", .tensor = TENSOR_DOWN},                   \
    {"mlp.shared_expert_gate.weight", TENSOR_ROUTER, PART_SHARED_GATE, .kind = MODULE_PARAMETER}
// clang-format on
