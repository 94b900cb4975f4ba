// The table of architectures: how transformers configures each one and names its tensors.
#pragma once

#include <stddef.h>

#include "common/model/layout.h"
#include "common/weights/settings.h"

enum { MAX_VOCABULARY = 1 << 22, MAX_POSITIONS = 1 << 24 };

enum key_kind { KEY_SIZE, KEY_REAL, KEY_POSITIVE, KEY_FLAG, KEY_NEGATED_FLAG, KEY_ACTIVATION };

// A key of config.json and the field of `struct model_shape` that it sets. Where two keys set one
// field, the first is its usual name and the last that is present wins.
struct config_key {
    const char *name;
    enum key_kind kind;
    size_t field; // its offset
};

#define FIELD(name) offsetof(struct model_shape, name)
// Keys describe the first type, which every layer's description starts from.
#define LAYER_FIELD(name) FIELD(types[0].name)
#define ATTENTION types[0].attention
#define MLP types[0].mlp

// The values that Baton takes for a size.
struct size_rule {
    const char *noun; // for a size that has no key of its own
    size_t field;
    int32_t least, most, multiple;
};

// A name in `layer_types`, and what it makes of the description that the keys give.
struct layer_type {
    const char *name;
    void (*apply)(struct layer_shape *); // may be NULL
};

// The types of a model that has no `layer_types`: `usual`, but full_attention in every
// `period`-th layer. With a period of 0 every layer is as the keys say.
struct layer_pattern {
    const char *usual;
    int32_t period;
    const char *period_key; // may be NULL
};

// Where an architecture reads its rope otherwise than Llama does.
struct rope_rules {
    float fraction;             // partial_rotary_factor's default; with 0, heads rotate whole
    int32_t original_positions; // unless 0, the default of original_max_position_embeddings
    bool old_longrope_names;    // "su" and "yarn" mean "longrope"
    bool query_growth;          // llama_4_scaling_beta applies
    // Unless NULL, sliding layers have a rope of their own, whose base is under this key in the
    // files of transformers 4.
    const char *sliding_base_key;
    float sliding_base;
};

enum module_order {
    ORDER_PLAIN,      // [outputs, inputs]
    ORDER_TRANSPOSED, // [inputs, outputs], as GPT-2's Conv1D
    ORDER_BY_HEAD     // the outputs run [head][q, k, v][head_size]
};

enum module_kind {
    MODULE_WEIGHT,      // NAME.weight, and NAME.bias if the layout has one for its tensor
    MODULE_PARAMETER,   // NAME itself
    MODULE_CONVOLUTION, // NAME.weight, depthwise: the file has an axis of 1 between the two
    // The tensor has one expert's rows after another's, and a part counts within each expert's. An
    // architecture lists both forms, and `stacked_experts` in the shape chooses.
    MODULE_STACKED_EXPERTS, // NAME itself, [experts, outputs, inputs]
    MODULE_EACH_EXPERT      // NAME.weight for each expert, with its number for the * in NAME
};

// What PyTorch knows by one name.
struct module {
    const char *name; // after the architecture's `prefix`, and in a layer after its number too
    enum tensor_id tensor;
    enum tensor_part part;
    enum module_order order;
    enum module_kind kind;
};

enum { MAX_KEY_LISTS = 6 };

// Each list ends with a zeroed entry. Every pointer but the names and `modules` may be NULL.
struct architecture {
    const char *model_type;
    const char *class_name;   // before "ForCausalLM" and "ForSequenceClassification"
    const char *causal_class; // in place of the first
    const char *scalar_class; // and of the second
    bool lacks_classifier;    // transformers does not have the second
    // The options, and transformers' defaults. A kv_heads, head_size, embedding_width or
    // MLP width of 0 follows from the other sizes.
    struct model_shape defaults;
    const struct config_key *keys[MAX_KEY_LISTS];
    const struct requirement *requirements;
    const struct size_rule *size_rules;   // beyond those of every model
    const struct layer_type *layer_types; // NULL for full_attention and sliding_attention
    struct layer_pattern layer_pattern;
    bool window_in_every_layer; // whatever `layer_types` says
    struct rope_rules rope;
    // For what depends on several keys.
    bool (*adjust)(const json_t *config, struct model_shape *, struct error *);
    // Makes what the keys and its type say true of layer `number`.
    bool (*adjust_layer)(const json_t *config, int32_t number, struct layer_shape *,
                         struct error *);
    // For keys that matter only to a language model's loss.
    bool (*check_training)(const json_t *config, struct error *);
    // Changes the values that a vector has in a random model: see initial.h.
    void (*start_vector)(enum tensor_id, uint64_t random_key, int32_t count, float *values);

    const char *prefix;        // of every module but the head
    const char *layer_prefix;  // before a layer's number
    const char *buffer_suffix; // of tensors in a layer that look like weights
    const struct module *modules;
};

// A multimodal model, whose `text_config` describes the language model in it.
struct wrapper {
    const char *model_type;
    const char *class_name; // before "ForConditionalGeneration" and "ForSequenceClassification"
    const char *text_type;  // if `text_config` names none
    bool tied;              // if neither level says
    bool lacks_classifier, window_in_every_layer; // as an architecture's
    // Before the language model's tensors and before lm_head, in published files and in exports.
    const char *stored_prefix, *stored_head_prefix;
};

#define WRAPPED_PREFIX "model.language_model." // of its modules in PyTorch, and so in adapters

extern const struct architecture *const architectures[];
extern const struct wrapper wrappers[];

static inline const struct architecture *architecture_of(const struct model_shape *shape) {
    return architectures[shape->architecture];
}

static inline const struct wrapper *wrapper_of(const struct model_shape *shape) {
    return shape->wrapper ? &wrappers[shape->wrapper - 1] : NULL;
}
