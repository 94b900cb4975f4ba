// Reads a YAML 1.2 file as the JSON that it stands for, and remembers the line of each key.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

enum { YAML_MAX_DEPTH = 64, YAML_MAX_ALIAS_BYTES = 1 << 20 };

bool yaml_has_extension(const char *path);

// Parses `text`, the contents of `path`. No two places in the result share a value. On success
// `*lines`, unless that is NULL, is for the two functions below, and the caller releases it.
json_t *yaml_parse(const char *path, const struct buffer *text, json_t **lines,
                   struct error *error);

// The line on which a dotted key is written, or 0. `lines` may be NULL.
int yaml_line(const json_t *lines, const char *key);

// Forgets the lines of a key and of all within it, once its value is no longer the file's.
void yaml_forget_lines(json_t *lines, const char *key);
