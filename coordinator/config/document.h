// A configuration while it is still JSON: parsed, edited by dotted key, and merged.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

#define DOCUMENT_LIMIT_BYTES (1 << 20)

// Parses a file that holds an object, as JSON or by its extension as YAML, naming the slips that
// people make by hand. For YAML it sets `*lines`, unless that is NULL: see yaml_file.h.
json_t *document_read(const char *path, json_t **lines, struct error *error);

// `text` as JSON, or else as a string. NULL if it is not UTF-8.
json_t *document_value(const char *text);

// The value at a dotted key, or NULL if there is none or it is null.
json_t *document_get(const json_t *document, const char *key);

// The key with each item's name replaced by its index. The caller frees it.
char *document_indexed_key(const json_t *document, const char *key);

// Sets a dotted key, making the objects on the way. In a list, a part of the key is an index, which
// may be one past the end, or an item's "name".
bool document_set(json_t *document, const char *key, json_t *value, struct error *error);

// A new document: `base` with a pipeline job's keys over it. Both share their strings, numbers and
// lists with it, and neither their objects.
json_t *document_override(json_t *base, json_t *job);

// A value as the user would write it, cut to fit a message.
struct excerpt {
    char text[160];
};
struct excerpt document_excerpt(const json_t *value);

// Whether two values are the same once written to a file, where 1 is 1.0.
bool document_same(const json_t *a, const json_t *b);

bool document_is_word(const json_t *value, const char *word); // letter case aside
