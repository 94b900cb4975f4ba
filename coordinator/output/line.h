// Reads the figures in a line of metrics.jsonl or eval.jsonl.
#pragma once

#include <jansson.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

// NaN where the line has no such number, so that every comparison with it is false.
static inline double line_number(const json_t *line, const char *key) {
    const json_t *value = json_object_get(line, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static inline int64_t line_step(const json_t *line) {
    return json_integer_value(json_object_get(line, "step"));
}

// The name of an evaluation's set, or NULL.
static inline const char *line_set(const json_t *line) {
    return json_string_value(json_object_get(line, "set"));
}

bool line_is_of_set(const json_t *line, const char *set); // which may be NULL

// Visits every number but the step. One within an object is named "OBJECT/KEY". Before each name
// come `prefix`, and "SET/" if the line has a set.
void line_visit(json_t *line, const char *prefix,
                void (*visit)(void *context, const char *name, double value), void *context);

// The same for programs that group figures by the start of their names: one with no slash is
// "train/KEY".
void line_visit_tags(json_t *line, const char *prefix,
                     void (*visit)(void *context, const char *name, double value), void *context);
