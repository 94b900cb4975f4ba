// Reads a model's shape and end tokens from its configuration files.
#include "common/weights/architecture.h"

#include <math.h>
#include <string.h>

#include "common/base/file.h"
#include "common/weights/architecture_table.h"
#include "common/weights/bitsandbytes.h"
#include "common/weights/rope.h"

static const struct config_key common_keys[] = {
    {"vocab_size", KEY_SIZE, FIELD(vocabulary)},
    {"tie_word_embeddings", KEY_FLAG, FIELD(tied)},
    {0},
};

// Each holds unless the architecture reads that key.
static const struct requirement common_requirements[] = {
    {"num_experts", "0"},
    {"num_local_experts", "0"},
    {"pruned_heads", "{}"},
    {"is_causal", "true"},
    {"per_layer_config", "{}"},
    {"transformers_weights", "\"model.safetensors\", \"model.safetensors.index.json\""},
    {0},
};

// The limits keep every count of rows within 32 bits.
static const struct size_rule common_size_rules[] = {
    {"the number of layers", FIELD(layers), 1, MAX_LAYERS, 1},
    {"the hidden size", FIELD(hidden), 8, 1 << 16, 8},
    {"the number of heads", LAYER_FIELD(attention.heads), 1, 1024, 1},
    {"the number of key heads", LAYER_FIELD(attention.kv_heads), 1, 1024, 1},
    {"the head size", LAYER_FIELD(attention.head_size), 8, MAX_HEAD_SIZE, 8},
    {"the feed-forward size", LAYER_FIELD(mlp.width), 8, 1 << 18, 8},
    {"the embeddings' width", FIELD(embedding_width), 8, 1 << 16, 8},
    {"vocab_size", FIELD(vocabulary), 1, MAX_VOCABULARY, 1},
    {"the number of positions", FIELD(max_positions), 1, MAX_POSITIONS, 1},
    {0},
};

static const struct {
    const char *name;
    enum activation activation;
} activations[] = {
    {"relu", ACTIVATION_RELU},
    {"gelu_new", ACTIVATION_GELU},
    {"gelu_fast", ACTIVATION_GELU},
    {"gelu_pytorch_tanh", ACTIVATION_GELU},
    {"gelu_pytorch_tanh", ACTIVATION_GEGLU},
    {"silu", ACTIVATION_SWIGLU},
    {"swish", ACTIVATION_SWIGLU},
};

// Whether the feed-forward block is gated is the architecture's choice, not the key's.
static bool read_activation(const json_t *config, const char *key, enum activation *activation,
                            struct error *error) {
    const json_t *value = json_object_get(config, key);
    if (!value)
        return true;
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        if (settings_is_text(value, activations[i].name) &&
            activation_is_gated(activations[i].activation) == activation_is_gated(*activation)) {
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
    case KEY_POSITIVE:
        return settings_positive(config, key->name, field, error);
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

static bool read_all_keys(const json_t *config, struct model_shape *shape, struct error *error) {
    bool ok = read_keys(config, common_keys, shape, error);
    for (int list = 0; ok && list < MAX_KEY_LISTS; list++)
        ok = read_keys(config, architecture_of(shape)->keys[list], shape, error);
    return ok;
}

static bool has_key(const struct architecture *row, const char *name) {
    for (int list = 0; list < MAX_KEY_LISTS; list++)
        for (const struct config_key *key = row->keys[list]; key && key->name; key++)
            if (strcmp(key->name, name) == 0)
                return true;
    return false;
}

static bool check_requirements(const json_t *config, const struct architecture *row,
                               struct error *error) {
    for (const struct requirement *common = common_requirements; common->key; common++)
        if (!has_key(row, common->key) &&
            !settings_require(config, (const struct requirement[]){*common, {0}}, error))
            return false;
    return !row->requirements || settings_require(config, row->requirements, error);
}

static void remove_window(struct layer_shape *layer) {
    layer->attention.window = 0;
}

static const struct layer_type attention_types[] = {
    {"full_attention", remove_window},
    {"sliding_attention", NULL},
    {0},
};

static const struct layer_type same_attention_types[] = {
    {"full_attention", NULL},
    {"sliding_attention", NULL},
    {0},
};

static const struct layer_type *layer_types_of(const struct model_shape *shape) {
    const struct architecture *row = architecture_of(shape);
    if (row->layer_types)
        return row->layer_types;
    bool same =
        row->window_in_every_layer || (shape->wrapper && wrapper_of(shape)->window_in_every_layer);
    return same ? same_attention_types : attention_types;
}

static bool all_equal(const json_t *list) {
    for (size_t i = 1; i < json_array_size(list); i++)
        if (!json_equal(json_array_get(list, i), json_array_get(list, 0)))
            return false;
    return true;
}

static bool name_by_pattern(const json_t *config, const struct layer_pattern *pattern,
                            int32_t number, const char **name, struct error *error) {
    int32_t period = pattern->period;
    const char *key = pattern->period_key;
    if (key && !settings_size(config, key, INT32_MAX, &period, error))
        return false;
    if (period == 0)
        return !key || settings_refuse(config, key, "and must be above 0", error);
    *name = (number + 1) % period ? pattern->usual : "full_attention";
    return true;
}

// Gives NULL if nothing names the type. A list that names one type throughout applies to every
// layer, whatever its length.
static bool name_layer_type(const json_t *config, const struct model_shape *shape, int32_t number,
                            const char **name, struct error *error) {
    const json_t *types = json_object_get(config, "layer_types");
    size_t count = json_array_size(types), layers = shape->layers;
    *name = NULL;
    if (settings_has(config, "layer_types") && !json_is_array(types))
        return settings_refuse(config, "layer_types", "and must be a list of names", error);
    if (count == 0)
        return name_by_pattern(config, &architecture_of(shape)->layer_pattern, number, name, error);
    if (count != layers && !all_equal(types))
        return error_set(error, "layer_types has %zu entries, and the model has %zu layers", count,
                         layers);
    *name = json_string_value(json_array_get(types, count == layers ? number : 0));
    return *name || settings_refuse(config, "layer_types", "and must be a list of names", error);
}

static bool apply_layer_type(const json_t *config, const struct layer_type *types, const char *name,
                             struct layer_shape *layer, struct error *error) {
    for (const struct layer_type *type = types; type->name; type++) {
        if (strcmp(type->name, name) != 0)
            continue;
        if (type->apply)
            type->apply(layer);
        return true;
    }
    struct buffer reason = {0};
    for (const struct layer_type *type = types; type->name; type++)
        buffer_printf(&reason, "%s %s", type == types ? "and Baton implements only" : " and",
                      type->name);
    settings_refuse(config, "layer_types", reason.data, error);
    buffer_free(&reason);
    return false;
}

static bool describe_layer(const json_t *config, const struct model_shape *shape, int32_t number,
                           struct layer_shape *layer, struct error *error) {
    const struct architecture *row = architecture_of(shape);
    const char *type;
    return name_layer_type(config, shape, number, &type, error) &&
           (shape->position != POSITION_ROTARY ||
            rope_read(config, shape, type, &layer->attention, error)) &&
           (!type || apply_layer_type(config, layer_types_of(shape), type, layer, error)) &&
           (!row->adjust_layer || row->adjust_layer(config, number, layer, error));
}

// Replaces the one type that the keys have described with those that the layers have.
static bool describe_layers(const json_t *config, struct model_shape *shape, struct error *error) {
    struct layer_shape common, layer;
    memcpy(&common, &shape->types[0], sizeof common);
    shape->type_count = 0;
    for (int32_t number = 0; number < shape->layers; number++) {
        memcpy(&layer, &common, sizeof layer);
        if (!describe_layer(config, shape, number, &layer, error))
            return false;
        if (!shape_set_layer(shape, number, &layer))
            return error_set(error, "the layers are of more than the limit of %d types",
                             MAX_LAYER_TYPES);
    }
    return true;
}

// Qwen's manuals have users add YaRN to a config.json, and leave max_position_embeddings as it is.
static void extend_positions(struct model_shape *shape) {
    for (int32_t type = 0; type < shape->type_count; type++) {
        const struct rotary_scaling *scaling = &shape->types[type].attention.rotary_scaling;
        double extended =
            fmin((double)scaling->factor * scaling->original_positions, MAX_POSITIONS);
        if (scaling->kind == ROPE_YARN && extended > shape->max_positions)
            shape->max_positions = (int32_t)extended;
    }
}

static const char *name_of_size(const json_t *config, const struct architecture *row,
                                const struct size_rule *rule) {
    const char *name = rule->noun;
    for (int list = 0; list < MAX_KEY_LISTS; list++)
        for (const struct config_key *key = row->keys[list]; key && key->name; key++)
            if (key->field == rule->field && json_is_number(json_object_get(config, key->name)))
                name = key->name;
    return name;
}

static bool check_sizes(const json_t *config, const struct model_shape *shape,
                        const struct size_rule *rules, struct error *error) {
    for (const struct size_rule *rule = rules; rule && rule->noun; rule++) {
        if (rule->field == FIELD(max_positions) && shape->position == POSITION_ALIBI)
            continue;
        const char *name = name_of_size(config, architecture_of(shape), rule);
        int32_t size = *(const int32_t *)((const char *)shape + rule->field);
        if (size < rule->least || size > rule->most)
            return error_set(error, "%s is %d, and Baton takes %d to %d", name, size, rule->least,
                             rule->most);
        if (size % rule->multiple)
            return error_set(error, "%s is %d, and Baton takes only multiples of %d", name, size,
                             rule->multiple);
    }
    return true;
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

    if (!check_sizes(config, shape, common_size_rules, error) ||
        !check_sizes(config, shape, architecture_of(shape)->size_rules, error))
        return false;
    INVARIANT(attention->kv_heads > 0);
    if (attention->heads % attention->kv_heads)
        return error_set(error, "num_key_value_heads is %d, which does not divide the %d heads",
                         attention->kv_heads, attention->heads);
    return true;
}

// Gives -1 for none.
static int32_t find_architecture(const char *model_type) {
    for (int32_t i = 0; model_type && architectures[i]; i++)
        if (strcmp(model_type, architectures[i]->model_type) == 0)
            return i;
    return -1;
}

static bool refuse_model_type(const json_t *config, struct error *error) {
    struct buffer known = {0};
    for (int32_t i = 0; architectures[i]; i++)
        buffer_printf(&known, "%s%s", i ? ", " : "", architectures[i]->model_type);
    for (const struct wrapper *wrapper = wrappers; wrapper->model_type; wrapper++)
        if (find_architecture(wrapper->text_type) >= 0)
            buffer_printf(&known, ", %s", wrapper->model_type);
    settings_refuse(config, "model_type", "which Baton does not implement", error);
    error_hint(error, "the architectures are %s", known.data);
    buffer_free(&known);
    return false;
}

static bool read_text_model(const json_t *config, const struct wrapper *wrapper,
                            struct model_shape *shape, struct error *error) {
    const json_t *named = json_object_get(config, "model_type");
    int32_t index =
        find_architecture(wrapper && !named ? wrapper->text_type : json_string_value(named));
    if (index < 0)
        return refuse_model_type(config, error);
    const struct architecture *row = architectures[index];
    // With its padding, so that equal shapes have equal bytes.
    memcpy(shape, &row->defaults, sizeof *shape);
    shape->architecture = index;
    if (wrapper) {
        shape->wrapper = 1 + (int32_t)(wrapper - wrappers);
        shape->tied = wrapper->tied;
    }
    if (!check_requirements(config, row, error) || !read_all_keys(config, shape, error) ||
        (row->adjust && !row->adjust(config, shape, error)) ||
        !complete_sizes(config, shape, error) || !describe_layers(config, shape, error))
        return false;
    extend_positions(shape);
    return true;
}

// The head is the wrapper's, and so is the last word on whether it is tied.
static bool read_wrapped(const json_t *config, const struct wrapper *wrapper,
                         struct model_shape *shape, struct error *error) {
    const json_t *text = settings_of_text_model(config);
    if (text == config)
        return settings_refuse(config, "text_config", "and must describe the language model",
                               error);
    if (!settings_require(config, common_requirements, error))
        return false;
    if (!read_text_model(text, wrapper, shape, error))
        return error_context(error, "text_config");
    return settings_flag(config, "tie_word_embeddings", &shape->tied, error);
}

static bool read_shape(const json_t *config, struct model_shape *shape, struct error *error) {
    for (const struct wrapper *wrapper = wrappers; wrapper->model_type; wrapper++)
        if (settings_is_text(json_object_get(config, "model_type"), wrapper->model_type))
            return read_wrapped(config, wrapper, shape, error);
    return read_text_model(config, NULL, shape, error);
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
    bool ok = config && ((read_shape(config, shape, error) &&
                          bitsandbytes_read_config(config, &shape->stored_in_nf4, error)) ||
                         error_context(error, "%s", path));
    shape->head = head;
    json_decref(config);
    free(path);
    return ok;
}

bool shape_check_training(const char *folder, const struct model_shape *shape,
                          struct error *error) {
    const struct architecture *row = architecture_of(shape);
    if (!row->check_training || shape->head != HEAD_LOGITS)
        return true;
    char *path = path_join(folder, "config.json");
    json_t *config = settings_read(path, error);
    bool ok = config && (row->check_training(settings_of_text_model(config), error) ||
                         error_context(error, "%s", path));
    json_decref(config);
    free(path);
    return ok;
}

bool architecture_has_classifier(const struct model_shape *shape) {
    const struct wrapper *wrapper = wrapper_of(shape);
    return !(wrapper ? wrapper->lacks_classifier : architecture_of(shape)->lacks_classifier);
}

const char *architecture_name(const struct model_shape *shape) {
    const struct wrapper *wrapper = wrapper_of(shape);
    return wrapper ? wrapper->model_type : architecture_of(shape)->model_type;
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
        ok = settings && ((add_end_tokens(settings, tokens, error) &&
                           add_end_tokens(settings_of_text_model(settings), tokens, error)) ||
                          error_context(error, "%s", path));
        json_decref(settings);
        free(path);
    }
    return ok;
}

bool end_tokens_read(const char *folder, struct end_tokens *tokens, struct error *error) {
    *tokens = (struct end_tokens){0};
    return end_tokens_add(folder, tokens, error);
}
