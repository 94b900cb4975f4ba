// Fuzzes the parser of replies. The input's first line is a response template, or else a chat
// template from which a format is told. The rest is the reply.
#include <string.h>

#include "common/base/text.h"
#include "coordinator/text/parts.h"
#include "coordinator/text/response.h"
#include "coordinator/text/utf8.h"
#include "tests/fuzz/fuzz.h"

static const char tools_text[] =
    "[{\"name\": \"f\", \"parameters\": {\"properties\": {\"i\": {\"type\": \"integer\"}, \"n\": "
    "{\"type\": [\"number\", \"boolean\"], \"nullable\": true}, \"a\": {\"anyOf\": [{\"type\": "
    "\"array\"}, {\"type\": \"object\"}, {\"type\": \"string\"}]}}}}]";

static json_t *parse(const struct response_format *format, const json_t *tools, const char *text,
                     size_t bytes, size_t piece_bytes) {
    struct response_parser *parser = response_parser_new(format, "assistant\n", tools);
    for (size_t at = 0, end; at < bytes; at = end) {
        end = piece_bytes < bytes - at ? at + piece_bytes : bytes;
        while (end < bytes && text_continues(text[end]))
            end++;
        response_parser_feed(parser, text + at, end - at);
    }
    json_t *message = response_parser_finish(parser, &(struct error){0});
    INVARIANT(json_is_string(json_object_get(message, "content")));
    response_parser_free(parser);
    return message;
}

static json_t *template_from_signs(char *source) {
    struct template_file file = {.source = source};
    return response_template_of(&(struct tokenizer){.files.templates = {&file, 1, 1}});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    const char *text = (const char *)data, *line_end = bytes ? memchr(text, '\n', bytes) : NULL;
    if (!line_end || utf8_valid_bytes(text, bytes) < bytes)
        return 0;
    char *line = text_format("%.*s", (int)(line_end - text), text);
    bool is_known = line[0] != '{';
    json_t *template = is_known ? template_from_signs(line) : json_loads(line, 0, NULL);
    struct response_format *format = response_format_new(template, &(struct error){0});
    INVARIANT(format || !is_known);
    if (format) {
        json_t *tools = json_loads(tools_text, 0, NULL);
        size_t reply_bytes = text + bytes - line_end - 1;
        json_t *whole = parse(format, tools, line_end + 1, reply_bytes, bytes);
        json_t *streamed = parse(format, tools, line_end + 1, reply_bytes, 1);
        INVARIANT(!is_known || json_equal(whole, streamed));
        json_decref(whole);
        json_decref(streamed);
        json_decref(tools);
    }
    response_format_free(format);
    json_decref(template);
    free(line);
    return 0;
}
