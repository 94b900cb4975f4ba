// Finds where a template writes each piece of a conversation, in one further rendering.
//
// A numbered mark goes into each text, each reasoning and each call's name. A piece whose mark does
// not come out was left out by the template. The marks that do come out, once taken out again, give
// the pieces' places in the true rendering.
#pragma once

#include "coordinator/text/parts.h"

#define NOWHERE SIZE_MAX

enum mark_kind {
    MARK_TEXT,
    MARK_REASONING,
    MARK_CALL,
    MARK_EMPTY, // stands for an assistant's turn with no text, so that it has a place
};

struct mark {
    size_t message;
    enum mark_kind kind;
    const char *text;      // the string that holds the piece, borrowed from the messages
    size_t start, at, end; // in `text`: the piece less white space round it, and the mark
    size_t space;          // bytes of white space before `start`
    size_t after;          // bytes from `end` to the end of `text`
    size_t offset;         // of `text` within an assistant's content, or NOWHERE
    size_t place;          // of `at` in the rendering, or NOWHERE
    size_t rank;           // among the marks that have a place
};

// Empty when zeroed.
struct marks {
    ARRAY(struct mark) all; // by message
    ARRAY(size_t) first;    // each message's first mark in `all`, and then their count
    ARRAY(size_t) by_place; // indexes into `all`
};

// A conversation as its template spells it, and what the template makes of that.
struct rendered {
    const struct tokenizer *tokenizer;
    const struct chat_template *template;
    json_t *messages;
    const json_t *variables;
    struct jinja_output output;
    struct marks marks;
};

// Fills in the output and marks, which are zeroed. Whatever it returns, call rendered_free, which
// also releases the messages.
bool rendered_make(struct rendered *rendered, enum chat_ending ending, struct error *error);
void rendered_free(struct rendered *rendered);

// Renders one turn of the assistant as the answer to a short question. Its marks are message 1's.
bool rendered_make_alone(const struct rendered *whole, size_t message, struct rendered *alone);

struct mark_range {
    const struct mark *first, *end;
};

struct mark_range rendered_marks(const struct rendered *rendered, size_t message);

size_t common_start(const char *a, size_t a_bytes, const char *b, size_t b_bytes);
