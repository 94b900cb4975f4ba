// Fills in and prints errors.
#include "common/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

// Sets the message to the formatted text and `cause`. Either may point into the old message. One
// that is too long loses its middle, since the cause comes last.
static void compose(struct error *error, const char *cause, const char *format, va_list arguments) {
    enum { ROOM = sizeof error->message, HALF = ROOM / 2 - 8 };
    char text[16 * ROOM];
    vsnprintf(text, sizeof text, format, arguments);
    if (cause[0]) {
        size_t length = strlen(text);
        snprintf(text + length, sizeof text - length, ": %s", cause);
    }
    memset(error->message, 0, ROOM); // errors travel whole in messages
    size_t bytes = strlen(text), head = HALF, tail = bytes - HALF;
    if (bytes < ROOM) {
        memcpy(error->message, text, bytes + 1);
        return;
    }
    while (head > 0 && text_continues(text[head]))
        head--;
    while (text_continues(text[tail]))
        tail++;
    snprintf(error->message, ROOM, "%.*s...%.*s", (int)head, text, HALF, text + tail);
}

bool error_set(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, "", format, arguments);
    va_end(arguments);
    memset(error->hint, 0, sizeof error->hint);
    return false;
}

static const char *remedy_for(int code) {
    switch (code) {
    case ENOENT:
        return "check the path, and that the file has been made or downloaded";
    case ENOTDIR:
        return "a file stands where a folder should: move it, or choose another path";
    case ENAMETOOLONG:
        return "choose a shorter name";
    case EISDIR:
        return "name a file, not a folder";
    case EACCES:
    case EROFS:
        return "give this user access to it, or choose another path";
    case ENOSPC:
    case EDQUOT:
        return "free some space there, or choose another disk";
    default:
        return "";
    }
}

bool error_system(struct error *error, const char *format, ...) {
    int code = errno;
    va_list arguments;
    va_start(arguments, format);
    compose(error, strerror(code), format, arguments);
    va_end(arguments);
    return error_hint(error, "%s", remedy_for(code));
}

bool error_hint(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->hint, sizeof error->hint, format, arguments);
    va_end(arguments);
    return false;
}

bool error_context(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, error->message, format, arguments);
    va_end(arguments);
    return false;
}

void error_print(const struct error *error) {
    fprintf(stderr, "error: %s\n", error->message);
    if (error->hint[0])
        fprintf(stderr, "hint: %s\n", error->hint);
}

void invariant_broken(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: broken invariant: %s\n", file, line, condition);
    abort();
}
