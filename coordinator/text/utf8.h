// Walks, checks and mends UTF-8.
#pragma once

#include "common/base/memory.h"

#define UTF8_REPLACEMENT "\xef\xbf\xbd"

// The length of the longest start of the text that is valid.
size_t utf8_valid_bytes(const char *text, size_t bytes);

// Appends the text with one U+FFFD for each broken or unfinished character.
void utf8_append_mended(struct buffer *buffer, const char *text, size_t bytes);

void utf8_append(struct buffer *buffer, int32_t character);

// The rest take valid text. These two return the character after or before `*at`, and move over it.
int32_t utf8_next(const char *text, size_t *at);
int32_t utf8_previous(const char *text, size_t *at);

size_t utf8_length(const char *text, size_t bytes); // in characters

bool utf8_is_space(int32_t character); // Unicode's White_Space

// Where the white space that starts at `start` ends, and where that which ends at `end` starts.
size_t utf8_skip_space(const char *text, size_t start, size_t end);
size_t utf8_trim_space(const char *text, size_t start, size_t end);
