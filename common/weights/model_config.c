// Carries a model's configuration files over to its export, changing what the export changes.
#include "common/weights/model_config.h"

#include "common/base/file.h"
#include "common/weights/architecture_table.h"

#define GENERATION_FILE "generation_config.json"

// They describe the source's head, files or code.
static const char *const stale_keys[] = {
    "_name_or_path", "auto_map", "transformers_weights", "num_labels",          "_num_labels",
    "id2label",      "label2id", "problem_type",         "quantization_config",
};

static const char *const torch_types[DTYPE_COUNT] = {
    [DTYPE_FP32] = "float32", [DTYPE_BF16] = "bfloat16", [DTYPE_FP16] = "float16"};

static void set_end_tokens(json_t *settings, const struct end_tokens *tokens) {
    json_t *ids = json_array();
    for (int32_t i = 0; i < tokens->count; i++)
        json_array_append_new(ids, json_integer(tokens->ids[i]));
    if (tokens->count > 0)
        json_object_set(settings, "eos_token_id", tokens->count > 1 ? ids : json_array_get(ids, 0));
    json_decref(ids);
}

static json_t *name_class(const struct model_shape *shape) {
    const struct architecture *architecture = architecture_of(shape);
    const struct wrapper *wrapper = wrapper_of(shape);
    bool scalar = shape->head == HEAD_SCALAR;
    const char *end = scalar ? "ForSequenceClassification" : "ForCausalLM";
    const char *own = scalar ? architecture->scalar_class : architecture->causal_class;
    if (wrapper)
        return json_pack("s+", wrapper->class_name, scalar ? end : "ForConditionalGeneration");
    return json_pack("s+", architecture->class_name, own ? own : end);
}

// transformers has called the key `dtype` since 4.56.
static void set_dtype(json_t *settings, enum dtype dtype) {
    json_object_set_new(settings, "dtype", json_string(torch_types[dtype]));
    json_object_set_new(settings, "torch_dtype", json_string(torch_types[dtype]));
}

static void describe_model(json_t *config, json_t *text, const struct config_export *export) {
    const struct model_shape *shape = export->shape;
    for (size_t i = 0; i < COUNT_OF(stale_keys); i++)
        json_object_del(config, stale_keys[i]);
    if (shape->head == HEAD_SCALAR) {
        json_object_set_new(config, "id2label", json_pack("{ss}", "0", "LABEL_0"));
        json_object_set_new(config, "label2id", json_pack("{si}", "LABEL_0", 0));
    }
    json_object_set_new(config, "architectures", json_pack("[o]", name_class(shape)));
    json_object_set_new(text, "vocab_size", json_integer(shape->vocabulary));
    const json_t *tied = json_object_get(text, "tie_word_embeddings");
    bool was_tied = tied ? json_is_true(tied) : architecture_of(shape)->defaults.tied;
    if (shape->wrapper || (was_tied && !shape->tied)) {
        json_object_set_new(config, "tie_word_embeddings", json_boolean(shape->tied));
        json_object_set_new(text, "tie_word_embeddings", json_boolean(shape->tied));
    }
    set_dtype(config, export->dtype);
    set_dtype(text, export->dtype);
}

// transformers' classifiers score the last token that is not padding, and Baton's the end token.
// A missing key is made null too, since its default may be a token.
static void keep_padding_apart(json_t *config, const struct end_tokens *tokens) {
    const json_t *padding = json_object_get(config, "pad_token_id");
    if (!json_is_integer(padding) || end_tokens_include(tokens, json_integer_value(padding)))
        json_object_set_new(config, "pad_token_id", json_null());
}

// A source without the file has its special tokens in config.json.
static json_t *read_generation(const char *folder, const json_t *config, struct error *error) {
    static const char *const token_keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    char *path = path_join(folder, GENERATION_FILE);
    bool exists = path_exists(path);
    json_t *generation = exists ? settings_read(path, error) : json_object();
    for (size_t i = 0; !exists && i < COUNT_OF(token_keys); i++) {
        json_t *token = json_object_get(config, token_keys[i]);
        if (!json_is_integer(token))
            token = json_object_get(settings_of_text_model(config), token_keys[i]);
        if (json_is_integer(token))
            json_object_set(generation, token_keys[i], token);
    }
    free(path);
    return generation;
}

static bool write_file(const char *folder, const char *name, const json_t *settings,
                       struct error *error) {
    char *path = path_join(folder, name);
    bool ok = file_write_json(path, settings, error);
    free(path);
    return ok;
}

static bool write_generation(const struct model_config *source, const char *folder,
                             const struct end_tokens *tokens, struct error *error) {
    json_t *generation = json_copy(source->generation);
    set_end_tokens(generation, tokens);
    bool ok = write_file(folder, GENERATION_FILE, generation, error);
    json_decref(generation);
    return ok;
}

bool model_config_read(struct model_config *source, const char *folder, const char *adapter_folder,
                       struct error *error) {
    bool adapter_has_own = adapter_folder[0] && folder_has(adapter_folder, GENERATION_FILE);
    char *path = path_join(folder, "config.json");
    *source = (struct model_config){.config = settings_read(path, error)};
    free(path);
    if (!source->config || !end_tokens_read(folder, &source->end_tokens, error) ||
        (adapter_has_own && !end_tokens_add(adapter_folder, &source->end_tokens, error)))
        return false;
    source->generation =
        read_generation(adapter_has_own ? adapter_folder : folder, source->config, error);
    return source->generation != NULL;
}

void model_config_free(struct model_config *source) {
    json_decref(source->config);
    json_decref(source->generation);
    *source = (struct model_config){0};
}

bool model_config_write(const struct model_config *source, const struct config_export *export,
                        struct error *error) {
    const struct end_tokens *tokens =
        export->end_tokens.count ? &export->end_tokens : &source->end_tokens;
    if (export->shape->head == HEAD_LOGITS &&
        !write_generation(source, export->folder, tokens, error))
        return false;
    if (export->is_adapter)
        return true;
    json_t *config = json_deep_copy(source->config);
    json_t *text = export->shape->wrapper ? settings_of_text_model(config) : config;
    describe_model(config, text, export);
    set_end_tokens(config, &export->end_tokens);
    set_end_tokens(text, &export->end_tokens);
    if (!export->keeps_padding) {
        keep_padding_apart(config, tokens);
        keep_padding_apart(text, tokens);
    }
    bool ok = write_file(export->folder, "config.json", config, error);
    json_decref(config);
    return ok;
}
