// Finds an adapter's replacements by the names that PEFT saves them under.
#include "common/weights/replacements.h"

#include "common/base/file.h"
#include "common/base/text.h"

#define TOKEN_ADAPTER ".token_adapter"

// What PEFT's wrappers put between a module's name and its parameter's. A file may have several
// copies, and the first is the one in use.
static const char *const infixes[] = {
    ".modules_to_save",
    "",
    TOKEN_ADAPTER ".base_layer.modules_to_save",
    TOKEN_ADAPTER ".base_layer",
    TOKEN_ADAPTER ".base_layer.original_module",
    ".original_module",
};

static const struct stored_tensor *claim_within(struct tensor_index *index,
                                                const struct slice *slice, const char *infix,
                                                const char *parameter) {
    char *name = text_format("%.*s%s%s", slice_module_length(slice), slice->name, infix, parameter);
    const struct stored_tensor *tensor = tensor_index_claim(index, name);
    free(name);
    return tensor;
}

static const struct stored_tensor *claim_whole(struct tensor_index *index,
                                               const struct slice *slice) {
    const struct stored_tensor *first = NULL;
    for (size_t i = 0; i < COUNT_OF(infixes); i++) {
        const struct stored_tensor *tensor =
            claim_within(index, slice, infixes[i], slice->name + slice_module_length(slice));
        first = first ? first : tensor;
    }
    return first;
}

// The setting is one list, or a list for each module by the end of its name. A head that is tied
// has no list of its own.
static json_t *tokens_of(json_t *setting, const struct model_shape *shape,
                         const struct slice *slice, json_t *otherwise) {
    if (json_is_array(setting))
        return setting;
    char *module = slice_module_path(shape, slice);
    json_t *found = otherwise, *tokens;
    const char *name;
    json_object_foreach(setting, name, tokens) {
        if (text_ends_with(module, name))
            found = tokens;
    }
    free(module);
    return found;
}

static bool claim_rows(struct replacements *replacements, struct tensor_index *index,
                       json_t *setting, const struct model_shape *shape, const struct slice *slice,
                       struct error *error) {
    struct token_rows *embedding = &replacements->embedding_rows;
    struct token_rows *rows = slice->tensor == TENSOR_TOKENS ? embedding : &replacements->head_rows;
    const struct stored_tensor *values =
        claim_within(index, slice, TOKEN_ADAPTER, ".trainable_tokens_delta");
    if (!values)
        return true;
    *rows = (struct token_rows){values,
                                json_incref(tokens_of(setting, shape, slice, embedding->tokens))};
    replacements->modules |= module_bit(slice->module);
    if (values->dtype != DTYPE_COUNT && values->order == STORED_BY_ROWS &&
        values->dimensions == 2 && values->sizes[1] == slice->columns &&
        (size_t)values->sizes[0] == json_array_size(rows->tokens))
        return true;
    return error_set(error, "%s does not hold a row of %d for each of trainable_token_indices",
                     values->name, slice->columns);
}

static bool claim_slice(struct replacements *replacements, struct tensor_index *index,
                        json_t *token_setting, const struct model_shape *shape,
                        const struct slice *slice, struct error *error) {
    struct replacement whole = {.tensor = claim_whole(index, slice)};
    if (whole.tensor) {
        memcpy(whole.name, slice->name, sizeof whole.name);
        ARRAY_PUSH(&replacements->whole, whole);
        replacements->modules |= module_bit(slice->module);
    }
    if (slice->tensor != TENSOR_TOKENS && slice->tensor != TENSOR_OUTPUT)
        return true;
    if (slice->tensor == TENSOR_TOKENS)
        replacements->embedding = whole.tensor;
    else
        replacements->head = whole.tensor;
    return claim_rows(replacements, index, token_setting, shape, slice, error);
}

// A head that PEFT has wrapped, and given no rows of its own, shares the embedding's.
static void share_rows(struct replacements *replacements) {
    if (replacements->head_rows.values || !replacements->head ||
        !strstr(replacements->head->name, TOKEN_ADAPTER))
        return;
    replacements->head_rows = replacements->embedding_rows;
    json_incref(replacements->head_rows.tokens);
}

bool replacements_claim(struct replacements *replacements, struct tensor_index *index,
                        const char *folder, const struct model_shape *shape, struct error *error) {
    char *path = path_join(folder, "adapter_config.json");
    json_t *config = settings_read(path, error);
    free(path);
    json_t *token_setting = json_object_get(config, "trainable_token_indices");
    struct model_shape untied = *shape;
    untied.head = HEAD_LOGITS;
    untied.tied = false;
    bool ok = config != NULL;
    for (int32_t unit = 0; ok && unit < shape->layers + 2; unit++) {
        struct slices slices = slices_of_unit(&untied, NULL, unit);
        for (size_t i = 0; ok && i < slices.count; i++)
            ok = claim_slice(replacements, index, token_setting, shape, &slices.items[i], error);
        ARRAY_FREE(&slices);
    }
    share_rows(replacements);
    json_decref(config);
    return ok;
}

void replacements_free(struct replacements *replacements) {
    ARRAY_FREE(&replacements->whole);
    json_decref(replacements->embedding_rows.tokens);
    json_decref(replacements->head_rows.tokens);
}

static bool check_tokens(const struct token_rows *rows, int32_t vocabulary, struct error *error) {
    for (size_t i = 0; i < json_array_size(rows->tokens); i++) {
        const json_t *token = json_array_get(rows->tokens, i);
        if (!json_is_integer(token) || json_integer_value(token) < 0 ||
            json_integer_value(token) >= vocabulary)
            return error_set(error,
                             "item %zu of trainable_token_indices is not one of the model's %d "
                             "tokens",
                             i + 1, vocabulary);
    }
    return true;
}

// As in PEFT, a replacement for only one of two tied matrices leaves the other as the base has it.
static bool keeps_tie(const struct replacements *replacements, bool *tied, struct error *error) {
    const struct token_rows *embedding = &replacements->embedding_rows;
    const struct token_rows *head = &replacements->head_rows;
    if (!stored_equal(replacements->embedding, replacements->head, tied, error))
        return false;
    if (!*tied || !head->values)
        return true;
    *tied = json_equal(embedding->tokens, head->tokens);
    return !*tied || stored_equal(embedding->values, head->values, tied, error);
}

bool replacements_adjust_shape(const struct replacements *replacements, struct model_shape *shape,
                               struct error *error) {
    const struct stored_tensor *embedding = replacements->embedding;
    if (embedding && embedding->dimensions == 2) {
        if (embedding->sizes[0] < 1 || embedding->sizes[0] > MAX_VOCABULARY)
            return error_set(error, "%s has %lld rows, and Baton takes 1 to %d", embedding->name,
                             (long long)embedding->sizes[0], MAX_VOCABULARY);
        shape->vocabulary = (int32_t)embedding->sizes[0];
    }
    return check_tokens(&replacements->embedding_rows, shape->vocabulary, error) &&
           check_tokens(&replacements->head_rows, shape->vocabulary, error) &&
           (!shape->tied || shape->head != HEAD_LOGITS ||
            keeps_tie(replacements, &shape->tied, error));
}

const struct stored_tensor *replacements_find(const struct replacements *replacements,
                                              const struct slice *slice) {
    for (size_t i = 0; i < replacements->whole.count; i++)
        if (strcmp(replacements->whole.items[i].name, slice->name) == 0)
            return replacements->whole.items[i].tensor;
    return NULL;
}

bool replacements_place_rows(const struct replacements *replacements, const struct slice *slice,
                             enum dtype dtype, char *values, struct error *error) {
    const struct token_rows *rows = &replacements->embedding_rows;
    if (strcmp(slice->name, LOGITS_HEAD_NAME) == 0)
        rows = &replacements->head_rows;
    else if (slice->tensor != TENSOR_TOKENS)
        return true;
    const struct stored_tensor *tensor = rows->values;
    if (!tensor)
        return true;
    int64_t bytes = slice->columns * dtype_bytes(tensor->dtype);
    char *row = NEW(char, bytes);
    bool ok = check_tokens(rows, slice->rows, error);
    for (int64_t i = 0; ok && i < tensor->sizes[0]; i++) {
        int64_t token = json_integer_value(json_array_get(rows->tokens, i));
        ok = stored_tensor_read(tensor, i * bytes, bytes, row, error);
        dtype_convert(values + token * slice->stride * dtype_bytes(dtype), dtype, row,
                      tensor->dtype, slice->columns);
    }
    free(row);
    return ok || error_context(error, "%s", tensor->file->path);
}
