// Writes values as Python's str, repr and json.dumps do.
#include "coordinator/text/jinja/format.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "coordinator/text/utf8.h"

static const struct format_style python = {.comma = ", ", .colon = ": "};

struct formatter {
    struct rendering *rendering;
    struct buffer *text;
    const struct format_style *style;
};

static void put(const struct formatter *formatter, const char *text) {
    rendering_write(formatter->rendering, formatter->text, text, strlen(text));
}

// With the fewest digits that read back as the same number.
static void put_float(const struct formatter *formatter, double number) {
    char text[64];
    int decimals = 0;
    do
        snprintf(text, sizeof text, "%.*e", decimals, number);
    while (strtod(text, NULL) != number && ++decimals < 17);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", decimals > exponent ? decimals - exponent : 1, number);
    put(formatter, text);
}

static bool needs_code(const struct format_style *style, int32_t character) {
    if (style->json)
        return character < ' ' || (style->ascii && character > '~');
    utf8proc_category_t category = utf8proc_category(character);
    return character != ' ' &&
           (category == UTF8PROC_CATEGORY_CN || category >= UTF8PROC_CATEGORY_ZS);
}

static void put_string(const struct formatter *formatter, struct text string) {
    bool json = formatter->style->json;
    bool doubled = json || (memchr(string.data, '\'', string.bytes) &&
                            !memchr(string.data, '"', string.bytes));
    const char *quote = doubled ? "\"" : "'";
    const char *named = json ? "\n\r\t\b\f" : "\n\r\t";
    struct buffer *text = formatter->text;
    size_t before = text->bytes;
    buffer_append(text, quote, 1);
    for (size_t start = 0, end = 0; start < string.bytes; start = end) {
        int32_t character = utf8_next(string.data, &end), high = character - 0x10000;
        if (character == '\\' || character == *quote)
            buffer_printf(text, "\\%c", character);
        else if (character > 0 && character < ' ' && strchr(named, character))
            buffer_printf(text, "\\%c", "nrtbf"[strchr(named, character) - named]);
        else if (!needs_code(formatter->style, character))
            buffer_append(text, string.data + start, end - start);
        else if (high >= 0 && json)
            buffer_printf(text, "\\u%04x\\u%04x", 0xd800 + (high >> 10), 0xdc00 + (high & 0x3ff));
        else
            buffer_printf(text,
                          high >= 0                  ? "\\U%08x"
                          : json || character > 0xff ? "\\u%04x"
                                                     : "\\x%02x",
                          character);
    }
    buffer_append(text, quote, 1);
    rendering_spend(formatter->rendering, text->bytes - before);
}

static void put_line_break(const struct formatter *formatter, int depth) {
    if (!formatter->style->indent)
        return;
    put(formatter, "\n");
    while (depth-- > 0)
        put(formatter, formatter->style->indent);
}

static int compare_keys(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static void put_value(const struct formatter *formatter, json_t *value, int depth);

static void put_container(const struct formatter *formatter, json_t *container, int depth) {
    ARRAY(const char *) keys = {0};
    const char *key;
    json_t *item;
    json_object_foreach(container, key, item) ARRAY_PUSH(&keys, key);
    if (keys.items && formatter->style->sort_keys)
        qsort(keys.items, keys.count, sizeof key, compare_keys);
    size_t count = keys.count + json_array_size(container);
    put(formatter, json_is_array(container) ? "[" : "{");
    for (size_t index = 0; index < count && !formatter->rendering->failed; index++) {
        put(formatter, index > 0 ? formatter->style->comma : "");
        put_line_break(formatter, depth + 1);
        item = json_array_get(container, index);
        if (keys.items) {
            put_string(formatter, (struct text){keys.items[index], strlen(keys.items[index])});
            put(formatter, formatter->style->colon);
            item = json_object_get(container, keys.items[index]);
        }
        put_value(formatter, item, depth + 1);
    }
    if (count > 0)
        put_line_break(formatter, depth);
    put(formatter, json_is_array(container) ? "]" : "}");
    ARRAY_FREE(&keys);
}

static void put_value(const struct formatter *formatter, json_t *value, int depth) {
    bool json = formatter->style->json;
    enum kind kind = value_kind(value);
    if (depth > JINJA_MAX_NESTING) {
        rendering_fail(formatter->rendering, "a value nests more than %d deep", JINJA_MAX_NESTING);
    } else if (kind == KIND_NONE) {
        put(formatter, json ? "null" : "None");
    } else if (kind == KIND_BOOLEAN) {
        put(formatter, json_is_true(value) ? (json ? "true" : "True") : (json ? "false" : "False"));
    } else if (kind == KIND_INTEGER) {
        char digits[32];
        snprintf(digits, sizeof digits, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
        put(formatter, digits);
    } else if (kind == KIND_FLOAT) {
        put_float(formatter, json_real_value(value));
    } else if (kind == KIND_STRING) {
        put_string(formatter, value_text(formatter->rendering, value));
    } else if (kind & (KIND_LIST | KIND_MAPPING)) {
        put_container(formatter, value, depth);
    } else if (kind == KIND_UNDEFINED && !json) {
        put(formatter, "Undefined");
    } else {
        value_refuse(formatter->rendering, "write out", value);
    }
}

void format_styled(struct rendering *rendering, struct buffer *text, json_t *value,
                   const struct format_style *style) {
    put_value(&(struct formatter){rendering, text, style}, value, 0);
}

void format_plain(struct rendering *rendering, struct buffer *text, json_t *value) {
    if (json_is_string(value))
        rendering_write(rendering, text, json_string_value(value), json_string_length(value));
    else if (value != rendering->undefined)
        format_styled(rendering, text, value, &python);
}

json_t *format_string(struct rendering *rendering, json_t *value) {
    if (json_is_string(value))
        return value;
    struct buffer text = {0};
    format_plain(rendering, &text, value);
    return value_from_buffer(rendering, &text);
}

bool jinja_append_literal(struct buffer *source, json_t *value, struct error *error) {
    struct rendering rendering;
    rendering_start(&rendering, 0, error);
    format_styled(&rendering, source, value, &python);
    return rendering_end(&rendering);
}

bool jinja_append_json(struct buffer *text, json_t *value, struct error *error) {
    static const struct format_style json = {.json = true, .comma = ", ", .colon = ": "};
    struct rendering rendering;
    rendering_start(&rendering, 0, error);
    format_styled(&rendering, text, value, &json);
    return rendering_end(&rendering);
}
