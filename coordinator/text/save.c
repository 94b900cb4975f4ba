// Writes a tokenizer's files, in the one form that both Baton and transformers read to the letter.
#include <string.h>

#include "common/base/file.h"
#include "coordinator/text/parts.h"

// Puts the vocabulary and the merges back into a copy of the description.
static json_t *describe(const struct tokenizer *tokenizer) {
    const struct vocabulary *vocabulary = &tokenizer->vocabulary;
    json_t *ids = json_object(), *merges = json_array();
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++)
        if (vocabulary->tokens.items[id].in_model)
            json_object_set_new(ids, vocabulary_name(vocabulary, id), json_integer(id));
    for (size_t index = 0; index < tokenizer->bpe.merges.count; index++) {
        const struct merge *merge = &tokenizer->bpe.merges.items[index];
        json_array_append_new(merges, json_pack("[ss]", vocabulary_name(vocabulary, merge->left),
                                                vocabulary_name(vocabulary, merge->right)));
    }
    json_t *description = json_deep_copy(tokenizer->files.description);
    json_object_set_new(json_object_get(description, "model"), "vocab", ids);
    json_object_set_new(json_object_get(description, "model"), "merges", merges);
    return description;
}

// The generic class makes transformers follow tokenizer.json to the letter, as Baton does.
static json_t *describe_settings(const struct tokenizer_files *files) {
    json_t *settings = json_pack("{ss sb s[ss]}", "tokenizer_class", "PreTrainedTokenizerFast",
                                 "clean_up_tokenization_spaces", false, "model_input_names",
                                 "input_ids", "attention_mask");
    for (size_t index = 0; index < TOKENIZER_ROLES; index++) {
        json_t *token = json_object_get(files->roles, tokenizer_roles[index]);
        json_object_set(settings, tokenizer_roles[index], token ? token : json_null());
    }
    json_t *own_roles = json_object(), *content;
    const char *role;
    json_object_foreach(files->roles, role, content) {
        if (!tokenizer_role_is_standard(role))
            json_object_set(own_roles, role, content);
    }
    if (json_object_size(own_roles))
        json_object_set(settings, "extra_special_tokens", own_roles);
    json_decref(own_roles);
    double length = json_number_value(json_object_get(files->settings, "model_max_length"));
    if (length >= 1 && length <= INT32_MAX)
        json_object_set_new(settings, "model_max_length", json_integer((json_int_t)length));
    static const char *const kept[] = {"padding_side",        "truncation_side",
                                       "add_prefix_space",    "response_template",
                                       "chat_control_tokens", "sanitize_control_tokens"};
    for (size_t index = 0; index < COUNT_OF(kept); index++)
        json_object_set(settings, kept[index], json_object_get(files->settings, kept[index]));
    return settings;
}

static bool write_text(const char *folder, const char *name, const char *text,
                       struct error *error) {
    char *path = path_join(folder, name);
    bool ok = file_write(path, text, strlen(text), error);
    free(path);
    return ok;
}

bool tokenizer_save(const struct tokenizer *tokenizer, const char *folder, struct error *error) {
    json_t *description = describe(tokenizer), *settings = describe_settings(&tokenizer->files);
    char *text = json_dumps(description, JSON_COMPACT);
    INVARIANT(text);
    char *settings_path = path_join(folder, "tokenizer_config.json");
    bool ok = write_text(folder, "tokenizer.json", text, error) &&
              file_write_json(settings_path, settings, error);
    for (size_t index = 0; ok && index < tokenizer->chat.count; index++) {
        const struct chat_template *template = &tokenizer->chat.templates[index];
        ok = template_file_write(folder, template->file->name, template->exported, error);
    }
    free(settings_path);
    free(text);
    json_decref(settings);
    json_decref(description);
    return ok;
}
