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

bool error_system(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, strerror(errno), format, arguments);
    va_end(arguments);
    error->hint[0] = '\0';
    return false;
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
