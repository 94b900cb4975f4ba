// Opens and identifies a tokenizer.
#include "coordinator/text/tokenizer.h"

#include <string.h>
#include <xxhash.h>

#include "coordinator/text/parts.h"

static void digest_bytes(struct tokenizer *tokenizer, const void *data, size_t bytes) {
    tokenizer->digest = XXH3_64bits_withSeed(data, bytes, tokenizer->digest);
}

static void digest_text(struct tokenizer *tokenizer, const char *text) {
    digest_bytes(tokenizer, text, text ? strlen(text) : 0);
}

static void digest_model(struct tokenizer *tokenizer) {
    const struct vocabulary *vocabulary = &tokenizer->vocabulary;
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++)
        digest_bytes(tokenizer, vocabulary_name(vocabulary, id),
                     vocabulary->tokens.items[id].name_bytes);
    const struct bpe *bpe = &tokenizer->bpe;
    int32_t options[] = {bpe->options.unknown, bpe->options.byte_level, bpe->options.fuse_unknown,
                         bpe->options.ignore_merges};
    digest_bytes(tokenizer, options, sizeof options);
    digest_bytes(tokenizer, bpe->options.byte_tokens, sizeof bpe->options.byte_tokens);
    digest_bytes(tokenizer, bpe->merges.items, bpe->merges.count * sizeof(struct merge));
    const struct pipeline *pipeline = &tokenizer->pipeline;
    for (size_t index = 0; index < pipeline->steps.count; index++) {
        const struct step *step = &pipeline->steps.items[index];
        int32_t rules[] = {step->kind,    step->prepend, step->split,
                           step->literal, step->invert,  index < pipeline->normalizer_steps};
        digest_bytes(tokenizer, rules, sizeof rules);
        digest_text(tokenizer, step->text);
        digest_text(tokenizer, step->replacement);
    }
    digest_bytes(tokenizer, pipeline->before.items, pipeline->before.count * sizeof(int32_t));
    digest_bytes(tokenizer, pipeline->after.items, pipeline->after.count * sizeof(int32_t));
}

static bool load_added_token(struct tokenizer *tokenizer, const json_t *entry,
                             struct error *error) {
    const char *content = json_string_value(json_object_get(entry, "content"));
    if (json_is_true(json_object_get(entry, "single_word")))
        return error_set(error, "the added token \"%.80s\": single_word is not supported", content);
    if (tokenizer_find(tokenizer, content) == TOKEN_NONE &&
        !vocabulary_add(&tokenizer->vocabulary, content, json_object_get(entry, "id"), false,
                        error))
        return false;
    struct added_token token = {tokenizer_find(tokenizer, content),
                                json_is_true(json_object_get(entry, "lstrip")),
                                json_is_true(json_object_get(entry, "rstrip"))};
    tokenizer->vocabulary.tokens.items[token.id].special =
        json_is_true(json_object_get(entry, "special"));

    bool normalized = json_is_true(json_object_get(entry, "normalized"));
    size_t steps = normalized ? tokenizer->pipeline.normalizer_steps : 0;
    struct rewrite rewrites[PIPELINE_MAX_STEPS] = {0};
    struct piece piece = {.text = content, .bytes = strlen(content)};
    for (size_t step = 0; step < steps; step++)
        piece = step_rewrite(&tokenizer->pipeline.steps.items[step], piece, &rewrites[step]);
    added_insert(normalized ? &tokenizer->added_normalized : &tokenizer->added_raw, piece.text,
                 piece.bytes, token);
    vocabulary_show_as(&tokenizer->vocabulary, token.id, piece.text, piece.bytes);
    for (size_t step = 0; step < steps; step++)
        rewrite_free(&rewrites[step]);

    // A sum, since the order of the added tokens means nothing.
    int32_t traits[] = {token.id, token.strip_left, token.strip_right, steps > 0};
    tokenizer->digest += XXH3_64bits(traits, sizeof traits);
    return true;
}

static bool load_vocabulary(struct tokenizer *tokenizer, const json_t *model, struct error *error) {
    const char *type = json_string_value(json_object_get(model, "type"));
    if (type && strcmp(type, "BPE") != 0)
        return error_set(error, "the model %s is not supported, only BPE", type);
    json_t *ids = json_object_get(model, "vocab"), *id;
    const json_t *added = json_object_get(tokenizer->files.description, "added_tokens");
    if (json_object_size(ids) == 0)
        return error_set(error, "the vocabulary must be an object of tokens and their ids");
    vocabulary_reserve(&tokenizer->vocabulary, json_object_size(ids) + json_array_size(added));
    const char *name;
    json_object_foreach(ids, name, id) {
        if (!vocabulary_add(&tokenizer->vocabulary, name, id, true, error))
            return false;
    }
    return true;
}

static bool check_ends(const struct tokenizer *tokenizer, const int32_t *ids, size_t count,
                       struct error *error) {
    for (size_t index = 0; index < count; index++)
        if (ids[index] >= tokenizer_size(tokenizer))
            return error_set(error, "the post_processor adds the id %d, which no token has",
                             ids[index]);
    return true;
}

static bool load(struct tokenizer *tokenizer, struct error *error) {
    struct pipeline *pipeline = &tokenizer->pipeline;
    const json_t *description = tokenizer->files.description;
    json_t *model = json_object_get(description, "model");
    bool ok = load_vocabulary(tokenizer, model, error) &&
              pipeline_load(pipeline, description, error) &&
              bpe_load(&tokenizer->bpe, model, &tokenizer->vocabulary, pipeline->byte_level, error);
    const json_t *added = json_object_get(description, "added_tokens");
    for (size_t index = 0; ok && index < json_array_size(added); index++)
        ok = load_added_token(tokenizer, json_array_get(added, index), error);
    if (!ok || !check_ends(tokenizer, pipeline->before.items, pipeline->before.count, error) ||
        !check_ends(tokenizer, pipeline->after.items, pipeline->after.count, error))
        return error_context(error, "%s", tokenizer->files.origin);
    digest_model(tokenizer);
    json_object_del(model, "vocab");
    json_object_del(model, "merges");
    return true;
}

struct tokenizer *tokenizer_open(const char *folder, const struct tokenizer_overrides *overrides,
                                 struct error *error) {
    struct tokenizer *tokenizer = NEW(struct tokenizer, 1);
    const struct tokenizer_overrides none = {0};
    if (tokenizer_files_read(&tokenizer->files, folder, overrides ? overrides : &none, error) &&
        load(tokenizer, error) && chat_load(&tokenizer->chat, &tokenizer->files, error))
        return tokenizer;
    tokenizer_close(tokenizer);
    return NULL;
}

void tokenizer_close(struct tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    chat_free(&tokenizer->chat);
    ARRAY_FREE(&tokenizer->added_raw.nodes);
    ARRAY_FREE(&tokenizer->added_normalized.nodes);
    pipeline_free(&tokenizer->pipeline);
    bpe_free(&tokenizer->bpe);
    vocabulary_free(&tokenizer->vocabulary);
    tokenizer_files_free(&tokenizer->files);
    free(tokenizer);
}

int32_t tokenizer_size(const struct tokenizer *tokenizer) {
    return (int32_t)tokenizer->vocabulary.tokens.count;
}

static int32_t token_of_role(const struct tokenizer *tokenizer, const char *role) {
    const char *name = json_string_value(json_object_get(tokenizer->files.roles, role));
    return name ? tokenizer_find(tokenizer, name) : TOKEN_NONE;
}

int32_t tokenizer_start_token(const struct tokenizer *tokenizer) {
    return token_of_role(tokenizer, "bos_token");
}

int32_t tokenizer_end_token(const struct tokenizer *tokenizer) {
    return token_of_role(tokenizer, "eos_token");
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t token) {
    return tokenizer->vocabulary.tokens.items[token].special;
}

int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *name) {
    return vocabulary_find(&tokenizer->vocabulary, name, strlen(name));
}

const char *tokenizer_name(const struct tokenizer *tokenizer, int32_t token) {
    const struct vocabulary *vocabulary = &tokenizer->vocabulary;
    bool exists = token < tokenizer_size(tokenizer) && vocabulary->tokens.items[token].name_bytes;
    return exists ? vocabulary_name(vocabulary, token) : "";
}

uint64_t tokenizer_digest(const struct tokenizer *tokenizer) {
    return tokenizer->digest;
}
