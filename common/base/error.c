// Fills in and prints errors.
#include "common/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Sets the message to the formatted text and `cause`. Either may point into the old message.
static void compose(struct error *error, const char *cause, const char *format, va_list arguments) {
    char text[sizeof error->message];
    vsnprintf(text, sizeof text, format, arguments);
    if (cause) {
        size_t length = strlen(text);
        snprintf(text + length, sizeof text - length, ": %s", cause);
    }
    memcpy(error->message, text, sizeof text);
}

bool error_set(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, NULL, format, arguments);
    va_end(arguments);
    error->hint[0] = '\0';
    return false;
}

static const char *remedy_for(int code) {
    switch (code) {
    case ENOENT:
        return "check the path, and that the file has been made or downloaded";
    case ENOTDIR:
        return "a file stands where a folder should: move it, or choose another path";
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
