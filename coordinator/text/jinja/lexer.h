// Cuts a template into lexemes, and settles what white space its text keeps.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

enum lexeme_kind {
    LEXEME_TEXT,
    LEXEME_WORD, // a name or a keyword
    LEXEME_STRING,
    LEXEME_NUMBER,
    LEXEME_SYMBOL, // an operator, a bracket, or one of {{ }} {% %}
    LEXEME_END,
};

struct lexeme {
    enum lexeme_kind kind;
    int line;
    json_t *value; // a string, except for a number
};

// Empty when zeroed.
struct lexemes {
    ARRAY(struct lexeme) list; // ends with LEXEME_END
};

bool lexemes_read(struct lexemes *lexemes, const char *source, struct error *error);
void lexemes_free(struct lexemes *lexemes);
