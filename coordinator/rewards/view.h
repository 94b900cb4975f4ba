// A piece of someone else's text, which doubles as a cursor for reading it.
#pragma once

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

struct view {
    const char *start, *end;
};

static inline struct view view_of(const char *text) {
    return (struct view){text, text + strlen(text)};
}

static inline size_t view_bytes(struct view text) {
    return (size_t)(text.end - text.start);
}

// The first byte, or 0 at the end.
static inline int view_peek(struct view text) {
    return text.start < text.end ? (unsigned char)*text.start : 0;
}

static inline bool view_equal(struct view one, struct view other) {
    return view_bytes(one) == view_bytes(other) &&
           memcmp(one.start, other.start, view_bytes(one)) == 0;
}

// NULL if it is not there.
static inline const char *view_find(struct view text, const char *part) {
    return memmem(text.start, view_bytes(text), part, strlen(part));
}

// Moves past `start`, if the text starts with that.
static inline bool view_take(struct view *text, const char *start) {
    size_t bytes = strlen(start);
    if (bytes > view_bytes(*text) || memcmp(text->start, start, bytes) != 0)
        return false;
    text->start += bytes;
    return true;
}

// Moves past the first of `starts` that fits. A NULL ends them.
static inline bool view_take_any(struct view *text, const char *const *starts) {
    while (*starts && !view_take(text, *starts))
        starts++;
    return *starts != NULL;
}

// Moves past any bytes that are in `set`, and returns them.
static inline struct view view_skip(struct view *text, const char *set) {
    const char *start = text->start;
    while (view_peek(*text) && strchr(set, view_peek(*text)))
        text->start++;
    return (struct view){start, text->start};
}

static inline struct view view_trim(struct view text) {
    while (isspace(view_peek(text)))
        text.start++;
    while (text.start < text.end && isspace((unsigned char)text.end[-1]))
        text.end--;
    return text;
}

#define VIEW_DIGITS "0123456789"
#define VIEW_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define VIEW_SPACES " \t\r\n"
