// Reads a model's reply as a message, with its reasoning and its tool calls, while it is sampled.
//
// A format is a `response_template` of transformers: fields, each with the patterns that open and
// close its regions of the text. Two things differ from their parser, so that what is streamed
// never has to be taken back. Several regions of content or of reasoning are joined, where theirs
// keeps the last; and if a call is malformed, the text of all the calls is added to the content.
#pragma once

#include "coordinator/text/tokenizer.h"

// A new reference to the tokenizer's own template, or else to the one that its chat template shows.
// For a model with neither calls nor reasoning, that is one in which all is content.
json_t *response_template_of(const struct tokenizer *tokenizer);

struct response_format;

struct response_format *response_format_new(const json_t *template, struct error *error);
void response_format_free(struct response_format *format); // takes NULL

bool response_format_has_calls(const struct response_format *format);
// Whether a field's patterns spell this text. A special token that none does is best left out.
bool response_format_mentions(const struct response_format *format, const char *text);

// Each only grows.
struct response_texts {
    struct buffer content, reasoning;
};

struct response_parser;

// `prompt` is the prompt or its end, which may have begun the reply. Calls are looked for only if
// `tools` is a list with something in it; their schemas give the arguments' types. The format and
// the tools must outlive the parser. All texts are UTF-8 in whole characters.
struct response_parser *response_parser_new(const struct response_format *format,
                                            const char *prompt, const json_t *tools);
void response_parser_free(struct response_parser *parser); // takes NULL

// The message does not depend on how the text is divided between calls of this.
void response_parser_feed(struct response_parser *parser, const char *text, size_t bytes);
const struct response_texts *response_parser_texts(const struct response_parser *parser);

// Ends the text, and returns a new message in the form of chat.h, whose calls' arguments are
// objects that jinja_append_json can write. If a call was malformed, `fault` says how, and
// otherwise its message is empty.
json_t *response_parser_finish(struct response_parser *parser, struct error *fault);
