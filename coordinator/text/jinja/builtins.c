// Calls builtins, and holds the tests, the functions and the filters that convert a value.
#include "coordinator/text/jinja/builtins.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "coordinator/text/jinja/format.h"

enum { MAX_RANGE = 100000 }; // as in Jinja's sandbox

bool call_bind(struct rendering *rendering, struct call *call, const char *callee,
               const char *const *parameters, size_t count) {
    json_t *bound[JINJA_MAX_ARGUMENTS] = {0};
    for (size_t index = 0; index < call->count; index++) {
        const char *name = call->names[index];
        size_t place = name ? 0 : index;
        while (name && place < count && strcmp(parameters[place], name) != 0)
            place++;
        if (place < count && !bound[place])
            bound[place] = call->arguments[index];
        else if (name)
            rendering_fail(rendering, "the argument \"%s\" of %s is repeated or not supported",
                           name, callee);
        else
            rendering_fail(rendering, "%s with more than %zu arguments is not supported", callee,
                           count);
    }
    memcpy(call->arguments, bound, sizeof bound);
    return !rendering->failed;
}

const struct builtin *builtin_find(enum builtin_use use, const char *name) {
    const struct builtin *const tables[] = {general_builtins, string_builtins, collection_builtins};
    for (size_t table = 0; table < COUNT_OF(tables); table++)
        for (const struct builtin *builtin = tables[table]; builtin->name; builtin++)
            if ((builtin->uses & use) && strcmp(builtin->name, name) == 0)
                return builtin;
    return NULL;
}

json_t *builtin_call(struct rendering *rendering, enum builtin_use use, const char *name,
                     struct call *call) {
    static const char *const uses[] = {"filter", "test", "string method", "mapping method",
                                       "function"};
    const struct builtin *builtin = builtin_find(use, name);
    if (!builtin)
        return rendering_fail(rendering, "the %s \"%.80s\" is not supported",
                              uses[__builtin_ctz(use)], name);
    size_t count = 0;
    while (count < COUNT_OF(builtin->parameters) && builtin->parameters[count])
        count++;
    if (builtin->required != BUILTIN_UNBOUND)
        call_bind(rendering, call, name, builtin->parameters, count);
    for (int index = 0; index < builtin->required; index++)
        if (!call->arguments[index])
            rendering_fail(rendering, "%s needs the argument \"%s\"", name,
                           builtin->parameters[index]);
    call->variant = builtin->variant;
    return rendering_spend(rendering, 0) ? builtin->run(rendering, call) : rendering->undefined;
}

static json_t *has_kind(struct rendering *rendering, const struct call *call) {
    (void)rendering;
    return json_boolean(value_kind(call->subject) & call->variant);
}

static json_t *is_boolean(struct rendering *rendering, const struct call *call) {
    (void)rendering;
    return json_boolean(call->subject == json_boolean(call->variant));
}

static json_t *compares(struct rendering *rendering, const struct call *call) {
    return value_operate(rendering, call->variant, call->subject, call->arguments[0]);
}

static json_t *has_remainder(struct rendering *rendering, const struct call *call) {
    json_t *divisor = call->arguments[0] ? call->arguments[0] : value_from_integer(rendering, 2);
    json_t *remainder = value_operate(rendering, OPERATION_REMAINDER, call->subject, divisor);
    return json_boolean(value_number(rendering, remainder) == call->variant);
}

static json_t *or_default(struct rendering *rendering, const struct call *call) {
    if (call->subject != rendering->undefined &&
        (!is_set(call->arguments[1]) || value_is_true(call->subject)))
        return call->subject;
    return call->arguments[0] ? call->arguments[0] : value_from_text(rendering, (struct text){0});
}

static json_t *to_string(struct rendering *rendering, const struct call *call) {
    return format_string(rendering, call->subject);
}

static json_t *absolute(struct rendering *rendering, const struct call *call) {
    bool negative = signbit(value_number(rendering, call->subject));
    return value_operate(rendering, negative ? OPERATION_NEGATE : OPERATION_AFFIRM, call->subject,
                         json_true());
}

// The number that a string spells in decimal, or NULL.
static json_t *parse_number(struct rendering *rendering, const json_t *string) {
    struct text text = text_strip(value_text(rendering, string), NULL, STRIP_BOTH);
    if (text.bytes == 0 || strspn(text.data, "0123456789+-.eE") != text.bytes)
        return NULL;
    char *end;
    errno = 0;
    json_int_t integer = strtoll(text.data, &end, 10);
    if (end == text.data + text.bytes && errno == 0)
        return value_from_integer(rendering, integer);
    double number = strtod(text.data, &end);
    return end == text.data + text.bytes ? value_from_float(rendering, number) : NULL;
}

static json_t *to_number(struct rendering *rendering, const struct call *call) {
    if (call->subject == rendering->undefined)
        return value_refuse(rendering, "calculate with", call->subject);
    json_t *value =
        json_is_string(call->subject) ? parse_number(rendering, call->subject) : call->subject;
    if (!value || !(value_kind(value) & KIND_NUMBER)) {
        if (call->arguments[0])
            return call->arguments[0];
        value = json_false();
    }
    double number = value_number(rendering, value);
    if (call->variant == KIND_FLOAT)
        return value_from_float(rendering, number);
    if (json_is_integer(value))
        return value;
    return fabs(number) < 0x1p63
               ? value_from_integer(rendering, (json_int_t)number)
               : rendering_fail(rendering, "an integer of more than 64 bits is not supported");
}

static json_t *to_json(struct rendering *rendering, const struct call *call) {
    json_t *indent = call->arguments[1], *separators = call->arguments[2];
    struct format_style style = {.json = true,
                                 .ascii = is_set(call->arguments[0]),
                                 .sort_keys = is_set(call->arguments[3]),
                                 .comma = is_given(indent) ? "," : ", ",
                                 .colon = ": "};
    if (is_given(indent))
        style.indent = builtin_indentation(rendering, indent).data;
    if (is_given(separators)) {
        if (json_array_size(separators) != 2)
            return rendering_fail(rendering, "the separators of tojson must be two strings");
        style.comma = value_text(rendering, json_array_get(separators, 0)).data;
        style.colon = value_text(rendering, json_array_get(separators, 1)).data;
    }
    struct buffer text = {0};
    format_styled(rendering, &text, call->subject, &style);
    return value_from_buffer(rendering, &text);
}

struct text builtin_indentation(struct rendering *rendering, json_t *width) {
    if (!json_is_string(width))
        width = value_operate(rendering, OPERATION_MULTIPLY,
                              value_from_text(rendering, (struct text){" ", 1}), width);
    return value_text(rendering, width);
}

static json_t *range(struct rendering *rendering, const struct call *call) {
    json_t *const *bounds = call->arguments;
    json_int_t at = bounds[1] ? value_integer(rendering, bounds[0]) : 0;
    json_int_t stop = value_integer(rendering, bounds[bounds[1] ? 1 : 0]);
    json_int_t step = bounds[2] ? value_integer(rendering, bounds[2]) : 1;
    if (step == 0)
        return rendering_fail(rendering, "the step of a range is zero");
    json_t *list = value_new_list(rendering);
    while (step > 0 ? at < stop : at > stop) {
        if (json_array_size(list) == MAX_RANGE)
            return rendering_fail(rendering, "a range has more than %d items", MAX_RANGE);
        value_append(rendering, list, value_from_integer(rendering, at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return list;
}

// dict() and namespace() take a mapping, named values, or both.
static json_t *new_object(struct rendering *rendering, const struct call *call) {
    json_t *object = value_new_object(rendering, call->variant), *item;
    for (size_t index = 0; index < call->count; index++) {
        json_t *argument = call->arguments[index];
        const char *key = call->names[index];
        if (key)
            value_put(rendering, object, key, argument);
        else if (value_kind(argument) != KIND_MAPPING)
            value_refuse(rendering, "take entries from", argument);
        else
            json_object_foreach(argument, key, item) value_put(rendering, object, key, item);
    }
    return object;
}

static json_t *raise_exception(struct rendering *rendering, const struct call *call) {
    return rendering_fail(rendering, "the template refuses the conversation: %s",
                          json_string_value(format_string(rendering, call->arguments[0])));
}

static json_t *strftime_now(struct rendering *rendering, const struct call *call) {
    struct text format = value_text(rendering, call->arguments[0]);
    struct tm date;
    char text[1024];
    size_t bytes = strftime(text, sizeof text, format.data, gmtime_r(&rendering->now, &date));
    if (bytes == 0 && format.bytes > 0)
        return rendering_fail(rendering, "the date is empty or longer than %zu bytes",
                              sizeof text - 1);
    return value_from_text(rendering, (struct text){text, bytes});
}

const struct builtin general_builtins[] = {
    {"defined", USE_TEST, has_kind, ~KIND_UNDEFINED, 0, {0}},
    {"undefined", USE_TEST, has_kind, KIND_UNDEFINED, 0, {0}},
    {"none", USE_TEST, has_kind, KIND_NONE, 0, {0}},
    {"string", USE_TEST, has_kind, KIND_STRING, 0, {0}},
    {"mapping", USE_TEST, has_kind, KIND_MAPPING, 0, {0}},
    {"sequence", USE_TEST, has_kind, KIND_SEQUENCE, 0, {0}},
    {"iterable", USE_TEST, has_kind, KIND_SEQUENCE | KIND_LOOP, 0, {0}},
    {"boolean", USE_TEST, has_kind, KIND_BOOLEAN, 0, {0}},
    {"integer", USE_TEST, has_kind, KIND_INTEGER, 0, {0}},
    {"float", USE_TEST, has_kind, KIND_FLOAT, 0, {0}},
    {"number", USE_TEST, has_kind, KIND_NUMBER, 0, {0}},
    {"callable", USE_TEST, has_kind, KIND_CALLABLE | KIND_LOOP | KIND_UNDEFINED, 0, {0}},
    {"true", USE_TEST, is_boolean, true, 0, {0}},
    {"false", USE_TEST, is_boolean, false, 0, {0}},
    {"even", USE_TEST, has_remainder, 0, 0, {0}},
    {"odd", USE_TEST, has_remainder, 1, 0, {0}},
    {"divisibleby", USE_TEST, has_remainder, 0, 1, {"num"}},
    {"in", USE_TEST, compares, OPERATION_IN, 1, {"seq"}},
    {"equalto", USE_TEST, compares, OPERATION_EQUAL, 1, {"other"}},
    {"eq", USE_TEST, compares, OPERATION_EQUAL, 1, {"other"}},
    {"==", USE_TEST, compares, OPERATION_EQUAL, 1, {"other"}},
    {"ne", USE_TEST, compares, OPERATION_UNEQUAL, 1, {"other"}},
    {"!=", USE_TEST, compares, OPERATION_UNEQUAL, 1, {"other"}},
    {"lt", USE_TEST, compares, OPERATION_LESS, 1, {"other"}},
    {"le", USE_TEST, compares, OPERATION_AT_MOST, 1, {"other"}},
    {"gt", USE_TEST, compares, OPERATION_GREATER, 1, {"other"}},
    {"ge", USE_TEST, compares, OPERATION_AT_LEAST, 1, {"other"}},
    {"default", USE_FILTER, or_default, 0, 0, {"default_value", "boolean"}},
    {"d", USE_FILTER, or_default, 0, 0, {"default_value", "boolean"}},
    {"string", USE_FILTER, to_string, 0, 0, {0}},
    {"safe", USE_FILTER, to_string, 0, 0, {0}},
    {"abs", USE_FILTER, absolute, 0, 0, {0}},
    {"int", USE_FILTER, to_number, KIND_INTEGER, 0, {"default"}},
    {"float", USE_FILTER, to_number, KIND_FLOAT, 0, {"default"}},
    {"tojson", USE_FILTER, to_json, 0, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"range", USE_FUNCTION, range, 0, 1, {"start", "stop", "step"}},
    {"dict", USE_FUNCTION, new_object, KIND_MAPPING, BUILTIN_UNBOUND, {0}},
    {"namespace", USE_FUNCTION, new_object, KIND_NAMESPACE, BUILTIN_UNBOUND, {0}},
    {"raise_exception", USE_FUNCTION, raise_exception, 0, 1, {"message"}},
    {"strftime_now", USE_FUNCTION, strftime_now, 0, 1, {"format"}},
    {0},
};
