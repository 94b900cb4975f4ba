// Walks, checks and mends UTF-8.
#include "coordinator/text/utf8.h"

#include <utf8proc.h>

#include "common/base/text.h"

static utf8proc_ssize_t character_bytes(const char *text, size_t bytes) {
    int32_t character;
    return utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)bytes, &character);
}

size_t utf8_valid_bytes(const char *text, size_t bytes) {
    size_t at = 0;
    while (at < bytes) {
        utf8proc_ssize_t width =
            (uint8_t)text[at] < 0x80 ? 1 : character_bytes(text + at, bytes - at);
        if (width < 0)
            break;
        at += width;
    }
    return at;
}

// How much of an invalid sequence one U+FFFD stands for: as much as could start a character.
static size_t broken_bytes(const char *text, size_t bytes) {
    char completed[4] = {text[0], '\x80', '\x80', '\x80'};
    size_t width = 1;
    for (; width < bytes && width < 3; width++) {
        completed[width] = text[width];
        if (character_bytes(completed, sizeof completed) < 0)
            break;
    }
    return width;
}

void utf8_append_mended(struct buffer *buffer, const char *text, size_t bytes) {
    for (size_t at = 0; at < bytes;) {
        size_t valid = utf8_valid_bytes(text + at, bytes - at);
        buffer_append(buffer, text + at, valid);
        at += valid;
        if (at < bytes) {
            buffer_append(buffer, UTF8_REPLACEMENT, 3);
            at += broken_bytes(text + at, bytes - at);
        }
    }
}

void utf8_append(struct buffer *buffer, int32_t character) {
    uint8_t bytes[4];
    buffer_append(buffer, bytes, utf8proc_encode_char(character, bytes));
}

int32_t utf8_next(const char *text, size_t *at) {
    int32_t character = (uint8_t)text[*at];
    utf8proc_ssize_t width =
        character < 0x80 ? 1 : utf8proc_iterate((const uint8_t *)text + *at, -1, &character);
    INVARIANT(width > 0);
    *at += width;
    return character;
}

int32_t utf8_previous(const char *text, size_t *at) {
    do
        --*at;
    while (text_continues(text[*at]));
    size_t start = *at;
    return utf8_next(text, &start);
}

size_t utf8_length(const char *text, size_t bytes) {
    size_t length = 0;
    for (size_t at = 0; at < bytes; at++)
        length += !text_continues(text[at]);
    return length;
}

bool utf8_is_space(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

size_t utf8_skip_space(const char *text, size_t start, size_t end) {
    for (size_t next = start; start < end && utf8_is_space(utf8_next(text, &next));)
        start = next;
    return start;
}

size_t utf8_trim_space(const char *text, size_t start, size_t end) {
    for (size_t next = end; start < end && utf8_is_space(utf8_previous(text, &next));)
        end = next;
    return end;
}
