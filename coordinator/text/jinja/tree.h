// A parsed template.
#pragma once

#include "coordinator/text/jinja/lexer.h"
#include "coordinator/text/jinja/operators.h"

enum { JINJA_MAX_ARGUMENTS = 32 };

// Each comment lists the children; one in brackets may be NULL.
enum node_kind {
    NODE_CONSTANT,
    NODE_NAME,
    NODE_LIST,        // items
    NODE_MAPPING,     // key, value, key, value...
    NODE_ATTRIBUTE,   // owner
    NODE_ITEM,        // owner, key
    NODE_SLICE,       // owner, [start], [stop], [step]
    NODE_CALL,        // [never there], arguments
    NODE_METHOD,      // owner, arguments
    NODE_FILTER,      // subject, arguments
    NODE_TEST,        // subject, arguments
    NODE_KEYWORD,     // the value of a named argument
    NODE_KEYWORDS,    // the mapping after ** among arguments
    NODE_NOT,         // operand
    NODE_AND,         // left, right
    NODE_OR,          // left, right
    NODE_OPERATOR,    // left, right
    NODE_CONDITIONAL, // condition, value, [otherwise]
    NODE_CAPTURE,     // body, whose output is the value

    NODE_BODY,       // statements
    NODE_PRINT,      // value
    NODE_IF,         // condition, body, condition, body...; the last condition may be NULL
    NODE_FOR,        // target, items, [condition], body, [otherwise]
    NODE_SET,        // target, value; a target is a name, a list of targets, or an attribute
    NODE_MACRO,      // body, then each parameter: a name, or a keyword with its default
    NODE_GENERATION, // body
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    int line;
    const char *name;
    json_t *constant;
    enum operation operation;
    ARRAY(struct node *) children;
};

struct jinja_template {
    struct lexemes lexemes; // owns the names and constants
    ARRAY(struct node *) nodes;
    const struct node *body;
};
