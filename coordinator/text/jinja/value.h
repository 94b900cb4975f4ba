// The values of a template, which behave as Python's do, and the rendering that owns them.
//
// Every value lives until its rendering ends, so all pointers here are borrowed. A failure is
// recorded once in the rendering; functions then go on returning harmless values, and loops stop.
#pragma once

#include "coordinator/text/jinja/template.h"

struct rendering {
    ARRAY(json_t *) values;
    json_t *undefined;
    const char *missing; // the name that was last found undefined
    int64_t steps, bytes;
    time_t now;
    int line;
    bool failed;
    struct error *error;
};

void rendering_start(struct rendering *rendering, time_t now, struct error *error);
bool rendering_end(struct rendering *rendering); // whether it succeeded
json_t *rendering_fail(struct rendering *rendering, const char *format, ...) PRINTF_LIKE(2);
// Counts one step that touches so many bytes. False after any failure.
bool rendering_spend(struct rendering *rendering, size_t bytes);
void rendering_write(struct rendering *rendering, struct buffer *buffer, const char *data,
                     size_t bytes);

// One bit each. The last four are JSON objects with a key that no text can spell.
enum kind {
    KIND_NONE = 1 << 0,
    KIND_BOOLEAN = 1 << 1,
    KIND_INTEGER = 1 << 2,
    KIND_FLOAT = 1 << 3,
    KIND_STRING = 1 << 4,
    KIND_LIST = 1 << 5,
    KIND_MAPPING = 1 << 6,
    KIND_UNDEFINED = 1 << 7,
    KIND_NAMESPACE = 1 << 8,
    KIND_LOOP = 1 << 9, // has "items" and "index0"
    KIND_CALLABLE = 1 << 10,

    KIND_WHOLE = KIND_BOOLEAN | KIND_INTEGER,
    KIND_NUMBER = KIND_WHOLE | KIND_FLOAT,
    KIND_SEQUENCE = KIND_STRING | KIND_LIST | KIND_MAPPING | KIND_UNDEFINED,
};

enum kind value_kind(const json_t *value);
// Fails with "cannot ACTION a list".
json_t *value_refuse(struct rendering *rendering, const char *action, const json_t *value);

struct text {
    const char *data;
    size_t bytes;
};

enum strip_sides { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 };

// Strips Python's white space when `characters` is NULL.
struct text text_strip(struct text text, const struct text *characters, enum strip_sides sides);
bool text_is_space(int32_t character);

json_t *value_own(struct rendering *rendering, json_t *value); // takes the reference
json_t *value_from_integer(struct rendering *rendering, json_int_t integer);
json_t *value_from_float(struct rendering *rendering, double number);
json_t *value_from_text(struct rendering *rendering, struct text text);
json_t *value_from_buffer(struct rendering *rendering, struct buffer *buffer); // and frees it
json_t *value_new_list(struct rendering *rendering);
json_t *value_new_object(struct rendering *rendering, enum kind kind);
void value_append(struct rendering *rendering, json_t *list, json_t *item);
void value_put(struct rendering *rendering, json_t *object, const char *key, json_t *item);

// These three fail for a value of another kind.
json_int_t value_integer(struct rendering *rendering, const json_t *value);
double value_number(struct rendering *rendering, const json_t *value);
struct text value_text(struct rendering *rendering, const json_t *value);

bool value_is_true(const json_t *value);
json_t *value_items(struct rendering *rendering, json_t *value); // the list that a loop goes over
json_t *value_attribute(struct rendering *rendering, json_t *owner, const char *name); // owner.name
json_t *value_item(struct rendering *rendering, json_t *owner, json_t *key);           // owner[key]
// `bounds` are the start, stop and step, each of which may be none.
json_t *value_slice(struct rendering *rendering, json_t *owner, json_t *const bounds[3]);
json_t *value_reverse(struct rendering *rendering, json_t *owner); // owner[::-1]
