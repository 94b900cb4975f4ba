// Builds JSON from libyaml's events.
//
// An alias shares its anchor's value until the whole file has been measured, so a file that would
// expand past the limits is refused before any of it is copied.
//
// The lines are a tree of the document's shape. A node of it is [line, {key or index: node}].
#include "coordinator/config/yaml_file.h"

#include <strings.h>
#include <yaml.h>

#include "common/base/text.h"
#include "coordinator/config/yaml_scalar.h"

struct node {
    json_t *value;
    json_t *lines; // of its members, by key or index; NULL for a scalar
    size_t bytes;  // with aliases expanded: its text, and one for each value
    int height;    // levels of lists and mappings
};

struct reader {
    const char *path;
    const struct buffer *text;
    yaml_parser_t parser;
    yaml_event_t event;        // the one in hand
    json_t *values;            // owns all that the nodes point to
    ARRAY(struct node) shared; // those that have an anchor
    json_t *anchors;           // name: index in `shared`
    size_t alias_bytes;
};

// The first row whose `sign` is in libyaml's message gives the hint.
static const struct slip {
    const char *sign, *hint;
} slips[] = {
    {"UTF-", "save the file as UTF-8"},
    {"control characters", "remove it, or write it as an escape in double quotes"},
    {"tab character", "indent with spaces"},
    {"cannot start any token",
     "indent with spaces, remove any Markdown fence, and quote text that starts with @, % or `"},
    {"mapping values", "line up the keys of a section, and quote text that holds \": \""},
    {"expected ':'", "write KEY: VALUE, with a plain space after the colon"},
    {"escape", "text with backslashes goes in single quotes"},
    {"hexdecimal", "text with backslashes goes in single quotes"},
    {"end of stream", "close the quote"},
    {"expected ',' or", "add the comma, or close the bracket"},
    {"alphabetic or numeric", "quote text that starts with * or &"},
    {"",
     "line up the keys of a section, and quote the whole of a text that starts with {, [ or \""},
};

static int event_line(const struct reader *reader) {
    return (int)reader->event.start_mark.line + 1;
}

static bool name_line(const struct reader *reader, int line, struct error *error) {
    return error_context(error, "%s, line %d", reader->path, line);
}

static bool refuse(const struct reader *reader, int line, const char *cause, const char *hint,
                   struct error *error) {
    error_set(error, "%s", cause);
    error_hint(error, "%s", hint);
    return name_line(reader, line, error);
}

static bool explain_syntax(const struct reader *reader, struct error *error) {
    const yaml_parser_t *parser = &reader->parser;
    INVARIANT(parser->problem);
    size_t line = parser->problem_mark.line + 1, start = parser->context_mark.line + 1;
    if (parser->error == YAML_READER_ERROR) // which has an offset and no mark
        for (size_t i = 0; i < parser->problem_offset && i < reader->text->bytes; i++)
            line += reader->text->data[i] == '\n';
    const struct slip *slip = slips;
    while (!strstr(parser->problem, slip->sign))
        slip++;
    if (parser->context && start != line)
        error_set(error, "not valid YAML: %s, %s that starts on line %zu", parser->problem,
                  parser->context, start);
    else
        error_set(error, "not valid YAML: %s", parser->problem);
    error_hint(error, "%s", slip->hint);
    return name_line(reader, (int)line, error);
}

static bool advance(struct reader *reader, struct error *error) {
    yaml_event_delete(&reader->event);
    return yaml_parser_parse(&reader->parser, &reader->event) || explain_syntax(reader, error);
}

static json_t *keep(struct reader *reader, json_t *value) {
    json_array_append_new(reader->values, value);
    return value;
}

static bool check_depth(const struct reader *reader, int depth, struct error *error) {
    if (depth <= YAML_MAX_DEPTH)
        return true;
    error_set(error, "lists and mappings are nested more than %d deep", YAML_MAX_DEPTH);
    error_hint(error, "look for brackets that are not closed");
    return name_line(reader, event_line(reader), error);
}

static bool read_alias(struct reader *reader, int depth, struct node *node, struct error *error) {
    const char *name = (const char *)reader->event.data.alias.anchor;
    const json_t *index = json_object_get(reader->anchors, name);
    if (!index) {
        error_set(error, "*%.100s names no anchor that ends before it", name);
        error_hint(error, "mark an earlier value with &%.100s, or put the text in quotes", name);
        return name_line(reader, event_line(reader), error);
    }
    *node = reader->shared.items[json_integer_value(index)];
    reader->alias_bytes += node->bytes;
    if (reader->alias_bytes > YAML_MAX_ALIAS_BYTES) {
        error_set(error, "the aliases expand to more than %d MiB", YAML_MAX_ALIAS_BYTES >> 20);
        error_hint(error, "use fewer aliases of values that hold aliases");
        return name_line(reader, event_line(reader), error);
    }
    return check_depth(reader, depth + node->height, error);
}

// `as_key` keeps a plain scalar as text, since JSON has no other keys.
static bool read_scalar(struct reader *reader, bool as_key, struct node *node,
                        struct error *error) {
    const yaml_event_t *event = &reader->event;
    const char *text = (const char *)event->data.scalar.value;
    if (strlen(text) != event->data.scalar.length)
        return refuse(reader, event_line(reader), "a string holds a NUL character", "remove it",
                      error);
    bool plain = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE && !as_key;
    json_t *value = yaml_scalar(text, (const char *)event->data.scalar.tag, plain, error);
    *node = (struct node){.value = keep(reader, value), .bytes = strlen(text) + 1};
    return value || name_line(reader, event_line(reader), error);
}

static bool read_node(struct reader *reader, int depth, bool as_key, struct node *node,
                      struct error *error);

static bool open_collection(struct reader *reader, int depth, const yaml_char_t *tag,
                            struct node *node, struct error *error) {
    bool is_list = reader->event.type == YAML_SEQUENCE_START_EVENT;
    *node = (struct node){keep(reader, is_list ? json_array() : json_object()),
                          keep(reader, json_object()), .bytes = 1, .height = 1};
    if (tag && strcmp((const char *)tag, is_list ? YAML_SEQ_TAG : YAML_MAP_TAG) != 0) {
        yaml_refuse_tag((const char *)tag, error);
        return name_line(reader, event_line(reader), error);
    }
    return check_depth(reader, depth + 1, error);
}

static void add_member(struct node *parent, const char *name, int line, const struct node *member) {
    json_object_set_new(parent->lines, name, json_pack("[iO?]", line, member->lines));
    parent->bytes += member->bytes;
    if (member->height >= parent->height)
        parent->height = member->height + 1;
}

static bool read_list(struct reader *reader, int depth, struct node *list, struct error *error) {
    if (!open_collection(reader, depth, reader->event.data.sequence_start.tag, list, error))
        return false;
    while (advance(reader, error)) {
        if (reader->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        int line = event_line(reader);
        struct node item = {0};
        if (!read_node(reader, depth + 1, false, &item, error))
            return false;
        char index[24];
        snprintf(index, sizeof index, "%zu", json_array_size(list->value));
        add_member(list, index, line, &item);
        json_array_append(list->value, item.value);
    }
    return false;
}

// Replaces the key << with the keys of the mappings that it holds. The mapping's own keys win, and
// then those of the earlier mapping.
static bool merge(struct reader *reader, struct node *mapping, struct error *error) {
    json_t *sources = keep(reader, json_incref(json_object_get(mapping->value, "<<")));
    json_t *place = keep(reader, json_incref(json_object_get(mapping->lines, "<<")));
    json_object_del(mapping->value, "<<");
    bool is_list = json_is_array(sources);
    for (size_t i = 0; i < (is_list ? json_array_size(sources) : 1); i++) {
        char index[24];
        snprintf(index, sizeof index, "%zu", i);
        json_t *source = is_list ? json_array_get(sources, i) : sources;
        json_t *source_place = is_list ? json_object_get(json_array_get(place, 1), index) : place;
        if (!json_is_object(source))
            return refuse(reader, (int)json_integer_value(json_array_get(place, 0)),
                          "<< takes a mapping or a list of mappings", "write <<: *ANCHOR", error);
        json_object_update_missing(mapping->value, source);
        json_object_update_missing(mapping->lines, json_array_get(source_place, 1));
    }
    return true;
}

static bool read_pair(struct reader *reader, int depth, struct node *mapping, struct error *error) {
    int line = event_line(reader);
    struct node key = {0}, value = {0};
    if (!read_node(reader, depth + 1, true, &key, error))
        return false;
    const char *name = json_string_value(key.value);
    if (!name)
        return refuse(reader, line, "a key is not text",
                      "put a value that starts with {{ in quotes", error);
    const json_t *earlier = json_object_get(mapping->lines, name);
    if (earlier) {
        error_set(error, "the key %.100s is also on line %d", name,
                  (int)json_integer_value(json_array_get(earlier, 0)));
        error_hint(error, "a key may appear once in a mapping: remove or merge one");
        return name_line(reader, line, error);
    }
    if (!advance(reader, error) || !read_node(reader, depth + 1, false, &value, error))
        return false;
    mapping->bytes += key.bytes;
    add_member(mapping, name, line, &value);
    json_object_set(mapping->value, name, value.value);
    return true;
}

static bool read_mapping(struct reader *reader, int depth, struct node *mapping,
                         struct error *error) {
    if (!open_collection(reader, depth, reader->event.data.mapping_start.tag, mapping, error))
        return false;
    while (advance(reader, error)) {
        if (reader->event.type == YAML_MAPPING_END_EVENT)
            return !json_object_get(mapping->value, "<<") || merge(reader, mapping, error);
        if (!read_pair(reader, depth, mapping, error))
            return false;
    }
    return false;
}

// Reads the node that starts at the event in hand, and stops at its last event. `depth` counts the
// lists and mappings round it.
static bool read_node(struct reader *reader, int depth, bool as_key, struct node *node,
                      struct error *error) {
    const yaml_event_t *event = &reader->event;
    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(reader, depth, node, error);
    bool is_scalar = event->type == YAML_SCALAR_EVENT;
    bool is_list = event->type == YAML_SEQUENCE_START_EVENT;
    const yaml_char_t *name = is_scalar ? event->data.scalar.anchor
                              : is_list ? event->data.sequence_start.anchor
                                        : event->data.mapping_start.anchor;
    char *anchor = name ? text_copy((const char *)name) : NULL; // outlives the event
    bool ok = is_scalar ? read_scalar(reader, as_key, node, error)
              : is_list ? read_list(reader, depth, node, error)
                        : read_mapping(reader, depth, node, error);
    if (ok && anchor) {
        json_object_set_new(reader->anchors, anchor,
                            json_integer((json_int_t)reader->shared.count));
        ARRAY_PUSH(&reader->shared, *node);
    }
    free(anchor);
    return ok;
}

// Empty documents, such as a --- on the last line makes, are passed over.
static bool read_stream(struct reader *reader, struct node *top, struct error *error) {
    while (advance(reader, error)) {
        if (reader->event.type == YAML_STREAM_END_EVENT)
            return top->value || refuse(reader, 1, "the file is empty", "add the keys", error);
        if (reader->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        int line = event_line(reader);
        struct node node = {0};
        if (!advance(reader, error) || !read_node(reader, 0, false, &node, error))
            return false;
        if (json_is_null(node.value))
            continue;
        if (top->value)
            return refuse(reader, line, "a second document starts here",
                          "remove the ---; several jobs go in a pipeline", error);
        if (!json_is_object(node.value))
            return refuse(reader, line, "the file must hold one mapping",
                          "write KEY: VALUE on each line, with a plain space after the colon",
                          error);
        *top = node;
    }
    return false;
}

// Keys at the top that start with x- are only a place for anchors, as in Docker Compose.
static void drop_extensions(json_t *document) {
    const char *name;
    json_t *value;
    void *next;
    json_object_foreach_safe(document, next, name, value) {
        if (text_starts_with(name, "x-"))
            json_object_del(document, name);
    }
}

json_t *yaml_parse(const char *path, const struct buffer *text, json_t **lines,
                   struct error *error) {
    struct reader reader = {
        .path = path, .text = text, .values = json_array(), .anchors = json_object()};
    bool has_memory = yaml_parser_initialize(&reader.parser);
    INVARIANT(has_memory);
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text->data, text->bytes);
    struct node top = {0};
    json_t *document = NULL;
    if (read_stream(&reader, &top, error)) {
        drop_extensions(top.value);
        document = json_deep_copy(top.value);
        if (lines)
            *lines = json_deep_copy(top.lines);
    }
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    ARRAY_FREE(&reader.shared);
    json_decref(reader.anchors);
    json_decref(reader.values);
    return document;
}

bool yaml_has_extension(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && (strcasecmp(dot, ".yaml") == 0 || strcasecmp(dot, ".yml") == 0);
}

// A key that a user has typed may itself hold dots, so the whole is tried before its first part.
static json_t *find_place(const json_t *lines, const char *key) {
    json_t *place = json_object_get(lines, key);
    const char *dot = strchr(key, '.');
    if (place || !dot || !lines)
        return place;
    char *first = text_format("%.*s", (int)(dot - key), key);
    place = find_place(json_array_get(json_object_get(lines, first), 1), dot + 1);
    free(first);
    return place;
}

int yaml_line(const json_t *lines, const char *key) {
    return (int)json_integer_value(json_array_get(find_place(lines, key), 0));
}

void yaml_forget_lines(json_t *lines, const char *key) {
    json_array_clear(find_place(lines, key));
}
