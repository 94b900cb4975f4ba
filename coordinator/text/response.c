// Divides a reply into regions as it arrives. Text is held back for as long as a delimiter may
// start in it, which PCRE2's partial matching tells.
#include <string.h>

#include "coordinator/text/message.h"
#include "coordinator/text/response_format.h"
#include "coordinator/text/utf8.h"

struct region {
    const struct response_field *field; // NULL where text is discarded
    bool delimited;                     // it has been opened by a pattern
    size_t opening, start;              // where that pattern and the body start
    size_t shown;                       // the body before this is in `texts`, or is stripped
    bool begun;                         // some of it is in `texts`
};

struct response_parser {
    const struct response_format *format;
    const json_t *tools;
    pcre2_match_data *match;

    struct buffer text;
    size_t at; // the text before this is divided
    struct region region;
    json_t *groups; // of the region's delimiters

    struct response_texts texts;
    json_t *calls;
    struct buffer calls_text; // their regions, delimiters and all
    struct error fault;
};

struct delimiter {
    const pcre2_code *pattern;          // NULL if there is none
    const struct response_field *opens; // NULL if it closes the region
    size_t start, end;
};

static int find(struct response_parser *parser, const pcre2_code *pattern, size_t from,
                uint32_t options) {
    return pcre2_match(pattern, (PCRE2_SPTR)parser->text.data, parser->text.bytes, from,
                       options | PCRE2_NO_UTF_CHECK, parser->match, NULL);
}

// Keeps the earliest delimiter, and of those the longest. `*held` is the first place at which one
// may yet start.
static void consider(struct response_parser *parser, struct delimiter candidate, bool ended,
                     struct delimiter *best, size_t *held) {
    if (!candidate.pattern)
        return;
    int found = find(parser, candidate.pattern, parser->at, ended ? 0 : PCRE2_PARTIAL_HARD);
    const size_t *range = pcre2_get_ovector_pointer(parser->match);
    if (found == PCRE2_ERROR_PARTIAL && range[0] < *held)
        *held = range[0];
    if (found <= 0)
        return;
    candidate.start = range[0];
    candidate.end = range[1];
    if (!best->pattern || candidate.start < best->start ||
        (candidate.start == best->start && candidate.end > best->end))
        *best = candidate;
}

static struct delimiter next_delimiter(struct response_parser *parser, bool ended, size_t *held) {
    const struct response_format *format = parser->format;
    struct delimiter best = {0};
    *held = parser->text.bytes;
    for (size_t i = 0; !parser->region.delimited && i < format->fields.count; i++) {
        const struct response_field *field = &format->fields.items[i];
        if (field->use != FIELD_CALLS || json_array_size(parser->tools))
            consider(parser, (struct delimiter){.pattern = field->open, .opens = field}, ended,
                     &best, held);
    }
    if (parser->region.field)
        consider(parser, (struct delimiter){.pattern = parser->region.field->close}, ended, &best,
                 held);
    return ended || best.start < *held ? best : (struct delimiter){0};
}

// Takes the text before `end` into the region.
static void extend_region(struct response_parser *parser, size_t end) {
    struct region *region = &parser->region;
    const struct response_field *field = region->field;
    parser->at = end;
    if (!field || (field->use != FIELD_CONTENT && field->use != FIELD_REASONING))
        return;
    const char *text = parser->text.data;
    bool strips = response_strips(json_object_get(field->spec, "content_args"));
    if (strips && !region->begun)
        region->shown = utf8_skip_space(text, region->shown, end);
    if (strips)
        end = utf8_trim_space(text, region->shown, end);
    if (end == region->shown)
        return;
    struct buffer *shown =
        field->use == FIELD_CONTENT ? &parser->texts.content : &parser->texts.reasoning;
    const json_t *join = json_object_get(field->spec, "join");
    if (!region->begun && shown->bytes && join)
        string_append(shown, join);
    else if (!region->begun && shown->bytes && strips)
        buffer_push(shown, '\n');
    buffer_append(shown, text + region->shown, end - region->shown);
    region->shown = end;
    region->begun = true;
}

// The body ends at `at`, and its closing delimiter at `end`.
static void close_region(struct response_parser *parser, size_t end) {
    const struct region *region = &parser->region;
    const char *text = parser->text.data;
    bool is_empty = !region->delimited && parser->at == region->start;
    if (region->field && region->field->use == FIELD_CALLS && !is_empty) {
        buffer_append(&parser->calls_text, text + region->opening, end - region->opening);
        if (!parser->fault.message[0])
            response_read_calls(region->field, text + region->start, parser->at - region->start,
                                parser->groups, parser->tools, parser->calls, &parser->fault);
    }
    json_object_clear(parser->groups);
    parser->region = (struct region){
        .field = parser->format->implicit, .opening = end, .start = end, .shown = end};
    parser->at = end;
}

static void take_delimiter(struct response_parser *parser, struct delimiter delimiter) {
    size_t from = parser->at;
    extend_region(parser, delimiter.start);
    if (delimiter.opens)
        close_region(parser, delimiter.start);
    if (find(parser, delimiter.pattern, from, 0) > 0)
        response_read_groups(delimiter.pattern, parser->match, parser->text.data, parser->groups);
    if (!delimiter.opens) {
        close_region(parser, delimiter.end);
        return;
    }
    parser->region = (struct region){.field = delimiter.opens,
                                     .delimited = true,
                                     .opening = delimiter.start,
                                     .start = delimiter.end,
                                     .shown = delimiter.end};
    parser->at = delimiter.end;
}

static void divide(struct response_parser *parser, bool ended) {
    enum { MAX_EMPTY = 4 }; // delimiters in one place; more would go round for ever
    size_t held = parser->at;
    for (int empty = 0; empty < MAX_EMPTY;) {
        struct delimiter delimiter = next_delimiter(parser, ended, &held);
        if (!delimiter.pattern) {
            extend_region(parser, held);
            return;
        }
        empty = delimiter.end == parser->at ? empty + 1 : 0;
        take_delimiter(parser, delimiter);
    }
}

// What follows the anchor's last match; nothing, if there is none.
static const char *start_of_reply(struct response_parser *parser, const char *prompt) {
    size_t bytes = strlen(prompt), start = bytes;
    uint32_t options = PCRE2_NO_UTF_CHECK;
    for (size_t at = 0; pcre2_match(parser->format->anchor, (PCRE2_SPTR)prompt, bytes, at, options,
                                    parser->match, NULL) > 0;
         options |= PCRE2_NOTEMPTY_ATSTART)
        start = at = pcre2_get_ovector_pointer(parser->match)[1];
    return prompt + start;
}

struct response_parser *response_parser_new(const struct response_format *format,
                                            const char *prompt, const json_t *tools) {
    struct response_parser *parser = NEW(struct response_parser, 1);
    *parser = (struct response_parser){.format = format,
                                       .tools = tools,
                                       .match = pcre2_match_data_create(RESPONSE_MAX_GROUPS, NULL),
                                       .region = {.field = format->implicit},
                                       .groups = json_object(),
                                       .calls = json_array()};
    buffer_clear(&parser->texts.content);
    buffer_clear(&parser->texts.reasoning);
    const char *start = start_of_reply(parser, prompt);
    response_parser_feed(parser, start, strlen(start));
    return parser;
}

void response_parser_free(struct response_parser *parser) {
    if (!parser)
        return;
    pcre2_match_data_free(parser->match);
    buffer_free(&parser->text);
    buffer_free(&parser->texts.content);
    buffer_free(&parser->texts.reasoning);
    buffer_free(&parser->calls_text);
    json_decref(parser->groups);
    json_decref(parser->calls);
    free(parser);
}

void response_parser_feed(struct response_parser *parser, const char *text, size_t bytes) {
    buffer_append(&parser->text, text, bytes);
    divide(parser, false);
}

const struct response_texts *response_parser_texts(const struct response_parser *parser) {
    return &parser->texts;
}

json_t *response_parser_finish(struct response_parser *parser, struct error *fault) {
    divide(parser, true);
    extend_region(parser, parser->text.bytes);
    close_region(parser, parser->text.bytes);
    struct buffer *content = &parser->texts.content, *reasoning = &parser->texts.reasoning;
    *fault = parser->fault;
    // The cause may quote a character in part.
    fault->message[utf8_valid_bytes(fault->message, strlen(fault->message))] = '\0';
    if (fault->message[0])
        buffer_append(content, parser->calls_text.data, parser->calls_text.bytes);
    json_t *message =
        json_pack("{ss ss%}", "role", "assistant", "content", content->data, content->bytes);
    if (reasoning->bytes)
        json_object_set_new(message, "reasoning_content",
                            json_stringn(reasoning->data, reasoning->bytes));
    if (!fault->message[0] && json_array_size(parser->calls))
        json_object_set(message, "tool_calls", parser->calls);
    return message;
}
