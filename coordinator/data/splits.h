// Which of a repository's files make up a split, by the rules of the `datasets` library.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

#define SPLITS_HINT "data.split and data.eval_split may be: %s; data.slice takes a share of one"

// `card` is the YAML at the top of its README.md, or NULL, and `files` lists all its paths.
// `config` is NULL for the default one. Returns a new list of at least one path, in the order of
// reading.
json_t *split_find_files(const json_t *card, const json_t *files, const char *config,
                         const char *split, struct error *error);
