// The inside of a response format, for the files that implement response.h.
#pragma once

#include "coordinator/text/pattern.h"
#include "coordinator/text/response.h"

// Where a field's values go.
enum field_use { FIELD_CONTENT, FIELD_REASONING, FIELD_CALLS, FIELD_UNUSED };
enum field_syntax { SYNTAX_TEXT, SYNTAX_JSON, SYNTAX_TAGS };

struct response_field {
    enum field_use use;
    pcre2_code *open, *close; // either may be NULL
    enum field_syntax syntax;
    pcre2_code *tag;    // with SYNTAX_TAGS; it has the groups "key" and "value"
    const json_t *spec; // the field in the template
};

struct response_format {
    json_t *template;
    pcre2_code *anchor; // the reply starts after its last match in the prompt
    ARRAY(struct response_field) fields;
    const struct response_field *implicit; // takes the text outside the others; may be NULL
    struct buffer delimiters;              // the fields' patterns, without backslashes
};

enum { RESPONSE_MAX_GROUPS = 32 }; // of one pattern, with the whole match

// Adds the named groups that took part in a match to `groups`.
void response_read_groups(const pcre2_code *pattern, pcre2_match_data *match, const char *subject,
                          json_t *groups);

// Appends the calls in one region of a field. `groups` are those of its delimiters.
bool response_read_calls(const struct response_field *field, const char *body, size_t bytes,
                         json_t *groups, const json_t *tools, json_t *calls, struct error *error);

// Whether text is read without the white space round it, under these `content_args`.
static inline bool response_strips(const json_t *arguments) {
    return !json_is_false(json_object_get(arguments, "strip"));
}
