// A comparison of runs, for people.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

// Two tables, with a column for each run.
void comparison_view(struct buffer *page, json_t *comparison);

// The same tables as a web page, with the runs' curves overlaid.
bool comparison_write_page(const char *path, json_t *comparison, struct error *error);
