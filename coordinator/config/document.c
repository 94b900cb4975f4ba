// Parses, edits and merges configurations as JSON.
#include "coordinator/config/document.h"

#include <ctype.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "coordinator/config/keys.h"
#include "coordinator/config/yaml_file.h"

// The first row whose `sign` is in jansson's message explains it.
static const struct slip {
    const char *sign, *cause, *hint;
} slips[] = {
    {"duplicate object key", NULL, "a key may appear once in an object: remove or merge one"},
    {"unable to decode byte", "the file is not UTF-8", "save it as UTF-8"},
    {"near '/'", "JSON has no comments", "remove the comment"},
    {"near '#'", "JSON has no comments", "remove the comment, or name a YAML file .yaml"},
    {"near '''", "a string is in single quotes", "use double quotes"},
    {"near '\u201c'", "a string is in curly quotes", "use straight double quotes"},
    {"near '\u00a0'", "there is a no-break space", "replace it with an ordinary space"},
    {"near 'True'", "True has a capital letter", "write true"},
    {"near 'False'", "False has a capital letter", "write false"},
    {"near 'None'", "None is Python", "write null"},
    {"near 'NaN'", "JSON has no NaN", "write a number, or null for the default"},
    {"near 'Infinity'", "JSON has no Infinity", "write a number; 0 turns a limit off"},
    {"near '`'", "the text is in a Markdown fence", "remove the lines of backticks"},
    {"\\u0000", "a string holds a NUL character", "remove the \\u0000"},
    {"unexpected token near end of file", "the file is empty or ends early",
     "look for a missing value"},
    {"invalid escape", NULL, "write a backslash in a string as \\\\"},
    {"unexpected newline", "a string runs past the end of its line",
     "close it, or write the line break as \\n"},
    {"near end of file", "the file ends early", "look for an unclosed bracket or quote"},
    {"string or '}' expected", NULL, "a key is a string in double quotes"},
    {"'}' expected near '\"", "a comma is missing before this key", "add it after the last value"},
    {"']' expected near '\"", "a comma or a ] is missing before this string", "add it"},
    {"']' expected near '{", "a comma is missing before this object", "add it"},
    {"", NULL, "mend the JSON at that place; a YAML file's name ends in .yaml"},
};

// If the parser stopped at a bracket that follows a comma, the comma's line; otherwise 0.
static int trailing_comma_line(const char *text, const json_error_t *fault) {
    int at = fault->position - 1, line = fault->line;
    if (at < 0 || (text[at] != '}' && text[at] != ']') ||
        !strstr(fault->text, text[at] == '}' ? "near '}'" : "near ']'"))
        return 0;
    while (--at >= 0 && isspace((unsigned char)text[at]))
        line -= text[at] == '\n';
    return at >= 0 && text[at] == ',' ? line : 0;
}

static void explain(const char *path, const char *text, const json_error_t *fault,
                    struct error *error) {
    int comma_line = trailing_comma_line(text, fault);
    if (comma_line) {
        error_set(error, "%s, line %d: a trailing comma is not allowed in JSON", path, comma_line);
        error_hint(error, "remove the comma before the closing bracket");
        return;
    }
    const struct slip *slip = slips;
    while (!strstr(fault->text, slip->sign))
        slip++;
    error_set(error, "%s, line %d: not valid JSON: %s", path, fault->line,
              slip->cause ? slip->cause : fault->text);
    error_hint(error, "%s", slip->hint);
}

static json_t *parse_json(const char *path, const struct buffer *text, struct error *error) {
    json_error_t fault;
    json_t *document =
        json_loadb(text->data, text->bytes, JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, &fault);
    if (!document)
        explain(path, text->data, &fault, error);
    if (document && !json_is_object(document)) {
        json_decref(document);
        error_set(error, "%s: the file must hold one JSON object", path);
        error_hint(error, "put the keys between { and }");
        return NULL;
    }
    return document;
}

json_t *document_read(const char *path, json_t **lines, struct error *error) {
    struct buffer text = {0};
    json_t *document = NULL;
    if (file_read_text(path, DOCUMENT_LIMIT_BYTES, &text, error))
        document = yaml_has_extension(path) ? yaml_parse(path, &text, lines, error)
                                            : parse_json(path, &text, error);
    buffer_free(&text);
    return document;
}

json_t *document_value(const char *text) {
    json_t *value = json_loads(text, JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, NULL);
    return value ? value : json_string(text);
}

// The index that a part of a key stands for, or SIZE_MAX.
static size_t list_index(const json_t *list, const char *part) {
    if (part[0] && !part[strspn(part, "0123456789")])
        return strtoull(part, NULL, 10);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (document_is_word(json_object_get(json_array_get(list, i), "name"), part))
            return i;
    return SIZE_MAX;
}

static json_t *child_get(const json_t *parent, const char *part) {
    json_t *child = json_is_array(parent) ? json_array_get(parent, list_index(parent, part))
                                          : json_object_get(parent, part);
    return json_is_null(child) ? NULL : child;
}

char *document_indexed_key(const json_t *document, const char *key) {
    struct buffer indexed = {0};
    char *parts = text_copy(key), *rest = parts;
    for (const char *part; (part = strsep(&rest, "."));) {
        if (json_is_array(document))
            buffer_printf(&indexed, "%zu%s", list_index(document, part), rest ? "." : "");
        else
            buffer_printf(&indexed, "%s%s", part, rest ? "." : "");
        document = child_get(document, part);
    }
    free(parts);
    return indexed.data;
}

json_t *document_get(const json_t *document, const char *key) {
    char *parts = text_copy(key), *rest = parts;
    json_t *value = child_get(document, strsep(&rest, "."));
    while (value && rest)
        value = child_get(value, strsep(&rest, "."));
    free(parts);
    return value;
}

static bool child_set(json_t *parent, const char *part, json_t *child, struct error *error) {
    if (json_is_object(parent))
        return json_object_set(parent, part, child) == 0 ||
               error_set(error, "the key is not UTF-8");
    size_t index = list_index(parent, part), count = json_array_size(parent);
    if (index > count) {
        error_set(error, "the list has no item \"%s\"", part);
        return error_hint(error, "give an item's name, or an index from 0 to %zu", count);
    }
    if (index == count)
        json_array_append(parent, child);
    else
        json_array_set(parent, index, child);
    return true;
}

static bool is_model(const char *name) {
    const struct key *key = key_find(config_keys, name);
    return key && key->type == KEY_MODEL;
}

// Each pair is two ways to say one thing, so setting either in `training` drops both.
static void drop_alternatives(json_t *section, const char *section_name, const char *name) {
    static const char *const pairs[][2] = {{"steps", "epochs"}, {"warmup_steps", "warmup_ratio"}};
    for (size_t i = 0; i < COUNT_OF(pairs) && strcmp(section_name, "training") == 0; i++) {
        if (strcmp(name, pairs[i][0]) == 0 || strcmp(name, pairs[i][1]) == 0) {
            json_object_del(section, pairs[i][0]);
            json_object_del(section, pairs[i][1]);
        }
    }
}

// The object or list at `part`, made if there is none. `rest` is the key within it.
static json_t *child_open(json_t *parent, const char *part, const char *rest, struct error *error) {
    json_t *child = child_get(parent, part);
    if (json_is_object(child) || json_is_array(child))
        return child;
    if (child && !(json_is_string(child) && is_model(part))) {
        error_set(error, "%s is %s, which has no keys", part, document_excerpt(child).text);
        error_hint(error, "set it whole");
        return NULL;
    }
    json_t *made = isdigit((unsigned char)rest[0]) ? json_array() : json_object();
    if (child)
        json_object_set(made, "path", child);
    bool ok = child_set(parent, part, made, error);
    json_decref(made);
    return ok ? made : NULL;
}

bool document_set(json_t *document, const char *key, json_t *value, struct error *error) {
    char *parts = text_copy(key), *rest = parts;
    const char *section_name = "", *part = strsep(&rest, ".");
    json_t *parent = document;
    while (parent && rest) {
        parent = child_open(parent, part, rest, error);
        section_name = part;
        part = strsep(&rest, ".");
    }
    if (parent && !json_is_null(value))
        drop_alternatives(parent, section_name, part);
    bool ok = parent && child_set(parent, part, value, error);
    free(parts);
    return ok;
}

// Copies `from` into `into`, object by object. `section_name` is NULL at the top.
static void overlay(json_t *into, json_t *from, const char *section_name) {
    const char *name;
    json_t *value;
    if (section_name)
        json_object_foreach(from, name, value) drop_alternatives(into, section_name, name);
    json_object_foreach(from, name, value) {
        if (!json_is_object(value)) {
            json_object_set(into, name, value);
            continue;
        }
        if (!json_is_object(json_object_get(into, name)) || (!section_name && is_model(name)))
            json_object_set_new(into, name, json_object());
        overlay(json_object_get(into, name), value, section_name ? "" : name);
    }
}

json_t *document_override(json_t *base, json_t *job) {
    json_t *merged = json_object();
    overlay(merged, base, NULL);
    overlay(merged, job, NULL);
    return merged;
}

struct excerpt document_excerpt(const json_t *value) {
    struct excerpt excerpt;
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    INVARIANT(text);
    size_t bytes = strnlen(text, sizeof excerpt.text - sizeof "...");
    while (text_continues(text[bytes]))
        bytes--;
    snprintf(excerpt.text, sizeof excerpt.text, "%.*s%s", (int)bytes, text,
             text[bytes] ? "..." : "");
    free(text);
    return excerpt;
}

bool document_same(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b) && !(json_is_integer(a) && json_is_integer(b)))
        return fabs(json_number_value(a) - json_number_value(b)) <=
               1e-14 * fabs(json_number_value(a));
    if (json_is_array(a) && json_is_array(b)) {
        bool same = json_array_size(a) == json_array_size(b);
        for (size_t i = 0; same && i < json_array_size(a); i++)
            same = document_same(json_array_get(a, i), json_array_get(b, i));
        return same;
    }
    if (json_is_object(a) && json_is_object(b)) {
        bool same = json_object_size(a) == json_object_size(b);
        const char *name;
        json_t *value;
        json_object_foreach((json_t *)a, name, value) same =
            same && document_same(value, json_object_get(b, name));
        return same;
    }
    return json_equal(a, b);
}

bool document_is_word(const json_t *value, const char *word) {
    return json_is_string(value) && strcasecmp(json_string_value(value), word) == 0;
}
