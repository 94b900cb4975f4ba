// Questions about strings.
#pragma once

#include <stdbool.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static inline bool text_starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static inline bool text_ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

// Whether a byte of UTF-8 is not its character's first, so that a text cannot be cut before it.
static inline bool text_continues(char byte) {
    return (byte & 0xc0) == 0x80;
}
