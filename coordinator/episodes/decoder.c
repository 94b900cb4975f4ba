// Incremental decoding, at a cost for each token that does not grow with the reply.
#include "coordinator/episodes/decoder.h"

#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/text/utf8.h"

enum { HEADER_TOKENS = 64 }; // no generation prompt is longer

static void decode(const struct turn_decoder *decoder, const int32_t *ids, size_t count,
                   struct buffer *text) {
    text->bytes = 0;
    tokenizer_decode(decoder->options.tokenizer, ids, count, DECODE_KEEP_SPECIAL, text);
}

void turn_decoder_init(struct turn_decoder *decoder, const struct turn_decoder_options *options,
                       const int32_t *prompt, size_t prompt_tokens) {
    *decoder = (struct turn_decoder){.options = *options, .settled = options->continues};
    ARRAY_APPEND(&decoder->window, prompt + prompt_tokens - 1, decoder->settled);
    buffer_clear(&decoder->text);
    buffer_clear(&decoder->plain.content);
    if (!options->format)
        return;
    size_t header = options->continues ? 0 : smaller((int64_t)prompt_tokens, HEADER_TOKENS);
    decode(decoder, prompt + prompt_tokens - header, header, &decoder->before);
    decoder->parser = response_parser_new(options->format, decoder->before.data, options->tools);
}

void turn_decoder_free(struct turn_decoder *decoder) {
    response_parser_free(decoder->parser);
    buffer_free(&decoder->plain.content);
    ARRAY_FREE(&decoder->window);
    buffer_free(&decoder->before);
    buffer_free(&decoder->after);
    buffer_free(&decoder->text);
}

// Makes text of the window's new tokens, unless they end within a character.
static void settle(struct turn_decoder *decoder, bool ended) {
    struct buffer *before = &decoder->before, *after = &decoder->after;
    int32_t *ids = decoder->window.items;
    size_t fresh = decoder->window.count - decoder->settled, mark = strlen(UTF8_REPLACEMENT);
    if (!fresh)
        return;
    decode(decoder, ids, decoder->window.count, after);
    if (!ended && after->bytes >= mark &&
        memcmp(after->data + after->bytes - mark, UTF8_REPLACEMENT, mark) == 0)
        return;
    decode(decoder, ids, decoder->settled, before);
    if (after->bytes < before->bytes || memcmp(after->data, before->data, before->bytes) != 0) {
        before->bytes = 0; // a broken character has changed how the earlier tokens read
        decode(decoder, ids + decoder->settled, fresh, after);
    }
    buffer_append(&decoder->text, after->data + before->bytes, after->bytes - before->bytes);
    memmove(ids, ids + decoder->settled, fresh * sizeof *ids);
    decoder->window.count = decoder->settled = fresh;
}

static bool is_hidden(struct turn_decoder *decoder, int32_t token, bool is_end_token) {
    const struct turn_decoder_options *options = &decoder->options;
    if (token >= tokenizer_size(options->tokenizer)) // models pad their vocabularies
        return true;
    if (options->keeps_special ||
        !(is_end_token || tokenizer_is_special(options->tokenizer, token)))
        return false;
    decode(decoder, &token, 1, &decoder->after);
    return !options->format || !response_format_mentions(options->format, decoder->after.data);
}

void turn_decoder_add(struct turn_decoder *decoder, int32_t token, bool is_end_token) {
    if (is_hidden(decoder, token, is_end_token)) {
        decoder->has_hidden = true;
        return;
    }
    ARRAY_PUSH(&decoder->window, token);
    settle(decoder, false);
}

// The first place at which a stop text is, or may turn out to be.
static size_t find_stop(const struct turn_decoder *decoder, bool ended) {
    const struct config_texts *stop = &decoder->options.stop;
    const struct buffer *text = &decoder->text;
    for (size_t at = decoder->released; stop->count && at < text->bytes; at++) {
        for (size_t i = 0; i < stop->count; i++) {
            size_t bytes = strlen(stop->items[i]), rest = text->bytes - at;
            if ((bytes <= rest || !ended) &&
                memcmp(text->data + at, stop->items[i], bytes < rest ? bytes : rest) == 0)
                return at;
        }
    }
    return text->bytes;
}

void turn_decoder_release(struct turn_decoder *decoder, bool ended) {
    if (ended)
        settle(decoder, true);
    const char *start = decoder->text.data + decoder->released;
    size_t bytes = find_stop(decoder, ended) - decoder->released;
    decoder->released += bytes;
    if (decoder->parser)
        response_parser_feed(decoder->parser, start, bytes);
    else
        buffer_append(&decoder->plain.content, start, bytes);
}

const struct response_texts *turn_decoder_texts(const struct turn_decoder *decoder) {
    return decoder->parser ? response_parser_texts(decoder->parser) : &decoder->plain;
}
