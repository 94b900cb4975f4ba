// Turns one region of a reply into tool calls: parsed, transformed, and typed by the tools'
// schemas.
#include <math.h>
#include <string.h>
#include <strings.h>

#include "coordinator/text/jinja/template.h"
#include "coordinator/text/response_format.h"
#include "coordinator/text/utf8.h"

static json_t *read_text(const char *text, size_t bytes, const json_t *arguments) {
    size_t start = response_strips(arguments) ? utf8_skip_space(text, 0, bytes) : 0;
    size_t end = response_strips(arguments) ? utf8_trim_space(text, start, bytes) : bytes;
    return json_stringn(text + start, end - start);
}

static json_t *read_json(const char *text, size_t bytes, const json_t *arguments,
                         struct error *error) {
    json_error_t fault;
    json_t *value = json_loadb(text, bytes, JSON_DECODE_ANY | JSON_ALLOW_NUL, &fault);
    if (!value && json_is_true(json_object_get(arguments, "allow_non_json")))
        return read_text(text, bytes, arguments);
    if (!value)
        error_set(error, "a tool call is not valid JSON: %s", fault.text);
    return value;
}

static json_t *read_tag_value(const json_t *raw, const json_t *parser, struct error *error) {
    const char *text = raw ? json_string_value(raw) : "";
    const char *syntax = json_string_value(json_object_get(parser, "name"));
    const json_t *arguments = json_object_get(parser, "args");
    if (!json_is_object(parser))
        return json_stringn(text, json_string_length(raw));
    if (syntax && strcmp(syntax, "json") == 0)
        return read_json(text, json_string_length(raw), arguments, error);
    return read_text(text, json_string_length(raw), arguments);
}

// `lists` has each key's values so far. Takes the reference to `value`.
static void add_tag(json_t *tags, json_t *lists, const char *key, json_t *value, bool merge) {
    if (!json_object_get(lists, key))
        json_object_set_new(lists, key, json_array());
    json_t *list = json_object_get(lists, key);
    json_array_append_new(list, value);
    json_object_set(tags, key, merge && json_array_size(list) > 1 ? list : value);
}

static json_t *read_tags(const pcre2_code *tag, const char *text, size_t bytes,
                         const json_t *arguments, struct error *error) {
    json_t *tags = json_object(), *lists = json_object(), *groups = json_object();
    pcre2_match_data *match = pcre2_match_data_create(RESPONSE_MAX_GROUPS, NULL);
    size_t at = 0;
    while (tags && pcre2_match(tag, (PCRE2_SPTR)text, bytes, at,
                               PCRE2_NOTEMPTY | PCRE2_NO_UTF_CHECK, match, NULL) > 0) {
        at = pcre2_get_ovector_pointer(match)[1];
        json_object_clear(groups);
        response_read_groups(tag, match, text, groups);
        const char *key = json_string_value(json_object_get(groups, "key"));
        json_t *value = read_tag_value(json_object_get(groups, "value"),
                                       json_object_get(arguments, "value_parser"), error);
        if (value) {
            add_tag(tags, lists, key ? key : "", value,
                    json_is_true(json_object_get(arguments, "merge_duplicates")));
        } else {
            json_decref(tags);
            tags = NULL;
        }
    }
    pcre2_match_data_free(match);
    json_decref(groups);
    json_decref(lists);
    return tags;
}

// A string such as "{content.name}" stands for that member of the scope.
static json_t *fill_placeholder(json_t *string, json_t *scope, struct error *error) {
    const char *text = json_string_value(string);
    size_t path_bytes = text[0] == '{' ? strspn(text + 1, JINJA_NAME_CHARACTERS ".") : 0;
    if (!path_bytes || strcmp(text + 1 + path_bytes, "}") != 0)
        return json_incref(string);
    for (const char *name = text; *name != '}'; name += strcspn(name, ".}")) {
        name++;
        scope = json_object_getn(scope, name, strcspn(name, ".}"));
    }
    if (!scope)
        error_set(error, "a tool call has no %.60s", text);
    return json_incref(scope);
}

static json_t *transform(json_t *shape, json_t *scope, struct error *error) {
    if (json_is_string(shape))
        return fill_placeholder(shape, scope, error);
    if (!json_is_object(shape) && !json_is_array(shape))
        return json_incref(shape);
    json_t *result = json_copy(shape), *member;
    bool ok = true;
    const char *key;
    size_t index;
    json_object_foreach(shape, key, member) {
        ok = ok && json_object_set_new(result, key, transform(member, scope, error)) == 0;
    }
    json_array_foreach(shape, index, member) {
        ok = ok && json_array_set_new(result, index, transform(member, scope, error)) == 0;
    }
    if (ok)
        return result;
    json_decref(result);
    return NULL;
}

// Appends the names of the types that a schema allows, in its order.
static void list_types(const json_t *schema, json_t *types) {
    json_t *declared = json_object_get(schema, "type");
    if (json_is_string(declared))
        json_array_append(types, declared);
    json_array_extend(types, declared);
    static const char *const unions[] = {"anyOf", "oneOf"};
    for (size_t u = 0; u < COUNT_OF(unions); u++)
        for (size_t i = 0; i < json_array_size(json_object_get(schema, unions[u])); i++)
            list_types(json_array_get(json_object_get(schema, unions[u]), i), types);
    if (json_is_true(json_object_get(schema, "nullable")))
        json_array_append_new(types, json_string("null"));
}

static bool allows(const json_t *types, const char *type) {
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *name = json_string_value(json_array_get(types, i));
        if (name && strcmp(name, type) == 0)
            return true;
    }
    return false;
}

static json_t *cast_number(const char *text, bool whole) {
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number) || strpbrk(text, "xX"))
        return NULL;
    bool is_whole = number == floor(number) && fabs(number) < 0x1p63;
    if (is_whole && !strpbrk(text, ".eE"))
        return json_integer(strtoll(text, NULL, 10));
    if (is_whole && (whole || !strchr(text, '.')))
        return json_integer((json_int_t)number);
    return whole ? NULL : json_real(number);
}

// NULL if the text is no value of the type.
static json_t *cast(const char *text, const char *type) {
    if (strcmp(type, "integer") == 0 || strcmp(type, "number") == 0)
        return cast_number(text, *type == 'i');
    if (strcmp(type, "boolean") == 0) {
        bool yes = strcasecmp(text, "true") == 0 || strcmp(text, "1") == 0;
        bool no = strcasecmp(text, "false") == 0 || strcmp(text, "0") == 0;
        return yes || no ? json_boolean(yes) : NULL;
    }
    if (strcmp(type, "null") == 0)
        return strcmp(text, "null") == 0 || strcmp(text, "None") == 0 ? json_null() : NULL;
    bool fits = strcmp(type, *text == '[' ? "array" : "object") == 0;
    return fits ? json_loads(text, JSON_ALLOW_NUL, NULL) : NULL;
}

static json_t *cast_to_any(json_t *value, const json_t *types) {
    if (!json_is_string(value))
        return json_incref(value);
    json_t *text = read_text(json_string_value(value), json_string_length(value), NULL);
    json_t *result = NULL;
    for (size_t i = 0; !result && i < json_array_size(types); i++)
        if (json_is_string(json_array_get(types, i)))
            result = cast(json_string_value(text), json_string_value(json_array_get(types, i)));
    json_decref(text);
    return result ? result : json_incref(value);
}

static const json_t *properties_of(const json_t *tools, const json_t *name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *inner = json_object_get(tool, "function");
        tool = inner ? inner : tool;
        if (json_equal(json_object_get(tool, "name"), name))
            return json_object_get(json_object_get(tool, "parameters"), "properties");
    }
    return NULL;
}

// In JSON a string is `quoted`, so it stays one wherever the schema allows that.
static void type_arguments(json_t *arguments, const json_t *properties, bool quoted) {
    const char *key;
    json_t *value, *types = json_array();
    json_object_foreach(arguments, key, value) {
        json_array_clear(types);
        list_types(json_object_get(properties, key), types);
        if (quoted && allows(types, "string"))
            continue;
        for (size_t i = 0; !allows(types, "array") && i < json_array_size(value); i++)
            json_array_set_new(value, i, cast_to_any(json_array_get(value, i), types));
        json_object_set_new(arguments, key, cast_to_any(value, types));
    }
    json_decref(types);
}

// A new object, or NULL. Some models write it within a string, as OpenAI's API does.
static json_t *read_arguments(const json_t *given) {
    if (!given || json_is_null(given))
        return json_object();
    json_t *arguments =
        json_is_string(given)
            ? json_loadb(json_string_value(given), json_string_length(given), JSON_ALLOW_NUL, NULL)
            : json_deep_copy(given);
    if (json_is_object(arguments))
        return arguments;
    json_decref(arguments);
    return NULL;
}

// Takes a call, with or without "function" round it, or a list of them.
static bool add_calls(const struct response_field *field, json_t *value, const json_t *tools,
                      json_t *calls, struct error *error) {
    if (json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            if (!add_calls(field, json_array_get(value, i), tools, calls, error))
                return false;
        return true;
    }
    json_t *inner = json_object_get(value, "function"), *function = inner ? inner : value;
    json_t *name = json_object_get(function, "name");
    if (!json_string_length(name))
        return error_set(error, "a tool call has no name");
    json_t *arguments = read_arguments(json_object_get(function, "arguments"));
    if (!arguments)
        return error_set(error, "a tool call's arguments are not a JSON object");
    type_arguments(arguments, properties_of(tools, name), field->syntax == SYNTAX_JSON);
    json_array_append_new(calls, json_pack("{ss s{sO so}}", "type", "function", "function", "name",
                                           name, "arguments", arguments));
    struct buffer text = {0};
    bool writable = jinja_append_json(&text, arguments, error);
    buffer_free(&text);
    return writable || error_set(error, "a tool call's arguments are nested too deeply");
}

// Takes the reference to `scope`.
static bool add_transformed(const struct response_field *field, json_t *scope, const json_t *tools,
                            json_t *calls, struct error *error) {
    json_t *value = transform(json_object_get(field->spec, "transform"), scope, error);
    bool ok = value && add_calls(field, value, tools, calls, error);
    json_decref(value);
    json_decref(scope);
    return ok;
}

static json_t *read_body(const struct response_field *field, const char *body, size_t bytes,
                         struct error *error) {
    const json_t *arguments = json_object_get(field->spec, "content_args");
    if (field->syntax == SYNTAX_TAGS)
        return read_tags(field->tag, body, bytes, arguments, error);
    return field->syntax == SYNTAX_JSON ? read_json(body, bytes, arguments, error)
                                        : read_text(body, bytes, arguments);
}

bool response_read_calls(const struct response_field *field, const char *body, size_t bytes,
                         json_t *groups, const json_t *tools, json_t *calls, struct error *error) {
    json_t *value = read_body(field, body, bytes, error);
    if (!value)
        return false;
    bool ok;
    if (!json_object_get(field->spec, "transform")) {
        ok = add_calls(field, value, tools, calls, error);
    } else if (json_is_true(json_object_get(field->spec, "transform_each"))) {
        ok = json_is_array(value) || error_set(error, "the tool calls are not a list");
        for (size_t i = 0; ok && i < json_array_size(value); i++) {
            json_t *scope = json_copy(groups);
            json_object_update(scope, json_array_get(value, i));
            ok = add_transformed(field, scope, tools, calls, error);
        }
    } else {
        json_object_set(groups, "content", value);
        ok = add_transformed(field, json_incref(groups), tools, calls, error);
    }
    json_decref(value);
    return ok;
}
