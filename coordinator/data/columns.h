// A row's columns under the names that the tasks and rewards look for.
#pragma once

#include <jansson.h>

#include "coordinator/text/jinja/template.h"

// An object whose keys are the names that mean something in a file, given data.columns and
// data.prompt_template. Either may be NULL.
json_t *columns_known(const json_t *renames, const struct jinja_template *prompt_template);

// Adds to `row` the columns of `renames`, and the usual spelling of a name in another letter case.
bool columns_rename(json_t *row, const json_t *renames, struct error *error);

// The column, or NULL when it is missing or null.
json_t *columns_get(const json_t *row, const char *name);

// Appends the names of the columns, for a message.
void columns_list(const json_t *row, struct buffer *list);

// Fills in an error for a row that lacks `needed`.
bool columns_missing(const json_t *row, const char *needed, struct error *error);

// As columns_get, in any letter case, and by a dotted path.
json_t *columns_find(const json_t *row, const char *path);

bool columns_has_value(const json_t *value);      // it is not missing, null or empty
json_t *columns_scalar_text(const json_t *value); // a new string that spells a number or a boolean
