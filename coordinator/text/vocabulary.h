// The names of tokens, by id and by name.
#pragma once

#include "coordinator/text/tokenizer.h"

enum { VOCABULARY_MAX_NAME_BYTES = 4096 };

struct token {
    uint32_t name, name_bytes;   // within `names`; no bytes for an id that no token has
    uint32_t shown, shown_bytes; // what it decodes from: its name, normalized if it is matched so
    bool in_model;               // as opposed to only added
    bool special;
};

// Empty when zeroed.
struct vocabulary {
    struct buffer names; // each followed by a NUL
    ARRAY(struct token) tokens;
    int32_t *slots; // open addressing: an id plus one
    size_t slot_count;
};

// Makes room for `count` tokens; called once, before any is added.
void vocabulary_reserve(struct vocabulary *vocabulary, size_t count);
// `id` is a JSON integer that no other token has.
bool vocabulary_add(struct vocabulary *vocabulary, const char *name, const json_t *id,
                    bool in_model, struct error *error);
void vocabulary_show_as(struct vocabulary *vocabulary, int32_t id, const char *text, size_t bytes);
int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *name, size_t bytes);
// As vocabulary_find, but blind to tokens that were only added.
int32_t vocabulary_find_in_model(const struct vocabulary *vocabulary, const char *name,
                                 size_t bytes);
void vocabulary_free(struct vocabulary *vocabulary);

static inline const char *vocabulary_name(const struct vocabulary *vocabulary, int32_t id) {
    return vocabulary->names.data + vocabulary->tokens.items[id].name;
}

// Byte-level vocabularies spell each byte as a printable character.
int32_t vocabulary_byte_character(uint8_t byte);
int32_t vocabulary_character_byte(int32_t character); // -1 when it spells none
