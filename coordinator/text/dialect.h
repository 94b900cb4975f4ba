// A template's dialect: which of the usual spellings of a message it takes.
//
// Templates disagree. One wants content as a string and prints a list as Python would, another
// loops over the parts; one wants a call's arguments as an object, another as JSON text. The
// dialect is learnt once, by rendering short conversations, and each message is then respelled for
// it. A spelling that the template takes is never changed, so those rows render as in transformers.
#pragma once

#include "coordinator/text/jinja/template.h"
#include "coordinator/text/message.h"

// The ways to write a value, one bit each. Of those that a template takes, the lowest is preferred.
enum form {
    FORM_STRING = 1 << 0,
    FORM_PARTS = 1 << 1,    // a list of {"type": "text", "text"}
    FORM_ONE_PART = 1 << 2, // such a list, of which only the first is read
    FORM_DATA = 1 << 3,     // any other JSON: a tool's result, or a call's arguments
    FORM_NULL = 1 << 4,
    FORM_ABSENT = 1 << 5,
};

enum reasoning_form {
    REASONING_NONE,
    REASONING_FIELD,  // "reasoning_content", "thinking" or "reasoning"
    REASONING_PART,   // {"type": "thinking", "thinking"} in the content
    REASONING_INLINE, // between think tags in the content
};

// A set of forms is empty where the template takes none; the message then stays as it is.
struct dialect {
    unsigned content[MESSAGE_ROLES]; // by role
    unsigned no_text;                // the content of a message that only has calls
    unsigned arguments;
    bool flat_calls; // {"name", "arguments"} only, and not within "function"
    bool has_tools;  // it writes their schemas
    bool flat_tools; // those that are not within "function" too
    enum reasoning_form reasoning;
    bool has_think_tags;  // the template knows them
    bool parses_thoughts; // and writes them itself, in place of the content's own
};

// `variables` are the tokenizer's. A template `with_tools` is never rendered without them.
struct dialect dialect_learn(const struct jinja_template *template, const char *source,
                             bool with_tools, json_t *variables);

// Each returns a new reference. The message has a role; the variables may be NULL.
json_t *dialect_spell(const struct dialect *dialect, const json_t *given);
json_t *dialect_spell_variables(const struct dialect *dialect, const json_t *given);
