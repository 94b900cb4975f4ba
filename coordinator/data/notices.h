// Warnings about rows: what a row says that the job does not use.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/base/error.h"

// A row's notices are the keys of an object, which is NULL until it has one. A text never quotes
// the row, so that a data set has few of them, however many rows it has.
void notices_add(json_t **notices, const char *format, ...) PRINTF_LIKE(2);

// Counts a row's notices in the object `tally`, which keeps the first place of each.
void notices_count(json_t *tally, json_t *notices, const char *path, int64_t place);

// Appends a line to the array `lines` for each notice in the tally of the data set `key`.
void notices_describe(json_t *tally, const char *key, json_t *lines);
