// The table of architectures: how transformers configures each one and names its tensors.
#pragma once

#include <stddef.h>

#include "common/model/layout.h"
#include "common/weights/settings.h"

enum { MAX_VOCABULARY = 1 << 22 };

enum key_kind { KEY_SIZE, KEY_REAL, KEY_FLAG, KEY_NEGATED_FLAG, KEY_ACTIVATION };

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

enum module_order {
    ORDER_PLAIN,      // [outputs, inputs]
    ORDER_TRANSPOSED, // [inputs, outputs], as GPT-2's Conv1D
    ORDER_BY_HEAD     // the outputs run [head][q, k, v][head_size]
};

// A PyTorch module with a `weight`, and a `bias` if the layout has one for its tensor.
struct module {
    const char *name; // after the architecture's `prefix`, and in a layer after its number too
    enum tensor_id tensor;
    enum tensor_part part;
    enum module_order order;
};

// Each list ends with a zeroed entry.
struct architecture {
    const char *model_type;
    const char *class_name;   // before "ForCausalLM"
    const char *causal_class; // in place of "ForCausalLM"; may be NULL
    // The options, and transformers' defaults. A kv_heads, head_size, embedding_width or
    // MLP width of 0 follows from the other sizes.
    struct model_shape defaults;
    const struct config_key *keys, *more_keys; // the second may be NULL
    const struct requirement *requirements;    // may be NULL
    // For what depends on several keys. May be NULL.
    bool (*adjust)(const json_t *config, struct model_shape *, struct error *);
    // Makes what the keys say of every layer true of layer `number`. May be NULL.
    bool (*adjust_layer)(const json_t *config, int32_t number, struct layer_shape *,
                         struct error *);

    const char *prefix;        // of every module but the head
    const char *layer_prefix;  // before a layer's number
    const char *buffer_suffix; // of tensors in a layer that look like weights; may be NULL
    const struct module *modules;
};

extern const struct architecture architectures[];

static inline const struct architecture *architecture_of(const struct model_shape *shape) {
    return &architectures[shape->architecture];
}
