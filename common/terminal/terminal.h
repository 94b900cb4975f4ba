// Standard error, for people. No text that passes through here acts as a control code.
//
// On a terminal a status of a few lines stays below all else. The cursor rests at its start, so
// whatever is written next replaces it, and nothing has to remember that it is there.
#pragma once

#include <stdio.h>

#include "common/base/memory.h"

bool terminal_is_live(FILE *stream); // a terminal that can redraw

// Appends the text with each control character and broken byte spelt out, as \x1b. Line ends and
// tabs stay, unless it is to be `one_line`.
void terminal_escape(struct buffer *buffer, const char *text, bool one_line);

void terminal_line(const char *format, ...) PRINTF_LIKE(1); // adds the line's end
void terminal_text(const char *text);                       // whole lines
void terminal_error(const struct error *error);
void terminal_status(const char *text); // only when live; "" removes it

struct phrase {
    char text[80];
};

struct phrase phrase_count(int64_t count);     // "12,345"
struct phrase phrase_bytes(int64_t bytes);     // "1.2 GiB"
struct phrase phrase_duration(double seconds); // "85 ms", "4.2 s", "3m 20s", "2h 05m"
struct phrase phrase_bar(double share);
