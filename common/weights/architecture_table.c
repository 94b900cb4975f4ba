// The tables of architectures, whose rows are in architectures/, and of the wrappers round them.
#include "common/weights/architecture_table.h"

// clang-format off
#define ARCHITECTURES(X) \
    X(opt)               \
    X(bloom)             \
    X(gpt2)              \
    X(llama)             \
    X(mistral)           \
    X(ministral3)        \
    X(qwen2)             \
    X(qwen3)             \
    X(qwen3_moe)         \
    X(qwen3_5_text)      \
    X(qwen3_5_moe_text)  \
    X(gemma3_text)       \
    X(granite)           \
    X(olmo2)             \
    X(olmo3)             \
    X(phi3)              \
    X(smollm3)
// clang-format on

#define DECLARE(name) extern const struct architecture name##_architecture;
#define POINT_AT(name) &name##_architecture,

ARCHITECTURES(DECLARE)
const struct architecture *const architectures[] = {ARCHITECTURES(POINT_AT) NULL};

// clang-format off
const struct wrapper wrappers[] = {
    {.model_type = "gemma3", .class_name = "Gemma3", .text_type = "gemma3_text", .tied = true,
     .stored_prefix = "language_model.model.", .stored_head_prefix = "language_model."},
    {.model_type = "mistral3", .class_name = "Mistral3", .text_type = "mistral", .tied = true,
     .lacks_classifier = true, .window_in_every_layer = true,
     .stored_prefix = "language_model.model.", .stored_head_prefix = "language_model."},
    {.model_type = "qwen3_5", .class_name = "Qwen3_5", .text_type = "qwen3_5_text",
     .stored_prefix = WRAPPED_PREFIX, .stored_head_prefix = ""},
    {.model_type = "qwen3_5_moe", .class_name = "Qwen3_5Moe", .text_type = "qwen3_5_moe_text",
     .lacks_classifier = true,
     .stored_prefix = WRAPPED_PREFIX, .stored_head_prefix = ""},
    {0},
};
// clang-format on
