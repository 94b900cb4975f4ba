// Host allocation and growable arrays. These abort when memory runs out: whatever is large is
// planned up front and allocated through a back end, which reports failure.
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "common/base/error.h"

#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

void *memory_new(size_t count, size_t size); // zeroed, and never NULL
void *memory_copy(const void *source, size_t bytes);
#define NEW(type, count) ((type *)memory_new((count), sizeof(type)))

// Returns `items` with room for `needed` of them.
void *memory_grow(void *items, size_t *capacity, size_t needed, size_t size);

// Copies `length` items to the end of the first `*count`, for which there is room.
void memory_append(void *items, size_t *count, const void *source, size_t length, size_t size);

// A growable array, empty when zeroed. The macros evaluate `array` more than once.
#define ARRAY(type)             \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }
#define ARRAY_RESERVE(array, extra)                                                             \
    ((array)->items = memory_grow((array)->items, &(array)->capacity, (array)->count + (extra), \
                                  sizeof(__typeof__((array)->items[0]))))
#define ARRAY_PUSH(array, ...)                                                \
    (ARRAY_RESERVE(array, 1), (array)->items[(array)->count] = (__VA_ARGS__), \
     (void)(array)->count++)
// Appends `length` items, which must not lie in the array.
#define ARRAY_APPEND(array, source, length)                                                 \
    (ARRAY_RESERVE(array, length), memory_append((array)->items, &(array)->count, (source), \
                                                 (length), sizeof(__typeof__((array)->items[0]))))
#define ARRAY_FREE(array) \
    (free((array)->items), (array)->items = NULL, (void)((array)->count = (array)->capacity = 0))

// Growable bytes, empty when zeroed. After any append, `data` is followed by a NUL.
struct buffer {
    char *data;
    size_t bytes, capacity;
};

void buffer_append(struct buffer *buffer, const void *data, size_t bytes);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
void buffer_free(struct buffer *buffer);

static inline void buffer_push(struct buffer *buffer, int byte) {
    char value = (char)byte;
    if (buffer->bytes + 2 > buffer->capacity) {
        buffer_append(buffer, &value, 1);
        return;
    }
    buffer->data[buffer->bytes++] = value;
    buffer->data[buffer->bytes] = '\0';
}

static inline void buffer_clear(struct buffer *buffer) {
    buffer->bytes = 0;
    buffer_append(buffer, "", 0);
}

// Each returns a string that the caller frees.
char *text_copy(const char *text);
char *text_format(const char *format, ...) PRINTF_LIKE(1);
char *text_format_list(const char *format, va_list arguments);
