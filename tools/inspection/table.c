// Measures and pads columns.
#include "tools/inspection/table.h"

#include <stdarg.h>
#include <string.h>

#include "common/base/text.h"
#include "common/terminal/terminal.h"

static void append_escaped(struct buffer *buffer, const char *format, va_list arguments) {
    char *text = text_format_list(format, arguments);
    terminal_escape(buffer, text, true);
    free(text);
}

void page_line(struct buffer *page, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_escaped(page, format, arguments);
    va_end(arguments);
    buffer_printf(page, "\n");
}

void table_cell(struct table *table, const char *format, ...) {
    struct buffer cell = {0};
    va_list arguments;
    va_start(arguments, format);
    append_escaped(&cell, format, arguments);
    va_end(arguments);
    ARRAY_PUSH(&table->cells, cell.data);
}

struct table table_new(const char *headings) {
    struct table table = {0};
    for (const char *start = headings, *end; start; start = *end ? end + 1 : NULL) {
        end = strchrnul(start, ',');
        table_cell(&table, "%.*s", (int)(end - start), start);
        table.columns++;
    }
    return table;
}

void table_add_column(struct table *table, const char *heading) {
    table_cell(table, "%s", heading);
    table->columns++;
}

static size_t width_of(const char *text) {
    size_t characters = 0;
    for (; *text; text++)
        characters += !text_continues(*text);
    return characters;
}

void table_finish(struct table *table, struct buffer *page) {
    size_t *widths = NEW(size_t, table->columns);
    for (size_t i = 0; i < table->cells.count; i++)
        if (width_of(table->cells.items[i]) > widths[i % table->columns])
            widths[i % table->columns] = width_of(table->cells.items[i]);
    for (size_t i = 0; i < table->cells.count; i++) {
        bool ends_row = (i + 1) % table->columns == 0;
        size_t padding = widths[i % table->columns] - width_of(table->cells.items[i]);
        if (table->cells.count > table->columns)
            buffer_printf(page, "%s%s%*s%s", i ? "" : "\n", table->cells.items[i],
                          ends_row ? 0 : (int)padding, "", ends_row ? "\n" : "  ");
        free(table->cells.items[i]);
    }
    free(widths);
    ARRAY_FREE(&table->cells);
}
