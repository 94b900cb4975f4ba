// Token ids to text.
#include <ctype.h>
#include <string.h>

#include "coordinator/text/parts.h"
#include "coordinator/text/utf8.h"

// A name with a character outside the alphabet, as an added token may have, stands for itself.
static void append_spelled_bytes(struct buffer *bytes, struct piece name) {
    size_t before = bytes->bytes, end = before;
    buffer_append(bytes, name.text, name.bytes); // room enough, as no character is under a byte
    for (size_t at = 0; at < name.bytes;) {
        int32_t byte = vocabulary_character_byte(utf8_next(name.text, &at));
        if (byte < 0) {
            memcpy(bytes->data + before, name.text, name.bytes);
            return;
        }
        bytes->data[end++] = (char)byte;
    }
    bytes->data[bytes->bytes = end] = '\0';
}

// A large vocabulary is not in the cache, and the device waits while samples are decoded. This loop
// is short enough that its misses overlap.
static void prefetch_names(const struct vocabulary *vocabulary, const int32_t *ids, size_t count) {
    for (size_t index = 0; index < count; index++)
        if ((size_t)ids[index] < vocabulary->tokens.count)
            __builtin_prefetch(vocabulary->names.data + vocabulary->tokens.items[ids[index]].shown);
}

// Whether the name has the form <0x0A>.
static bool is_byte_token(struct piece name) {
    return name.bytes == 6 && memcmp(name.text, "<0x", 3) == 0 && isxdigit((uint8_t)name.text[3]) &&
           isxdigit((uint8_t)name.text[4]) && name.text[5] == '>';
}

// A run of byte tokens that is not valid as a whole gives U+FFFD for each of them.
static void flush_byte_tokens(struct buffer *bytes, struct buffer *text) {
    if (utf8_valid_bytes(bytes->data, bytes->bytes) == bytes->bytes)
        buffer_append(text, bytes->data, bytes->bytes);
    else
        for (size_t index = 0; index < bytes->bytes; index++)
            buffer_append(text, UTF8_REPLACEMENT, strlen(UTF8_REPLACEMENT));
    bytes->bytes = 0;
}

static void strip_start(const struct decoder *decoder, struct buffer *text, size_t start) {
    size_t end = start, bytes = strlen(decoder->strip);
    for (json_int_t count = 0;
         count < decoder->strip_count && strncmp(text->data + end, decoder->strip, bytes) == 0;
         count++)
        end += bytes;
    memmove(text->data + start, text->data + end, text->bytes + 1 - end);
    text->bytes -= end - start;
}

void tokenizer_decode(const struct tokenizer *tokenizer, const int32_t *ids, size_t count,
                      enum decode_mode mode, struct buffer *text) {
    const struct vocabulary *vocabulary = &tokenizer->vocabulary;
    const struct decoder *decoder = &tokenizer->pipeline.decoder;
    size_t start = text->bytes;
    struct buffer bytes = {0}; // not yet known to form characters
    struct rewrite rewrite = {0};
    bool first = true;
    prefetch_names(vocabulary, ids, count);
    for (size_t index = 0; index < count; index++) {
        if ((size_t)ids[index] >= vocabulary->tokens.count)
            continue;
        const struct token *token = &vocabulary->tokens.items[ids[index]];
        if (token->name_bytes == 0 || (token->special && mode == DECODE_SKIP_SPECIAL))
            continue;
        struct piece name = {.text = vocabulary->names.data + token->shown,
                             .bytes = token->shown_bytes};
        if (decoder->from)
            name = piece_replace(name, decoder->from,
                                 first && decoder->drop_in_first ? "" : decoder->to, &rewrite);
        if (decoder->separator && !first)
            buffer_append(text, decoder->separator, strlen(decoder->separator));
        first = false;
        if (decoder->byte_level) {
            append_spelled_bytes(&bytes, name);
        } else if (decoder->byte_fallback && is_byte_token(name)) {
            buffer_append(&bytes, &(uint8_t){strtol(name.text + 3, NULL, 16)}, 1);
        } else {
            flush_byte_tokens(&bytes, text);
            buffer_append(text, name.text, name.bytes);
        }
    }
    buffer_append(text, "", 0);
    if (decoder->byte_level)
        utf8_append_mended(text, bytes.data, bytes.bytes);
    else
        flush_byte_tokens(&bytes, text);
    if (decoder->strip)
        strip_start(decoder, text, start);
    buffer_free(&bytes);
    rewrite_free(&rewrite);
}
