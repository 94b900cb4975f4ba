// Reads what a reward answered.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

// Any JSON value, with NaN and Infinity as null; NULL if the text is none.
json_t *reply_parse(const struct buffer *text);

// What is inside any lists of one item.
const json_t *reply_unwrap(const json_t *json);

// A number, true or false, or null, which gives NaN.
bool reply_number(const json_t *json, double *value);

// A line that a program has printed: a number, null or {"reward": NUMBER, ...}. `extras` becomes a
// new object of the other members, or NULL.
bool reply_read_reward(const struct buffer *line, double *value, json_t **extras);

// Sets "`what`: " and the start of the text, made safe for a terminal.
bool reply_quote(const char *what, const struct buffer *text, struct error *error);
