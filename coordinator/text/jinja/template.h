// The part of Jinja that chat templates use, as transformers sets it up: trim_blocks,
// lstrip_blocks, loop controls, the generation block, and no changes to lists or mappings.
//
// Values are JSON, so a tuple or a generator is a list, the keys of a mapping are strings, and the
// filter safe gives a plain string. Whatever else Jinja has and this lacks is refused by name: a
// tag when the template is parsed, a filter, test, method or function when it is reached.
#pragma once

#include <jansson.h>
#include <time.h>

#include "common/base/memory.h"

enum {
    JINJA_MAX_SOURCE_BYTES = 1 << 20,
    JINJA_MAX_NESTING = 100,     // of tags and brackets in the source, and of lists in a value
    JINJA_MAX_DEPTH = 500,       // of evaluation, where each operator and macro call counts
    JINJA_MAX_STEPS = 20000000,  // of one rendering
    JINJA_MAX_BYTES = 512 << 20, // that one rendering makes, reads or writes, all told
};

#define JINJA_NAME_CHARACTERS "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

struct jinja_template;

// Errors start with "line N: ".
struct jinja_template *jinja_parse(const char *source, struct error *error);
void jinja_free(struct jinja_template *template); // NULL is fine

// Adds as keys of `names` those that the template looks up: a, a.b and a["c"] give all three.
void jinja_add_names(const struct jinja_template *template, json_t *names);

struct byte_range {
    size_t start, end;
};

// Empty when zeroed.
struct jinja_output {
    struct buffer text;
    ARRAY(struct byte_range) generations; // what each generation block outside a macro wrote
};

// Replaces the contents of `output`. `variables` is an object of valid UTF-8, and is only read;
// `now` is for strftime_now, which applies no time zone to it. Several threads may render one
// template at once.
bool jinja_render(const struct jinja_template *template, json_t *variables, time_t now,
                  struct jinja_output *output, struct error *error);
// The same, but an undefined value may only be tested or given a default, and null is not printed.
bool jinja_render_strict(const struct jinja_template *template, json_t *variables, time_t now,
                         struct jinja_output *output, struct error *error);
void jinja_output_free(struct jinja_output *output);

// Appends the Jinja expression that has this value.
bool jinja_append_literal(struct buffer *source, json_t *value, struct error *error);
// Appends the value as the filter tojson writes it.
bool jinja_append_json(struct buffer *text, json_t *value, struct error *error);
