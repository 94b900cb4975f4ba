// Text in aligned columns. No cell acts as a control code.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

struct table {
    size_t columns;
    ARRAY(char *) cells; // row by row, from the headings on
};

struct table table_new(const char *headings);                    // separated by commas
void table_add_column(struct table *table, const char *heading); // before the first cell
void table_cell(struct table *table, const char *format, ...) PRINTF_LIKE(2);
// Appends an empty line and the table, unless it has no rows, and frees it.
void table_finish(struct table *table, struct buffer *page);

// Appends a line by itself.
void page_line(struct buffer *page, const char *format, ...) PRINTF_LIKE(2);

// Members for cells. What is missing reads as "-" or 0.
static inline const char *text_of(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "-";
}

static inline long long count_of(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}
