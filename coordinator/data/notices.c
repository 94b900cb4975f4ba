// Gathers the warnings of many rows into a line for each cause.
#include "coordinator/data/notices.h"

#include <string.h>

#include "coordinator/data/source.h"

void notices_add(json_t **notices, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    if (!*notices)
        *notices = json_object();
    json_object_set_new_nocheck(*notices, text, json_true());
    free(text);
}

void notices_count(json_t *tally, json_t *notices, const char *path, int64_t place) {
    const char *text;
    json_t *unused;
    json_object_foreach(notices, text, unused) {
        json_t *rows = json_object_get(json_object_get(tally, text), "rows");
        if (rows) {
            json_integer_set(rows, json_integer_value(rows) + 1);
            continue;
        }
        struct error first;
        error_set(&first, "%s", text);
        source_blame(path, place, &first);
        json_object_set_new_nocheck(
            tally, text,
            json_pack("{si so}", "rows", 1, "first", json_string_nocheck(first.message)));
    }
}

void notices_describe(json_t *tally, const char *key, json_t *lines) {
    const char *text;
    json_t *entry;
    json_object_foreach(tally, text, entry) {
        long long rows = json_integer_value(json_object_get(entry, "rows"));
        const char *first = json_string_value(json_object_get(entry, "first"));
        char *line = rows == 1 ? text_format("%s: %s", key, first)
                               : text_format("%s: %lld rows, the first at %s", key, rows, first);
        json_array_append_new(lines, json_string_nocheck(line));
        free(line);
    }
}
