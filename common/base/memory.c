// Host allocation and growable arrays.
#include "common/base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void *or_abort(void *memory) {
    if (!memory) {
        fputs("error: the host is out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *memory_new(size_t count, size_t size) {
    return or_abort(calloc(count ? count : 1, size));
}

void *memory_copy(const void *source, size_t bytes) {
    void *copy = memory_new(bytes, 1);
    return bytes ? memcpy(copy, source, bytes) : copy;
}

void *memory_grow(void *items, size_t *capacity, size_t needed, size_t size) {
    if (items && needed <= *capacity)
        return items;
    *capacity = needed + needed / 2 + 8;
    return or_abort(reallocarray(items, *capacity, size));
}

void memory_append(void *items, size_t *count, const void *source, size_t length, size_t size) {
    if (length)
        memcpy((char *)items + *count * size, source, length * size);
    *count += length;
}

void buffer_append(struct buffer *buffer, const void *data, size_t bytes) {
    buffer->data = memory_grow(buffer->data, &buffer->capacity, buffer->bytes + bytes + 1, 1);
    if (bytes)
        memcpy(buffer->data + buffer->bytes, data, bytes);
    buffer->bytes += bytes;
    buffer->data[buffer->bytes] = '\0';
}

char *text_format_list(const char *format, va_list arguments) {
    char *text = NULL;
    return or_abort(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    buffer_append(buffer, text, strlen(text));
    free(text);
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

char *text_copy(const char *text) {
    return or_abort(strdup(text));
}

char *text_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    return text;
}
