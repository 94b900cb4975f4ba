// The names of tokens, by id and by name.
#include "coordinator/text/vocabulary.h"

#include <string.h>
#include <xxhash.h>

void vocabulary_reserve(struct vocabulary *vocabulary, size_t count) {
    vocabulary->slot_count = 16;
    while (vocabulary->slot_count < 2 * count)
        vocabulary->slot_count *= 2;
    vocabulary->slots = NEW(int32_t, vocabulary->slot_count);
}

// The slot that holds the name, or the empty one where it belongs.
static int32_t *find_slot(const struct vocabulary *vocabulary, const char *name, size_t bytes) {
    for (size_t index = XXH3_64bits(name, bytes);; index++) {
        int32_t *slot = &vocabulary->slots[index & (vocabulary->slot_count - 1)];
        if (*slot == 0 || (vocabulary->tokens.items[*slot - 1].name_bytes == bytes &&
                           memcmp(vocabulary_name(vocabulary, *slot - 1), name, bytes) == 0))
            return slot;
    }
}

bool vocabulary_add(struct vocabulary *vocabulary, const char *name, const json_t *id,
                    bool in_model, struct error *error) {
    size_t bytes = strlen(name), index = json_integer_value(id);
    if (!json_is_integer(id) || index >= TOKENIZER_MAX_TOKENS)
        return error_set(error, "the id of the token \"%.80s\" is not a whole number from 0 to %d",
                         name, TOKENIZER_MAX_TOKENS - 1);
    if (bytes == 0 || bytes > VOCABULARY_MAX_NAME_BYTES)
        return error_set(error, "token %zu has %zu bytes, and a token must have from 1 to %d",
                         index, bytes, VOCABULARY_MAX_NAME_BYTES);
    while (vocabulary->tokens.count <= index)
        ARRAY_PUSH(&vocabulary->tokens, (struct token){0});
    if (vocabulary->tokens.items[index].name_bytes)
        return error_set(error, "the tokens \"%.80s\" and \"%.80s\" both have the id %zu",
                         vocabulary_name(vocabulary, (int32_t)index), name, index);
    vocabulary->tokens.items[index] = (struct token){.name = vocabulary->names.bytes,
                                                     .name_bytes = bytes,
                                                     .shown = vocabulary->names.bytes,
                                                     .shown_bytes = bytes,
                                                     .in_model = in_model};
    buffer_append(&vocabulary->names, name, bytes + 1);
    *find_slot(vocabulary, name, bytes) = (int32_t)index + 1;
    return true;
}

void vocabulary_show_as(struct vocabulary *vocabulary, int32_t id, const char *text, size_t bytes) {
    vocabulary->tokens.items[id].shown = vocabulary->names.bytes;
    vocabulary->tokens.items[id].shown_bytes = bytes;
    buffer_append(&vocabulary->names, text, bytes + 1);
}

int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *name, size_t bytes) {
    return *find_slot(vocabulary, name, bytes) - 1;
}

int32_t vocabulary_find_in_model(const struct vocabulary *vocabulary, const char *name,
                                 size_t bytes) {
    int32_t id = vocabulary_find(vocabulary, name, bytes);
    return id != TOKEN_NONE && vocabulary->tokens.items[id].in_model ? id : TOKEN_NONE;
}

void vocabulary_free(struct vocabulary *vocabulary) {
    buffer_free(&vocabulary->names);
    ARRAY_FREE(&vocabulary->tokens);
    free(vocabulary->slots);
}

// Runs of bytes and the characters that spell them: Latin-1 where it prints, from U+0100 elsewhere.
static const struct {
    int32_t byte, character, count;
} alphabet[] = {
    {0x21, 0x21, 94}, {0x00, 0x100, 33}, {0x7f, 0x121, 34},
    {0xa1, 0xa1, 12}, {0xad, 0x143, 1},  {0xae, 0xae, 82},
};

int32_t vocabulary_byte_character(uint8_t byte) {
    size_t run = 0;
    while (byte < alphabet[run].byte || byte >= alphabet[run].byte + alphabet[run].count)
        run++;
    return alphabet[run].character + byte - alphabet[run].byte;
}

int32_t vocabulary_character_byte(int32_t character) {
    for (size_t run = 0; run < COUNT_OF(alphabet); run++) {
        int32_t index = character - alphabet[run].character;
        if (index >= 0 && index < alphabet[run].count)
            return alphabet[run].byte + index;
    }
    return -1;
}
