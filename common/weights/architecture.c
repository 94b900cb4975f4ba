// Reads a model's shape and end tokens from its configuration files.
#include "common/weights/architecture.h"

#include <string.h>

#include "common/base/file.h"
#include "common/weights/architecture_table.h"

enum { MAX_POSITIONS = 1 << 24 };

static const struct config_key common_keys[] = {
    {"vocab_size", KEY_SIZE, FIELD(vocabulary)},
    {"tie_word_embeddings", KEY_FLAG, FIELD(tied)},
    {0},
};

static const struct requirement common_requirements[] = {
    {"quantization_config", "null"},
    {"num_experts", "0"},
    {"num_local_experts", "0"},
    {"pruned_heads", "{}"},
    {"partial_rotary_factor", "1, 1.0"},
    {"is_causal", "true"},
    {"per_layer_config", "{}"},
    {"transformers_weights", "\"model.safetensors\", \"model.safetensors.index.json\""},
    {0},
};

static const struct requirement rotary_requirements[] = {
    {"rope_type", "\"default\", \"llama3\""},
    {"type", "\"default\", \"llama3\""},
    {"partial_rotary_factor", "1, 1.0"},
    {"full_attention", "null"},
    {"sliding_attention", "null"},
    {0},
};

// The limits keep every count of rows within 32 bits.
static const struct size_rule {
    size_t field;
    const char *noun; // for a size that has no key of its own
    int32_t least, most, multiple;
} size_rules[] = {
    {FIELD(layers), "the number of layers", 1, MAX_LAYERS, 1},
    {FIELD(hidden), "the hidden size", 8, 1 << 16, 8},
    {LAYER_FIELD(attention.heads), "the number of heads", 1, 1024, 1},
    {LAYER_FIELD(attention.kv_heads), "the number of key heads", 1, 1024, 1},
    {LAYER_FIELD(attention.head_size), "the head size", 8, MAX_HEAD_SIZE, 8},
    {LAYER_FIELD(mlp.width), "the feed-forward size", 8, 1 << 18, 8},
    {FIELD(embedding_width), "the embeddings' width", 8, 1 << 16, 8},
    {FIELD(vocabulary), "vocab_size", 1, MAX_VOCABULARY, 1},
    {FIELD(max_positions), "the number of positions", 1, MAX_POSITIONS, 1},
};

static const struct {
    const char *name;
    enum activation activation;
} activations[] = {
    {"relu", ACTIVATION_RELU},      {"gelu_new", ACTIVATION_GELU},
    {"gelu_fast", ACTIVATION_GELU}, {"gelu_pytorch_tanh", ACTIVATION_GELU},
    {"silu", ACTIVATION_SWIGLU},    {"swish", ACTIVATION_SWIGLU},
};

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

// Whether the feed-forward block is gated is the architecture's choice, not the key's.
static bool read_activation(const json_t *config, const char *key, enum activation *activation,
                            struct error *error) {
    const json_t *value = json_object_get(config, key);
    if (!value)
        return true;
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        bool gated = activations[i].activation == ACTIVATION_SWIGLU;
        if (is_text(value, activations[i].name) && gated == (*activation == ACTIVATION_SWIGLU)) {
            *activation = activations[i].activation;
            return true;
        }
    }
    return settings_refuse(config, key, "which Baton does not implement", error);
}

static bool read_key(const json_t *config, const struct config_key *key, void *field,
                     struct error *error) {
    switch (key->kind) {
    case KEY_SIZE:
        return settings_size(config, key->name, MAX_POSITIONS, field, error);
    case KEY_REAL:
        return settings_real(config, key->name, field, error);
    case KEY_FLAG:
        return settings_flag(config, key->name, field, error);
    case KEY_NEGATED_FLAG: {
        bool flag = !*(bool *)field;
        bool ok = settings_flag(config, key->name, &flag, error);
        *(bool *)field = !flag;
        return ok;
    }
    default:
        return read_activation(config, key->name, field, error);
    }
}

static bool read_keys(const json_t *config, const struct config_key *keys,
                      struct model_shape *shape, struct error *error) {
    for (const struct config_key *key = keys; key && key->name; key++)
        if (!read_key(config, key, (char *)shape + key->field, error))
            return false;
    return true;
}

static bool read_llama3_scaling(const json_t *rotary, struct model_shape *shape,
                                struct error *error) {
    struct rotary_scaling *scaling = &shape->types[0].attention.rotary_scaling;
    scaling->original_positions = shape->max_positions;
    if (!settings_real(rotary, "factor", &scaling->factor, error) ||
        !settings_real(rotary, "low_freq_factor", &scaling->low_frequency_factor, error) ||
        !settings_real(rotary, "high_freq_factor", &scaling->high_frequency_factor, error) ||
        !settings_size(rotary, "original_max_position_embeddings", MAX_POSITIONS,
                       &scaling->original_positions, error))
        return false;
    if (scaling->factor == 0)
        return settings_refuse(rotary, "factor", "and must be above 0", error);
    if (scaling->high_frequency_factor <= scaling->low_frequency_factor)
        return settings_refuse(rotary, "high_freq_factor", "and must exceed low_freq_factor",
                               error);
    return true;
}

// transformers 4 writes rope_theta and rope_scaling, and 5 puts both in rope_parameters.
static bool read_rotary(const json_t *config, struct model_shape *shape, struct error *error) {
    const char *key = json_object_size(json_object_get(config, "rope_scaling")) ? "rope_scaling"
                                                                                : "rope_parameters";
    const json_t *rotary = json_object_get(config, key);
    const json_t *type = json_object_get(rotary, "rope_type");
    float *base = &shape->types[0].attention.rotary_base;
    bool scaled = is_text(type ? type : json_object_get(rotary, "type"), "llama3");
    if (!settings_require(rotary, rotary_requirements, error) ||
        !settings_real(rotary, "rope_theta", base, error) ||
        (scaled && !read_llama3_scaling(rotary, shape, error)))
        return error_context(error, "%s", key);
    return *base > 0 || error_set(error, "rope_theta must be above 0");
}

static bool all_equal(const json_t *list) {
    for (size_t i = 1; i < json_array_size(list); i++)
        if (!json_equal(json_array_get(list, i), json_array_get(list, 0)))
            return false;
    return true;
}

// A list that names one type throughout applies to every layer, whatever its length.
static bool read_layer_type(const json_t *config, int32_t layers, int32_t number,
                            struct layer_shape *layer, struct error *error) {
    const json_t *types = json_object_get(config, "layer_types");
    size_t count = json_array_size(types);
    if (count == 0)
        return true;
    if (count != (size_t)layers && !all_equal(types))
        return error_set(error, "layer_types has %zu entries, and the model has %d layers", count,
                         layers);
    const json_t *type = json_array_get(types, count == (size_t)layers ? number : 0);
    if (is_text(type, "full_attention"))
        layer->attention.window = 0;
    else if (!is_text(type, "sliding_attention"))
        return settings_refuse(config, "layer_types",
                               "and Baton implements only full_attention and sliding_attention",
                               error);
    return true;
}

// Replaces the one type that the keys have described with those that the layers have.
static bool describe_layers(const json_t *config, struct model_shape *shape, struct error *error) {
    const struct architecture *row = architecture_of(shape);
    struct layer_shape common, layer;
    memcpy(&common, &shape->types[0], sizeof common);
    shape->type_count = 0;
    for (int32_t number = 0; number < shape->layers; number++) {
        memcpy(&layer, &common, sizeof layer);
        if ((row->adjust_layer && !row->adjust_layer(config, number, &layer, error)) ||
            !read_layer_type(config, shape->layers, number, &layer, error))
            return false;
        if (!shape_set_layer(shape, number, &layer))
            return error_set(error, "the layers are of more than the limit of %d types",
                             MAX_LAYER_TYPES);
    }
    return true;
}

static const char *name_of_size(const json_t *config, const struct model_shape *shape,
                                const struct size_rule *rule) {
    const char *name = rule->noun;
    for (const struct config_key *key = architecture_of(shape)->keys; key->name; key++)
        if (key->field == rule->field && json_is_number(json_object_get(config, key->name)))
            name = key->name;
    return name;
}

static bool complete_sizes(const json_t *config, struct model_shape *shape, struct error *error) {
    struct attention_shape *attention = &shape->types[0].attention;
    struct mlp_shape *mlp = &shape->types[0].mlp;
    if (!attention->head_size && attention->heads) {
        if (shape->hidden % attention->heads)
            return error_set(error, "the hidden size, %d, is not a multiple of the %d heads",
                             shape->hidden, attention->heads);
        attention->head_size = shape->hidden / attention->heads;
    }
    if (!attention->kv_heads)
        attention->kv_heads = attention->heads;
    if (!shape->embedding_width)
        shape->embedding_width = shape->hidden;
    if (!mlp->width)
        mlp->width = 4 * shape->hidden;

    for (const struct size_rule *rule = size_rules; rule < size_rules + COUNT_OF(size_rules);
         rule++) {
        if (rule->field == FIELD(max_positions) && shape->position == POSITION_ALIBI)
            continue;
        int32_t size = *(const int32_t *)((const char *)shape + rule->field);
        if (size < rule->least || size > rule->most)
            return error_set(error, "%s is %d, and Baton takes %d to %d",
                             name_of_size(config, shape, rule), size, rule->least, rule->most);
        if (size % rule->multiple)
            return error_set(error, "%s is %d, and Baton takes only multiples of %d",
                             name_of_size(config, shape, rule), size, rule->multiple);
    }
    if (attention->heads % attention->kv_heads)
        return error_set(error, "num_key_value_heads is %d, which does not divide the %d heads",
                         attention->kv_heads, attention->heads);
    return true;
}

static bool read_architecture(const json_t *config, struct model_shape *shape,
                              struct error *error) {
    for (int32_t i = 0; architectures[i].model_type; i++) {
        if (is_text(json_object_get(config, "model_type"), architectures[i].model_type)) {
            // With its padding, so that equal shapes have equal bytes.
            memcpy(shape, &architectures[i].defaults, sizeof *shape);
            shape->architecture = i;
            return true;
        }
    }
    struct buffer known = {0};
    for (const struct architecture *row = architectures; row->model_type; row++)
        buffer_printf(&known, "%s%s", known.bytes ? ", " : "", row->model_type);
    settings_refuse(config, "model_type", "which Baton does not implement", error);
    error_hint(error, "the architectures are %s", known.data);
    buffer_free(&known);
    return false;
}

static bool read_shape(const json_t *config, struct model_shape *shape, struct error *error) {
    if (!read_architecture(config, shape, error))
        return false;
    const struct architecture *row = architecture_of(shape);
    return settings_require(config, common_requirements, error) &&
           (!row->requirements || settings_require(config, row->requirements, error)) &&
           read_keys(config, common_keys, shape, error) &&
           read_keys(config, row->keys, shape, error) &&
           read_keys(config, row->more_keys, shape, error) &&
           (!row->adjust || row->adjust(config, shape, error)) &&
           (shape->position != POSITION_ROTARY || read_rotary(config, shape, error)) &&
           complete_sizes(config, shape, error) && describe_layers(config, shape, error);
}

// For the folders that are most often taken for a model's.
static void hint_at_contents(const char *folder, struct error *error) {
    static const struct {
        const char *file, *hint;
    } signs[] = {
        {"adapter_config.json", "this folder is an adapter: give it as the model's `adapter`, and "
                                "its base model as the `path`"},
        {"final/config.json", "this is a job's output_dir: its model is the folder final in it"}};
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (folder_has(folder, signs[i].file))
            error_hint(error, "%s", signs[i].hint);
}

bool shape_read(const char *folder, enum head_kind head, struct model_shape *shape,
                struct error *error) {
    char *path = path_join(folder, "config.json");
    json_t *config = settings_read(path, error);
    if (!path_exists(path))
        hint_at_contents(folder, error);
    bool ok = config && (read_shape(config, shape, error) || error_context(error, "%s", path));
    shape->head = head;
    json_decref(config);
    free(path);
    return ok;
}

const char *architecture_name(const struct model_shape *shape) {
    return architecture_of(shape)->model_type;
}

static bool add_end_tokens(const json_t *settings, struct end_tokens *tokens, struct error *error) {
    const json_t *value = json_object_get(settings, "eos_token_id");
    size_t count = json_is_array(value) ? json_array_size(value) : value && !json_is_null(value);
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        json_int_t id = json_integer_value(item);
        if (!json_is_integer(item) || id < 0 || id > INT32_MAX)
            return settings_refuse(settings, "eos_token_id",
                                   "and must be a token's id or a list of them", error);
        if (end_tokens_include(tokens, id))
            continue;
        if (tokens->count == MAX_END_TOKENS)
            return error_set(error, "eos_token_id lists more than the limit of %d tokens",
                             MAX_END_TOKENS);
        tokens->ids[tokens->count++] = (int32_t)id;
    }
    return true;
}

bool end_tokens_add(const char *folder, struct end_tokens *tokens, struct error *error) {
    static const char *const files[] = {"generation_config.json", "config.json"};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(files); i++) {
        char *path = path_join(folder, files[i]);
        json_t *settings = path_exists(path) ? settings_read(path, error) : json_object();
        ok = settings &&
             (add_end_tokens(settings, tokens, error) || error_context(error, "%s", path));
        json_decref(settings);
        free(path);
    }
    return ok;
}

bool end_tokens_read(const char *folder, struct end_tokens *tokens, struct error *error) {
    *tokens = (struct end_tokens){0};
    return end_tokens_add(folder, tokens, error);
}
