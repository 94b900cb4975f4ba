// Each number in the lines of metrics.jsonl and eval.jsonl as a curve of at most 400 points.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/base/memory.h"

// Empty when zeroed.
struct curves {
    struct curve *items;
    size_t count, capacity;
};

// Curves are named by line_visit, with `prefix`.
void curves_add(struct curves *curves, const char *prefix, json_t *line);
void curves_free(struct curves *curves);

// {NAME: {"steps", "values", "latest"}}, without the curves of what the job does not have.
json_t *curves_to_json(const struct curves *curves);
