// Makes values within a rendering's limits, and looks inside them.
#include "coordinator/text/jinja/value.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/number.h"
#include "coordinator/text/utf8.h"

#define KIND_KEY "\xff"

// Roughly what jansson allocates.
enum { VALUE_BYTES = 128, ENTRY_BYTES = 16 };

void rendering_start(struct rendering *rendering, time_t now, struct error *error) {
    *rendering = (struct rendering){.missing = "a value", .now = now, .line = 1, .error = error};
    rendering->undefined = value_new_object(rendering, KIND_UNDEFINED);
}

bool rendering_end(struct rendering *rendering) {
    // Emptying the containers first breaks cycles, and keeps jansson from recursing down a chain.
    for (size_t index = 0; index < rendering->values.count; index++) {
        json_array_clear(rendering->values.items[index]);
        json_object_clear(rendering->values.items[index]);
    }
    for (size_t index = 0; index < rendering->values.count; index++)
        json_decref(rendering->values.items[index]);
    ARRAY_FREE(&rendering->values);
    return !rendering->failed;
}

json_t *rendering_fail(struct rendering *rendering, const char *format, ...) {
    if (!rendering->failed) {
        char cause[sizeof rendering->error->message];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        error_set(rendering->error, "line %d: %s", rendering->line, cause);
    }
    rendering->failed = true;
    return rendering->undefined;
}

bool rendering_spend(struct rendering *rendering, size_t bytes) {
    rendering->bytes += (int64_t)bytes;
    if (++rendering->steps > JINJA_MAX_STEPS)
        rendering_fail(rendering, "the template takes more than %d steps", JINJA_MAX_STEPS);
    if (rendering->bytes > JINJA_MAX_BYTES)
        rendering_fail(rendering, "the template handles more than %d bytes", JINJA_MAX_BYTES);
    return !rendering->failed;
}

void rendering_write(struct rendering *rendering, struct buffer *buffer, const char *data,
                     size_t bytes) {
    buffer_append(buffer, data, rendering_spend(rendering, bytes) ? bytes : 0);
}

enum kind value_kind(const json_t *value) {
    static const enum kind kinds[] = {
        [JSON_OBJECT] = KIND_MAPPING,  [JSON_ARRAY] = KIND_LIST, [JSON_STRING] = KIND_STRING,
        [JSON_INTEGER] = KIND_INTEGER, [JSON_REAL] = KIND_FLOAT, [JSON_TRUE] = KIND_BOOLEAN,
        [JSON_FALSE] = KIND_BOOLEAN,   [JSON_NULL] = KIND_NONE,
    };
    const json_t *kind = json_object_get(value, KIND_KEY);
    return kind ? (enum kind)json_integer_value(kind) : kinds[json_typeof(value)];
}

json_t *value_refuse(struct rendering *rendering, const char *action, const json_t *value) {
    static const char *const names[] = {
        "none",      "a boolean",          "an integer",  "a float", "a string",         "a list",
        "a mapping", "an undefined value", "a namespace", "a loop",  "a macro or method"};
    if (value == rendering->undefined)
        return rendering_fail(rendering, "cannot %s %s, which is undefined", action,
                              rendering->missing);
    return rendering_fail(rendering, "cannot %s %s", action,
                          names[__builtin_ctz(value_kind(value))]);
}

bool text_is_space(int32_t character) {
    return (character >= 0x1c && character <= 0x1f) || utf8_is_space(character);
}

// Whether the character in [start, end) is one to strip.
static bool strips(const char *start, const char *end, const struct text *characters) {
    return characters ? memmem(characters->data, characters->bytes, start, end - start) != NULL
                      : text_is_space(utf8_next(start, &(size_t){0}));
}

struct text text_strip(struct text text, const struct text *characters, enum strip_sides sides) {
    size_t start = 0, end = text.bytes;
    for (size_t next = start; (sides & STRIP_LEFT) && start < end; start = next) {
        utf8_next(text.data, &next);
        if (!strips(text.data + start, text.data + next, characters))
            break;
    }
    for (size_t next = end; (sides & STRIP_RIGHT) && start < end; end = next) {
        utf8_previous(text.data, &next);
        if (!strips(text.data + next, text.data + end, characters))
            break;
    }
    return (struct text){text.data + start, end - start};
}

json_t *value_own(struct rendering *rendering, json_t *value) {
    INVARIANT(value);
    rendering_spend(rendering, VALUE_BYTES + json_string_length(value));
    ARRAY_PUSH(&rendering->values, value);
    return value;
}

json_t *value_from_integer(struct rendering *rendering, json_int_t integer) {
    return value_own(rendering, json_integer(integer));
}

json_t *value_from_float(struct rendering *rendering, double number) {
    return isfinite(number)
               ? value_own(rendering, json_real(number))
               : rendering_fail(rendering, "a number that is not finite is not supported");
}

json_t *value_from_text(struct rendering *rendering, struct text text) {
    return value_own(rendering, json_stringn_nocheck(text.data ? text.data : "",
                                                     rendering->failed ? 0 : text.bytes));
}

json_t *value_from_buffer(struct rendering *rendering, struct buffer *buffer) {
    json_t *value = value_from_text(rendering, (struct text){buffer->data, buffer->bytes});
    buffer_free(buffer);
    return value;
}

json_t *value_new_list(struct rendering *rendering) {
    return value_own(rendering, json_array());
}

json_t *value_new_object(struct rendering *rendering, enum kind kind) {
    json_t *object = value_own(rendering, json_object());
    rendering_spend(rendering, VALUE_BYTES);
    if (kind != KIND_MAPPING)
        json_object_set_new_nocheck(object, KIND_KEY, json_integer(kind));
    return object;
}

void value_append(struct rendering *rendering, json_t *list, json_t *item) {
    rendering_spend(rendering, ENTRY_BYTES);
    json_array_append(list, item);
}

void value_put(struct rendering *rendering, json_t *object, const char *key, json_t *item) {
    rendering_spend(rendering, VALUE_BYTES + strlen(key));
    if (json_object_set_nocheck(object, key, item) != 0)
        rendering_fail(rendering, "a namespace cannot hold itself");
}

json_int_t value_integer(struct rendering *rendering, const json_t *value) {
    if (!(value_kind(value) & KIND_WHOLE))
        value_refuse(rendering, "count or index with", value);
    return json_is_true(value) ? 1 : json_integer_value(value);
}

double value_number(struct rendering *rendering, const json_t *value) {
    if (!(value_kind(value) & KIND_NUMBER))
        value_refuse(rendering, "calculate with", value);
    return json_is_true(value) ? 1 : json_number_value(value);
}

struct text value_text(struct rendering *rendering, const json_t *value) {
    if (!json_is_string(value))
        value_refuse(rendering, "use as a string", value);
    if (!rendering_spend(rendering, json_string_length(value)))
        return (struct text){"", 0};
    return (struct text){json_string_value(value), json_string_length(value)};
}

bool value_is_true(const json_t *value) {
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) > 0 ||
           json_array_size(value) > 0 ||
           (json_object_size(value) > 0 && value_kind(value) != KIND_UNDEFINED);
}

json_t *value_items(struct rendering *rendering, json_t *value) {
    enum kind kind = value_kind(value);
    if (kind == KIND_LIST)
        return value;
    json_t *items = value_new_list(rendering);
    if (kind == KIND_STRING) {
        struct text text = value_text(rendering, value);
        for (size_t start = 0, end = 0; start < text.bytes && !rendering->failed; start = end) {
            utf8_next(text.data, &end);
            value_append(rendering, items,
                         value_from_text(rendering, (struct text){text.data + start, end - start}));
        }
    } else if (kind == KIND_MAPPING) {
        const char *key;
        json_t *item;
        json_object_foreach(value, key, item) value_append(
            rendering, items, value_from_text(rendering, (struct text){key, strlen(key)}));
    } else if (kind != KIND_UNDEFINED) {
        value_refuse(rendering, "loop over", value);
    }
    return items;
}

static json_t *loop_attribute(struct rendering *rendering, json_t *loop, const char *name) {
    json_t *items = json_object_get(loop, "items");
    json_int_t index = json_integer_value(json_object_get(loop, "index0"));
    json_int_t length = (json_int_t)json_array_size(items);
    const struct {
        const char *name;
        json_int_t value;
    } counts[] = {
        {"index0", index},
        {"index", index + 1},
        {"revindex0", length - index - 1},
        {"revindex", length - index},
        {"length", length},
        {"depth0", 0},
        {"depth", 1},
    };
    for (size_t count = 0; count < COUNT_OF(counts); count++)
        if (strcmp(name, counts[count].name) == 0)
            return value_from_integer(rendering, counts[count].value);
    return strcmp(name, "first") == 0      ? json_boolean(index == 0)
           : strcmp(name, "last") == 0     ? json_boolean(index == length - 1)
           : strcmp(name, "previtem") == 0 ? json_array_get(items, index - 1)
           : strcmp(name, "nextitem") == 0 ? json_array_get(items, index + 1)
                                           : NULL;
}

// owner.items finds a mapping's method before its entry, and owner["items"] after it.
static json_t *find_member(struct rendering *rendering, json_t *owner, const char *name,
                           bool entry_first) {
    static const char *const methods[] = {"items", "keys", "values", "get", "copy"};
    enum kind kind = value_kind(owner);
    if (kind == KIND_UNDEFINED)
        return value_refuse(rendering, "look inside", owner);
    json_t *member =
        kind == KIND_LOOP ? loop_attribute(rendering, owner, name) : json_object_get(owner, name);
    for (size_t index = 0;
         kind == KIND_MAPPING && !(member && entry_first) && index < COUNT_OF(methods); index++)
        if (strcmp(name, methods[index]) == 0)
            return value_new_object(rendering, KIND_CALLABLE);
    if (!member)
        rendering->missing = name;
    return member ? member : rendering->undefined;
}

json_t *value_attribute(struct rendering *rendering, json_t *owner, const char *name) {
    return find_member(rendering, owner, name, false);
}

// The byte at which a character starts, given that character `from` starts at `at`.
static size_t character_start(struct text text, size_t at, json_int_t from, json_int_t index) {
    for (; from < index; from++)
        utf8_next(text.data, &at);
    for (; from > index; from--)
        utf8_previous(text.data, &at);
    return at;
}

// Takes `count` items or characters, `step` apart.
static json_t *take(struct rendering *rendering, json_t *owner, json_int_t start, json_int_t count,
                    json_int_t step) {
    if (json_is_array(owner)) {
        json_t *list = value_new_list(rendering);
        for (json_int_t index = 0; index < count; index++)
            value_append(rendering, list, json_array_get(owner, start + index * step));
        return list;
    }
    struct text text = {json_string_value(owner), json_string_length(owner)};
    struct buffer taken = {0};
    size_t at = 0;
    for (json_int_t index = 0, previous = 0; index < count; previous = start + index++ * step) {
        size_t end = at = character_start(text, at, previous, start + index * step);
        utf8_next(text.data, &end);
        buffer_append(&taken, text.data + at, end - at);
    }
    return value_from_buffer(rendering, &taken);
}

static json_int_t sequence_length(struct rendering *rendering, json_t *owner) {
    if (!json_is_string(owner))
        return (json_int_t)json_array_size(owner);
    struct text text = value_text(rendering, owner);
    return (json_int_t)utf8_length(text.data, text.bytes);
}

json_t *value_item(struct rendering *rendering, json_t *owner, json_t *key) {
    if (json_is_string(key) && strlen(value_text(rendering, key).data) == json_string_length(key))
        return find_member(rendering, owner, json_string_value(key), true);
    if (owner == rendering->undefined)
        return value_refuse(rendering, "look inside", owner);
    json_int_t length = sequence_length(rendering, owner);
    json_int_t index = value_kind(key) & KIND_WHOLE ? value_integer(rendering, key) : length;
    index += index < 0 ? length : 0;
    if (index >= 0 && index < length)
        return json_is_array(owner) ? json_array_get(owner, index)
                                    : take(rendering, owner, index, 1, 1);
    rendering->missing = "an item";
    return rendering->undefined;
}

json_t *value_slice(struct rendering *rendering, json_t *owner, json_t *const bounds[3]) {
    if (!(value_kind(owner) & (KIND_STRING | KIND_LIST)))
        return value_refuse(rendering, "slice", owner);
    json_int_t length = sequence_length(rendering, owner);
    json_int_t step = json_is_null(bounds[2]) ? 1 : value_integer(rendering, bounds[2]);
    if (step == 0)
        return rendering_fail(rendering, "the step of a slice is zero");
    step = larger(-length - 1, smaller(step, length + 1));
    json_int_t low = step > 0 ? 0 : -1, high = low + length;
    json_int_t ends[2] = {step > 0 ? low : high, step > 0 ? high : low};
    for (int side = 0; side < 2; side++) {
        if (json_is_null(bounds[side]))
            continue;
        json_int_t index = value_integer(rendering, bounds[side]);
        ends[side] = larger(low, smaller(index < 0 ? index + length : index, high));
    }
    json_int_t distance = step > 0 ? ends[1] - ends[0] : ends[0] - ends[1];
    return take(rendering, owner, ends[0], divide_up(larger(distance, 0), llabs(step)), step);
}

json_t *value_reverse(struct rendering *rendering, json_t *owner) {
    json_t *bounds[] = {json_null(), json_null(), value_from_integer(rendering, -1)};
    return value_slice(rendering, owner, bounds);
}
