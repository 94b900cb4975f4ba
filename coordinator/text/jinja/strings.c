// The methods and filters of strings.
#include <string.h>
#include <utf8proc.h>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"
#include "coordinator/text/utf8.h"

// A filter takes any value, as the text that it prints as.
static struct text text_of(struct rendering *rendering, json_t *value) {
    return value_text(rendering, format_string(rendering, value));
}

static void append_part(struct rendering *rendering, json_t *list, const char *start,
                        const char *end) {
    value_append(rendering, list, value_from_text(rendering, (struct text){start, end - start}));
}

static const char *find_text(const char *start, const char *end, struct text wanted) {
    return memmem(start, end - start, wanted.data, wanted.bytes);
}

// The most splits or replacements to make: negative for no limit.
static json_int_t limit_of(struct rendering *rendering, const json_t *argument) {
    return is_given(argument) ? value_integer(rendering, argument) : -1;
}

static json_t *strip(struct rendering *rendering, const struct call *call) {
    bool listed = is_given(call->arguments[0]);
    struct text characters = listed ? value_text(rendering, call->arguments[0]) : (struct text){0};
    struct text text = text_of(rendering, call->subject);
    // Each stripped character is looked for in the whole list.
    if (!rendering_spend(rendering, text.bytes * (characters.bytes / 64)))
        return rendering->undefined;
    return value_from_text(rendering, text_strip(text, listed ? &characters : NULL, call->variant));
}

static json_t *split_words(struct rendering *rendering, struct text text, json_int_t limit) {
    json_t *parts = value_new_list(rendering);
    for (; (text = text_strip(text, NULL, STRIP_LEFT)).bytes > 0 && !rendering->failed; limit--) {
        size_t end = limit == 0 ? text.bytes : 0;
        for (size_t next = end; end < text.bytes && !text_is_space(utf8_next(text.data, &next));)
            end = next;
        append_part(rendering, parts, text.data, text.data + end);
        text = (struct text){text.data + end, text.bytes - end};
    }
    return parts;
}

static json_t *split_at(struct rendering *rendering, struct text text, struct text separator,
                        json_int_t limit) {
    if (separator.bytes == 0)
        return rendering_fail(rendering, "an empty separator is not supported");
    json_t *parts = value_new_list(rendering);
    const char *at = text.data, *end = at + text.bytes;
    for (const char *found;
         limit != 0 && !rendering->failed && (found = find_text(at, end, separator));
         limit -= limit > 0) {
        append_part(rendering, parts, at, found);
        at = found + separator.bytes;
    }
    append_part(rendering, parts, at, end);
    return parts;
}

static json_t *split_text(struct rendering *rendering, json_t *string, json_t *separator,
                          json_int_t limit) {
    struct text text = value_text(rendering, string);
    return is_given(separator) ? split_at(rendering, text, value_text(rendering, separator), limit)
                               : split_words(rendering, text, limit < 0 ? -1 : limit);
}

static json_t *split(struct rendering *rendering, const struct call *call) {
    return split_text(rendering, call->subject, call->arguments[0],
                      limit_of(rendering, call->arguments[1]));
}

static json_t *split_from_right(struct rendering *rendering, const struct call *call) {
    json_t *separator =
        is_given(call->arguments[0]) ? value_reverse(rendering, call->arguments[0]) : NULL;
    json_t *mirrored = split_text(rendering, value_reverse(rendering, call->subject), separator,
                                  limit_of(rendering, call->arguments[1]));
    json_t *parts = value_new_list(rendering);
    for (size_t index = json_array_size(mirrored); index-- > 0;)
        value_append(rendering, parts, value_reverse(rendering, json_array_get(mirrored, index)));
    return parts;
}

static json_t *lines_of(struct rendering *rendering, struct text text) {
    json_t *lines = value_new_list(rendering);
    size_t start = 0;
    for (size_t at = 0, next = 0; at < text.bytes && !rendering->failed; at = next) {
        int32_t character = utf8_next(text.data, &next);
        if ((character >= '\n' && character <= '\r') || (character >= 0x1c && character <= 0x1e) ||
            character == 0x85 || character == 0x2028 || character == 0x2029) {
            append_part(rendering, lines, text.data + start, text.data + at);
            next += character == '\r' && text.data[next] == '\n';
            start = next;
        }
    }
    if (start < text.bytes)
        append_part(rendering, lines, text.data + start, text.data + text.bytes);
    return lines;
}

static json_t *split_lines(struct rendering *rendering, const struct call *call) {
    return lines_of(rendering, value_text(rendering, call->subject));
}

static json_t *indent(struct rendering *rendering, const struct call *call) {
    json_t *width = call->arguments[0] ? call->arguments[0] : value_from_integer(rendering, 4);
    struct text margin = builtin_indentation(rendering, width);
    json_t *ended = value_operate(rendering, OPERATION_ADD, call->subject,
                                  value_from_text(rendering, (struct text){"\n", 1}));
    json_t *lines = lines_of(rendering, value_text(rendering, ended));
    struct buffer text = {0};
    for (size_t index = 0; index < json_array_size(lines); index++) {
        json_t *line = json_array_get(lines, index);
        bool indented = index == 0 ? is_set(call->arguments[1])
                                   : is_set(call->arguments[2]) || value_is_true(line);
        rendering_write(rendering, &text, "\n", index > 0);
        rendering_write(rendering, &text, margin.data, indented ? margin.bytes : 0);
        format_plain(rendering, &text, line);
    }
    return value_from_buffer(rendering, &text);
}

json_t *builtin_join(struct rendering *rendering, json_t *items, struct text separator) {
    struct buffer text = {0};
    for (size_t index = 0; index < json_array_size(items); index++) {
        rendering_write(rendering, &text, separator.data, index > 0 ? separator.bytes : 0);
        format_plain(rendering, &text, json_array_get(items, index));
    }
    return value_from_buffer(rendering, &text);
}

static json_t *join(struct rendering *rendering, const struct call *call) {
    return builtin_join(rendering, value_items(rendering, call->arguments[0]),
                        value_text(rendering, call->subject));
}

static json_t *replace(struct rendering *rendering, const struct call *call) {
    json_t *parts =
        split_at(rendering, text_of(rendering, call->subject),
                 text_of(rendering, call->arguments[0]), limit_of(rendering, call->arguments[2]));
    return builtin_join(rendering, parts, text_of(rendering, call->arguments[1]));
}

static json_t *count(struct rendering *rendering, const struct call *call) {
    json_t *parts = split_at(rendering, value_text(rendering, call->subject),
                             value_text(rendering, call->arguments[0]), -1);
    return value_from_integer(rendering, (json_int_t)json_array_size(parts) - 1);
}

static json_t *find(struct rendering *rendering, const struct call *call) {
    struct text text = value_text(rendering, call->subject);
    const char *found =
        find_text(text.data, text.data + text.bytes, value_text(rendering, call->arguments[0]));
    return value_from_integer(rendering,
                              found ? (json_int_t)utf8_length(text.data, found - text.data) : -1);
}

// The argument is a string, or several to choose from.
static json_t *has_end(struct rendering *rendering, const struct call *call) {
    const char *text = json_string_value(call->subject);
    size_t bytes = json_string_length(call->subject);
    json_t *choices = call->arguments[0];
    for (size_t index = 0; index < (json_is_array(choices) ? json_array_size(choices) : 1);
         index++) {
        struct text end = value_text(
            rendering, json_is_array(choices) ? json_array_get(choices, index) : choices);
        if (end.bytes <= bytes &&
            memcmp(text + (call->variant == STRIP_LEFT ? 0 : bytes - end.bytes), end.data,
                   end.bytes) == 0)
            return json_true();
    }
    return json_false();
}

enum casing { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZE, CASE_TITLE_METHOD, CASE_TITLE_FILTER };

// Whether the character after `previous` is a capital.
static bool capital_follows(enum casing casing, int32_t previous) {
    utf8proc_category_t category = utf8proc_category(previous);
    if (casing == CASE_TITLE_METHOD)
        return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
    if (casing == CASE_TITLE_FILTER)
        return text_is_space(previous) ||
               (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    return casing == CASE_UPPER;
}

// One character at a time: of Unicode's special casings, only that of the sharp s is known.
static json_t *change_case(struct rendering *rendering, const struct call *call) {
    struct text text = text_of(rendering, call->subject);
    struct buffer changed = {0};
    bool capital = call->variant != CASE_LOWER;
    for (size_t at = 0; at < text.bytes;) {
        int32_t character = utf8_next(text.data, &at);
        if (capital && character == 0xdf)
            buffer_append(&changed, call->variant == CASE_UPPER ? "SS" : "Ss", 2);
        else
            utf8_append(&changed,
                        capital ? utf8proc_toupper(character) : utf8proc_tolower(character));
        capital = capital_follows(call->variant, character);
    }
    return value_from_buffer(rendering, &changed);
}

const struct builtin string_builtins[] = {
    {"trim", USE_FILTER, strip, STRIP_BOTH, 0, {"chars"}},
    {"strip", USE_STRING_METHOD, strip, STRIP_BOTH, 0, {"chars"}},
    {"lstrip", USE_STRING_METHOD, strip, STRIP_LEFT, 0, {"chars"}},
    {"rstrip", USE_STRING_METHOD, strip, STRIP_RIGHT, 0, {"chars"}},
    {"startswith", USE_STRING_METHOD, has_end, STRIP_LEFT, 1, {"prefix"}},
    {"endswith", USE_STRING_METHOD, has_end, STRIP_RIGHT, 1, {"suffix"}},
    {"split", USE_STRING_METHOD, split, 0, 0, {"sep", "maxsplit"}},
    {"rsplit", USE_STRING_METHOD, split_from_right, 0, 0, {"sep", "maxsplit"}},
    {"splitlines", USE_STRING_METHOD, split_lines, 0, 0, {0}},
    {"join", USE_STRING_METHOD, join, 0, 1, {"iterable"}},
    {"count", USE_STRING_METHOD, count, 0, 1, {"sub"}},
    {"find", USE_STRING_METHOD, find, 0, 1, {"sub"}},
    {"replace", USE_FILTER | USE_STRING_METHOD, replace, 0, 2, {"old", "new", "count"}},
    {"lower", USE_FILTER | USE_STRING_METHOD, change_case, CASE_LOWER, 0, {0}},
    {"upper", USE_FILTER | USE_STRING_METHOD, change_case, CASE_UPPER, 0, {0}},
    {"capitalize", USE_FILTER | USE_STRING_METHOD, change_case, CASE_CAPITALIZE, 0, {0}},
    {"title", USE_STRING_METHOD, change_case, CASE_TITLE_METHOD, 0, {0}},
    {"title", USE_FILTER, change_case, CASE_TITLE_FILTER, 0, {0}},
    {"indent", USE_FILTER, indent, 0, 0, {"width", "first", "blank"}},
    {0},
};
