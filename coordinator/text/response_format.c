// Checks a response template, and compiles its patterns.
#include "coordinator/text/response_format.h"

#include <ctype.h>
#include <string.h>

#include "coordinator/text/message.h"

static const char *const template_keys[] = {
    "version", "defaults", "fields", "start_anchor", "start_anchor_pattern", NULL};
static const char *const field_keys[] = {
    "open",    "open_pattern", "close",    "close_pattern", "content",        "content_args",
    "repeats", "join",         "optional", "transform",     "transform_each", NULL};

// By enum field_syntax.
static const struct {
    const char *name;
    const char *const arguments[5];
} syntaxes[] = {
    {"text", {"strip"}},
    {"json", {"strip", "allow_non_json"}},
    {"xml-inline", {"tag_pattern", "value_parser", "merge_duplicates"}},
};

static bool check_keys(const json_t *object, const char *const *known, struct error *error) {
    if (!json_is_object(object))
        return error_set(error, "an object is needed");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        const char *const *name = known;
        while (*name && strcmp(*name, key) != 0)
            name++;
        if (!*name)
            return error_set(error, "\"%.60s\" is not supported", key);
    }
    return true;
}

// Python's \Z is PCRE2's \z; the rest of what templates use is alike.
static pcre2_code *compile(const char *source, struct error *error) {
    char *pattern = text_copy(source);
    for (char *at = pattern; *at; at++)
        if (*at == '\\' && at[1] && *++at == 'Z')
            *at = 'z';
    int fault;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_DOTALL | PCRE2_NEVER_BACKSLASH_C,
                                     &fault, &offset, NULL);
    free(pattern);
    if (!code) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(fault, cause, sizeof cause);
        error_set(error, "the pattern %.200s is not valid: %s", source, cause);
        return NULL;
    }
    uint32_t groups;
    pcre2_pattern_info(code, PCRE2_INFO_CAPTURECOUNT, &groups);
    if (groups < RESPONSE_MAX_GROUPS)
        return code;
    pcre2_code_free(code);
    error_set(error, "the pattern %.200s has over %d groups", source, RESPONSE_MAX_GROUPS - 1);
    return NULL;
}

static int longer_first(const void *a, const void *b) {
    return (int)strlen(*(const char *const *)b) - (int)strlen(*(const char *const *)a);
}

// Appends the pattern for a text, or for any of a list of texts.
static bool append_literals(struct buffer *pattern, const json_t *given) {
    ARRAY(const char *) texts = {0};
    bool ok = true;
    for (size_t i = 0; i < (json_is_array(given) ? json_array_size(given) : 1); i++) {
        const json_t *text = json_is_array(given) ? json_array_get(given, i) : given;
        ok &= json_string_length(text) > 0;
        ARRAY_PUSH(&texts, json_string_value(text));
    }
    ok &= texts.count > 0;
    if (ok)
        qsort(texts.items, texts.count, sizeof *texts.items, longer_first);
    for (size_t i = 0; ok && i < texts.count; i++) {
        buffer_append(pattern, "|", i > 0);
        for (const char *at = texts.items[i]; *at; at++) {
            buffer_append(pattern, "\\", ispunct((unsigned char)*at) != 0);
            buffer_push(pattern, *at);
        }
    }
    ARRAY_FREE(&texts);
    return ok;
}

// Reads the member `name` or NAME_pattern. With neither, `*code` stays NULL.
static bool read_delimiter(const json_t *spec, const char *name, pcre2_code **code,
                           struct buffer *spelled, struct error *error) {
    char *pattern_name = text_format("%s_pattern", name);
    const json_t *literals = json_object_get(spec, name),
                 *given = json_object_get(spec, pattern_name);
    free(pattern_name);
    if (!literals && !given)
        return true;
    struct buffer pattern = {0};
    buffer_clear(&pattern);
    string_append(&pattern, given);
    if (literals ? given || !append_literals(&pattern, literals) : !json_is_string(given))
        error_set(error, "give either \"%s\", as one or more texts, or \"%s_pattern\"", name, name);
    else
        *code = compile(pattern.data, error);
    for (size_t i = 0; spelled && i < pattern.bytes; i++)
        buffer_append(spelled, pattern.data + i, pattern.data[i] != '\\');
    buffer_free(&pattern);
    return *code != NULL;
}

static bool read_syntax(const json_t *name, const json_t *arguments, enum field_syntax *syntax,
                        struct error *error) {
    const char *text = name ? json_string_value(name) : "text";
    for (*syntax = 0; text && *syntax < COUNT_OF(syntaxes); ++*syntax)
        if (strcmp(text, syntaxes[*syntax].name) == 0)
            return !arguments || check_keys(arguments, syntaxes[*syntax].arguments, error);
    return error_set(error, "the content parser \"%.60s\" is not supported", text ? text : "");
}

static bool read_tags(struct response_field *field, const json_t *arguments, struct error *error) {
    const json_t *inner = json_object_get(arguments, "value_parser");
    enum field_syntax syntax;
    if (!read_syntax(json_object_get(inner, "name"), json_object_get(inner, "args"), &syntax,
                     error))
        return false;
    const char *pattern = json_string_value(json_object_get(arguments, "tag_pattern"));
    if (!pattern || syntax == SYNTAX_TAGS)
        return error_set(error, "xml-inline needs a tag_pattern, and values of text or json");
    field->tag = compile(pattern, error);
    return field->tag && (pcre2_substring_number_from_name(field->tag, (PCRE2_SPTR) "key") > 0 ||
                          error_set(error, "tag_pattern has no group named key"));
}

static enum field_use use_of(const char *name) {
    for (size_t i = 0; i < REASONING_FIELDS; i++)
        if (strcmp(name, reasoning_fields[i]) == 0)
            return FIELD_REASONING;
    if (strcmp(name, "content") == 0)
        return FIELD_CONTENT;
    return strcmp(name, "tool_calls") == 0 ? FIELD_CALLS : FIELD_UNUSED;
}

static bool read_field(struct response_format *format, struct response_field *field,
                       struct error *error) {
    const json_t *spec = field->spec, *arguments = json_object_get(spec, "content_args");
    if (!check_keys(spec, field_keys, error) ||
        !read_delimiter(spec, "open", &field->open, &format->delimiters, error) ||
        !read_delimiter(spec, "close", &field->close, &format->delimiters, error))
        return false;
    if (!field->open && format->implicit)
        return error_set(error, "only one field may be without \"open\"");
    if (!field->open)
        format->implicit = field;
    if (field->use == FIELD_UNUSED)
        return true;
    if (!read_syntax(json_object_get(spec, "content"), arguments, &field->syntax, error))
        return false;
    if (field->use == FIELD_CALLS)
        return field->syntax != SYNTAX_TAGS || read_tags(field, arguments, error);
    return (field->syntax == SYNTAX_TEXT && !json_object_get(spec, "transform")) ||
           error_set(error, "only text is supported here, with no transform");
}

static bool read_template(struct response_format *format, struct error *error) {
    json_t *template = format->template, *fields = json_object_get(template, "fields"), *spec;
    const json_t *version = json_object_get(template, "version");
    if (!check_keys(template, template_keys, error) ||
        !read_delimiter(template, "start_anchor", &format->anchor, NULL, error))
        return false;
    if (version && json_number_value(version) != 1)
        return error_set(error, "only version 1 is supported");
    if (!format->anchor || !json_object_size(fields))
        return error_set(error, "\"fields\" and \"start_anchor\" are needed");
    ARRAY_RESERVE(&format->fields, json_object_size(fields)); // so that `implicit` stays valid
    const char *name;
    json_object_foreach(fields, name, spec) {
        ARRAY_PUSH(&format->fields, (struct response_field){.use = use_of(name), .spec = spec});
        if (!read_field(format, &format->fields.items[format->fields.count - 1], error))
            return error_context(error, "field \"%.60s\"", name);
    }
    return true;
}

struct response_format *response_format_new(const json_t *template, struct error *error) {
    struct response_format *format = NEW(struct response_format, 1);
    format->template = json_incref((json_t *)template);
    buffer_clear(&format->delimiters);
    if (read_template(format, error))
        return format;
    response_format_free(format);
    return NULL;
}

void response_format_free(struct response_format *format) {
    if (!format)
        return;
    for (size_t i = 0; i < format->fields.count; i++) {
        pcre2_code_free(format->fields.items[i].open);
        pcre2_code_free(format->fields.items[i].close);
        pcre2_code_free(format->fields.items[i].tag);
    }
    ARRAY_FREE(&format->fields);
    pcre2_code_free(format->anchor);
    buffer_free(&format->delimiters);
    json_decref(format->template);
    free(format);
}

bool response_format_has_calls(const struct response_format *format) {
    for (size_t i = 0; i < format->fields.count; i++)
        if (format->fields.items[i].use == FIELD_CALLS)
            return true;
    return false;
}

bool response_format_mentions(const struct response_format *format, const char *text) {
    return strstr(format->delimiters.data, text) != NULL;
}

void response_read_groups(const pcre2_code *pattern, pcre2_match_data *match, const char *subject,
                          json_t *groups) {
    uint32_t count, entry_bytes;
    PCRE2_SPTR entry;
    pcre2_pattern_info(pattern, PCRE2_INFO_NAMECOUNT, &count);
    pcre2_pattern_info(pattern, PCRE2_INFO_NAMEENTRYSIZE, &entry_bytes);
    pcre2_pattern_info(pattern, PCRE2_INFO_NAMETABLE, (void *)&entry);
    // An entry is the group's number in two bytes, and then its name.
    for (; count > 0; count--, entry += entry_bytes) {
        const size_t *range = pcre2_get_ovector_pointer(match) + 2 * (size_t)entry[1];
        if (range[0] != PCRE2_UNSET)
            json_object_set_new(groups, (const char *)entry + 2,
                                json_stringn(subject + range[0], range[1] - range[0]));
    }
}
