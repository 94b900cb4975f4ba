// Reads a tokenizer's files, with the precedence that transformers gives them.
#include "coordinator/text/folder.h"

#include <string.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/text/family.h"
#include "coordinator/text/utf8.h"

enum { MAX_SETTINGS_BYTES = 16 << 20 };

const char *const tokenizer_roles[TOKENIZER_ROLES] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

struct reader {
    struct tokenizer_files *files;
    const char *folder;
    json_t *model_config;
    const struct family *family; // may be NULL beside tokenizer.json
    bool has_description;        // tokenizer.json exists
    json_t *vocabulary;          // within the description
    json_t *added;               // entries of added_tokens, by content
    json_int_t next_id;
};

static const char *get_string(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

// A file that is missing reads as an empty object.
static json_t *read_object(const char *folder, const char *name, size_t limit_bytes, size_t flags,
                           struct error *error) {
    char *path = path_join(folder, name);
    json_t *value =
        path_exists(path) ? file_read_json(path, limit_bytes, flags, error) : json_object();
    if (value && !json_is_object(value)) {
        error_set(error, "%s: the file must hold a JSON object", path);
        json_decref(value);
        value = NULL;
    }
    free(path);
    return value;
}

// model_max_length is often too large for an integer.
static json_t *read_settings(const char *folder, const char *name, struct error *error) {
    return read_object(folder, name, MAX_SETTINGS_BYTES, JSON_DECODE_INT_AS_REAL, error);
}

static char *read_text(const char *path, size_t limit_bytes, struct error *error) {
    struct buffer text = {0};
    if (file_read_text(path, limit_bytes, &text, error) &&
        (utf8_valid_bytes(text.data, strlen(text.data)) == text.bytes ||
         error_set(error, "%s: the file is not UTF-8 text", path)))
        return text.data;
    buffer_free(&text);
    return NULL;
}

static json_t *read_merges(const char *folder, struct error *error) {
    char *path = path_join(folder, "merges.txt");
    char *text = read_text(path, TOKENIZER_MAX_FILE_BYTES, error), *rest = NULL;
    json_t *merges = text ? json_array() : NULL;
    for (char *line = text ? strtok_r(text, "\r\n", &rest) : NULL; line;
         line = strtok_r(NULL, "\r\n", &rest))
        if (!text_starts_with(line, "#version"))
            json_array_append_new(merges, json_string_nocheck(line));
    free(text);
    free(path);
    return merges;
}

static bool read_vocabulary_and_merges(struct reader *reader, const char *class_name,
                                       const char *model_type, struct error *error) {
    struct tokenizer_files *files = reader->files;
    files->origin = text_format("%s/vocab.json and merges.txt", reader->folder);
    json_t *vocabulary =
        read_object(reader->folder, "vocab.json", TOKENIZER_MAX_FILE_BYTES, 0, error);
    json_t *merges = vocabulary ? read_merges(reader->folder, error) : NULL;
    reader->family = family_find(class_name, model_type, vocabulary);
    if (merges && reader->family) {
        bool prefix_space = json_is_true(json_object_get(files->settings, "add_prefix_space"));
        files->description = family_describe(reader->family, vocabulary, merges, prefix_space);
    } else if (merges) {
        error_set(error, "%s: the tokenizer class %s is not supported in this form", files->origin,
                  class_name ? class_name : "(none is named)");
        error_hint(error, "add tokenizer.json, or set tokenizer_class in tokenizer_config.json to "
                          "GPT2Tokenizer or Qwen2Tokenizer");
    }
    json_decref(vocabulary);
    json_decref(merges);
    return files->description;
}

static bool has_byte_level(const json_t *step) {
    const char *type = get_string(step, "type");
    bool found = type && strcmp(type, "ByteLevel") == 0;
    const json_t *steps = json_object_get(step, "pretokenizers");
    for (size_t index = 0; index < json_array_size(steps); index++)
        found |= has_byte_level(json_array_get(steps, index));
    return found;
}

static bool read_description(struct reader *reader, struct error *error) {
    struct tokenizer_files *files = reader->files;
    const char *class_name = get_string(files->settings, "tokenizer_class");
    const char *model_type = get_string(reader->model_config, "model_type");
    reader->has_description = folder_has(reader->folder, "tokenizer.json");
    if (reader->has_description) {
        files->origin = path_join(reader->folder, "tokenizer.json");
        files->description =
            read_object(reader->folder, "tokenizer.json", TOKENIZER_MAX_FILE_BYTES, 0, error);
        reader->family = family_of_class(
            class_name ? class_name : get_string(reader->model_config, "tokenizer_class"),
            model_type, has_byte_level(json_object_get(files->description, "pre_tokenizer")));
        return files->description;
    }
    if (folder_has(reader->folder, "vocab.json"))
        return read_vocabulary_and_merges(reader, class_name, model_type, error);
    error_set(error, "%s: there is no tokenizer.json, nor vocab.json with merges.txt",
              reader->folder);
    return error_hint(
        error, "%s",
        folder_has(reader->folder, "tokenizer.model")
            ? "tokenizer.model is not read: load it with transformers, and save it again"
            : "set model.tokenizer to a folder that has them");
}

// A token is written as its text, or as an object with "content" and flags.
static const char *token_content(const json_t *token) {
    return json_is_object(token) ? get_string(token, "content") : json_string_value(token);
}

// Adds or replaces an added token. One that the vocabulary has keeps the id it has there.
static void put_token(struct reader *reader, const char *content, json_int_t id,
                      const json_t *flags, bool special) {
    if (json_object_get(reader->vocabulary, content))
        id = json_integer_value(json_object_get(reader->vocabulary, content));
    const json_t *normalized = json_object_get(flags, "normalized");
    json_t *token = json_pack("{sI ss sb sb}", "id", id, "content", content, "special", special,
                              "normalized", normalized ? json_is_true(normalized) : !special);
    static const char *const others[] = {"single_word", "lstrip", "rstrip"};
    for (size_t index = 0; index < COUNT_OF(others); index++)
        json_object_set_new(token, others[index],
                            json_boolean(json_is_true(json_object_get(flags, others[index]))));
    json_object_set_new(reader->added, content, token);
    reader->next_id = larger(reader->next_id, smaller(id, TOKENIZER_MAX_TOKENS) + 1);
}

static bool put_listed_token(struct reader *reader, const json_t *token, json_int_t id,
                             struct error *error) {
    const char *content = get_string(token, "content");
    if (!content)
        return error_set(error, "%s: added token %lld has no \"content\"", reader->folder, id);
    put_token(reader, content, id, token, json_is_true(json_object_get(token, "special")));
    return true;
}

static json_int_t id_or_none(const json_t *id) {
    return json_is_integer(id) ? json_integer_value(id) : TOKEN_NONE;
}

// The older files count only when tokenizer_config.json does not list the added tokens itself.
static bool read_older_files(struct reader *reader, struct error *error) {
    json_t *map = read_settings(reader->folder, "special_tokens_map.json", error);
    json_t *ids =
        map ? read_object(reader->folder, "added_tokens.json", MAX_SETTINGS_BYTES, 0, error) : NULL;
    json_object_update(reader->files->settings, map);
    const char *content;
    json_t *id;
    json_object_foreach(ids, content, id) {
        if (!json_object_get(reader->added, content))
            put_token(reader, content, id_or_none(id), NULL, false);
    }
    bool ok = ids;
    json_decref(map);
    json_decref(ids);
    return ok;
}

static bool read_added_tokens(struct reader *reader, struct error *error) {
    const char *key;
    json_t *token;
    json_object_foreach(reader->vocabulary, key, token) reader->next_id =
        larger(reader->next_id, smaller(id_or_none(token), TOKENIZER_MAX_TOKENS) + 1);
    size_t index;
    json_array_foreach(json_object_get(reader->files->description, "added_tokens"), index, token) {
        if (!put_listed_token(reader, token, id_or_none(json_object_get(token, "id")), error))
            return false;
    }
    json_t *listed = json_object_get(reader->files->settings, "added_tokens_decoder");
    json_object_foreach(listed, key, token) {
        char *end;
        json_int_t id = strtoll(key, &end, 10);
        if (!put_listed_token(reader, token, *end ? TOKEN_NONE : id, error))
            return false;
    }
    return listed || read_older_files(reader, error);
}

static bool is_token(const struct reader *reader, const char *content) {
    return json_object_get(reader->added, content) || json_object_get(reader->vocabulary, content);
}

static void make_special(struct reader *reader, const char *content, const json_t *flags) {
    json_t *token = json_object_get(reader->added, content);
    if (token)
        json_object_set_new(token, "special", json_true());
    else
        put_token(reader, content, reader->next_id, flags, true);
}

// For a role that the settings do not mention: the family's token, or the one that
// tokenizer.json pads with, or the one that config.json names.
static const char *default_token(const struct reader *reader, const char *role) {
    const struct family *family = reader->family;
    const char *content = !family                           ? NULL
                          : strcmp(role, "bos_token") == 0  ? family->bos_token
                          : strcmp(role, "eos_token") == 0  ? family->eos_token
                          : strcmp(role, "unk_token") == 0  ? family->unk_token
                          : strcmp(role, "pad_token") == 0  ? family->pad_token
                          : strcmp(role, "mask_token") == 0 ? family->mask_token
                                                            : NULL;
    if (content && (!reader->has_description || is_token(reader, content)))
        return content;
    content = get_string(json_object_get(reader->files->description, "padding"), role);
    if (content && is_token(reader, content))
        return content;
    char *key = text_format("%s_id", role);
    const json_t *id = json_object_get(reader->model_config, key);
    free(key);
    json_t *token;
    json_object_foreach(reader->added, content, token) {
        if (json_is_number(id) &&
            json_number_value(id) == json_number_value(json_object_get(token, "id")))
            return content;
    }
    return NULL;
}

static void assign_role(struct reader *reader, const char *role, const char *content,
                        const json_t *flags) {
    make_special(reader, content, flags);
    json_object_set_new(reader->files->roles, role, json_string(content));
}

bool tokenizer_role_is_standard(const char *role) {
    for (size_t index = 0; index < TOKENIZER_ROLES; index++)
        if (strcmp(role, tokenizer_roles[index]) == 0)
            return true;
    return false;
}

// A model may name further tokens, such as "image_token", among `names`.
static void assign_own_roles(struct reader *reader, json_t *names, const char *suffix) {
    const char *role;
    json_t *token;
    json_object_foreach(names, role, token) {
        const char *content = token_content(token);
        if (content && *content && text_ends_with(role, suffix) &&
            !tokenizer_role_is_standard(role))
            assign_role(reader, role, content, token);
    }
}

static void assign_roles(struct reader *reader) {
    const json_t *settings = reader->files->settings;
    for (size_t index = 0; index < TOKENIZER_ROLES; index++) {
        const json_t *token = json_object_get(settings, tokenizer_roles[index]);
        const char *content =
            token ? token_content(token) : default_token(reader, tokenizer_roles[index]);
        if (content && *content)
            assign_role(reader, tokenizer_roles[index], content, token);
    }
    const struct family_token *own = reader->family ? reader->family->own_tokens : NULL;
    for (; own && own->role; own++)
        if (!json_object_get(settings, own->role) && is_token(reader, own->content))
            assign_role(reader, own->role, own->content, NULL);
    assign_own_roles(reader, reader->files->settings, "_token");
    assign_own_roles(reader, json_object_get(settings, "model_specific_special_tokens"), "");
    assign_own_roles(reader, json_object_get(settings, "extra_special_tokens"), "");
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        size_t index;
        json_t *token;
        json_array_foreach(json_object_get(settings, lists[list]), index, token) {
            if (token_content(token))
                make_special(reader, token_content(token), token);
        }
    }
}

// The added token that has the role, if the setting or else `by_default` says to add it to texts.
static const json_t *token_to_add(const struct reader *reader, const char *setting,
                                  const char *role, bool by_default) {
    const json_t *wanted = json_object_get(reader->files->settings, setting);
    const char *content = get_string(reader->files->roles, role);
    bool adds = wanted ? json_is_true(wanted) : by_default;
    return adds && content ? json_object_get(reader->added, content) : NULL;
}

static bool complete_description(struct reader *reader, const char *eos_token,
                                 struct error *error) {
    json_t *description = reader->files->description;
    reader->vocabulary = json_object_get(json_object_get(description, "model"), "vocab");
    if (json_is_true(json_object_get(reader->files->settings, "split_special_tokens")))
        return error_set(error, "%s/tokenizer_config.json: split_special_tokens is not supported",
                         reader->folder);
    if (!read_added_tokens(reader, error))
        return false;
    assign_roles(reader);
    if (!reader->has_description) {
        INVARIANT(reader->family);
        const json_t *before =
            token_to_add(reader, "add_bos_token", "bos_token", reader->family->adds_bos);
        const json_t *after = token_to_add(reader, "add_eos_token", "eos_token", false);
        json_object_set_new(description, "post_processor", family_describe_ends(before, after));
    }
    if (reader->family && reader->family->pads_left &&
        !json_object_get(reader->files->settings, "padding_side") &&
        !json_is_object(json_object_get(description, "padding")))
        json_object_set_new(reader->files->settings, "padding_side", json_string("left"));
    if (eos_token && !is_token(reader, eos_token)) {
        error_set(error, "eos_token: \"%.200s\" is not a token of %s", eos_token,
                  reader->files->origin);
        return error_hint(error,
                          "name one token as the vocabulary spells it, such as \"<|im_end|>\"");
    }
    if (eos_token)
        assign_role(reader, "eos_token", eos_token, NULL);
    json_t *list = json_array(), *token;
    const char *content;
    json_object_foreach(reader->added, content, token) json_array_append(list, token);
    json_object_set_new(description, "added_tokens", list);
    return true;
}

bool tokenizer_files_read(struct tokenizer_files *files, const char *folder,
                          const struct tokenizer_overrides *overrides, struct error *error) {
    if (!path_is_folder(folder))
        return error_set(error, "%s: there is no such folder to read a tokenizer from", folder);
    const json_t *variables = overrides->chat_template_kwargs;
    files->template_variables =
        json_is_object(variables) ? json_deep_copy(variables) : json_object();
    files->roles = json_object();
    struct reader reader = {.files = files, .folder = folder, .added = json_object()};
    bool ok = (files->settings = read_settings(folder, "tokenizer_config.json", error)) &&
              (reader.model_config = read_settings(folder, "config.json", error)) &&
              read_description(&reader, error) &&
              complete_description(&reader, overrides->eos_token, error) &&
              template_files_read(&files->templates, folder, files->settings,
                                  overrides->chat_template, error);
    json_decref(reader.model_config);
    json_decref(reader.added);
    return ok;
}

void tokenizer_files_free(struct tokenizer_files *files) {
    free(files->origin);
    json_decref(files->description);
    json_decref(files->roles);
    json_decref(files->settings);
    template_files_free(&files->templates);
    json_decref(files->template_variables);
}
