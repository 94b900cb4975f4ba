// Turns a choice's tokens into its reply as they are drawn: text in whole characters, cut before
// the caller's stop text, and parsed.
#pragma once

#include "coordinator/config/config.h"
#include "coordinator/text/response.h"

// All that these point to must outlive the decoder.
struct turn_decoder_options {
    const struct tokenizer *tokenizer;
    const struct response_format *format; // NULL if all is content
    const json_t *tools;
    struct config_texts stop; // to cut at
    bool keeps_special;
    bool continues; // the reply goes on from the prompt's last word
};

struct turn_decoder {
    struct turn_decoder_options options;
    struct response_parser *parser; // NULL without a format
    struct response_texts plain;    // in its place

    // Tokens that are not yet text, after `settled` that are, since a token's text can depend on
    // the one before it.
    ARRAY(int32_t) window;
    size_t settled;
    struct buffer before, after; // scratch

    struct buffer text;
    size_t released; // the text from here on may be the start of a stop text
    bool has_hidden; // `text` lacks a token
};

void turn_decoder_init(struct turn_decoder *decoder, const struct turn_decoder_options *options,
                       const int32_t *prompt, size_t prompt_tokens);
void turn_decoder_free(struct turn_decoder *decoder);

void turn_decoder_add(struct turn_decoder *decoder, int32_t token, bool is_end_token);
// Passes on the text that is certain, which is all of it once the turn has `ended`.
void turn_decoder_release(struct turn_decoder *decoder, bool ended);

const struct response_texts *turn_decoder_texts(const struct turn_decoder *decoder);
