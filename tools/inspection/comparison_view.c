// Spells a comparison's values, for the terminal and for comparison.js.
#include "tools/inspection/comparison_view.h"

#include "common/base/text.h"
#include "common/terminal/terminal.h"
#include "coordinator/output/page.h"
#include "tools/inspection/comparison.h"
#include "tools/inspection/table.h"

enum { CELL_BYTES = 40, CONTEXT_BYTES = 12 };

static const char script[] = {
#include "comparison.inc"
    0};

static json_t *spell_key(const json_t *value) {
    if (json_is_string(value) || json_is_null(value))
        return json_string(json_is_null(value) ? "-" : json_string_value(value));
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    json_t *spelt = json_string(text);
    free(text);
    return spelt;
}

static json_t *spell_result(const json_t *value) {
    double number = json_number_value(value);
    if (json_is_integer(value) || (number >= 1e4 && number < 1e9))
        return json_string(phrase_count((int64_t)number).text);
    return json_is_real(value) ? json_sprintf("%.4g", number) : spell_key(value);
}

// A list of rows, each a name and then a text for each run.
static json_t *spell_rows(json_t *rows, json_t *(*spell)(const json_t *value)) {
    json_t *spelt = json_array(), *row;
    const char *name;
    json_object_foreach(rows, name, row) {
        json_t *cells = json_pack("[s]", name);
        for (size_t i = 0; i < json_array_size(row); i++)
            json_array_append_new(cells, spell(json_array_get(row, i)));
        json_array_append_new(spelt, cells);
    }
    return spelt;
}

static json_t *spell_comparison(json_t *comparison) {
    return json_pack(
        "{so sO sO* so so}", "note",
        json_sprintf("Figures of training are means over the last %d steps.", RECENT_STEPS), "runs",
        json_object_get(comparison, "runs"), "curves", json_object_get(comparison, "curves"),
        "keys", spell_rows(json_object_get(comparison, "keys"), spell_key), "results",
        spell_rows(json_object_get(comparison, "results"), spell_result));
}

static const char *cell_text(const json_t *cells, size_t index) {
    return json_string_value(json_array_get(cells, index));
}

// The bytes that a cell shares with the most similar of the cells that differ from it.
static size_t shared_bytes(const json_t *cells, const char *text) {
    size_t most = 0;
    for (size_t i = 1; i < json_array_size(cells); i++) {
        const char *other = cell_text(cells, i);
        size_t same = 0;
        while (text[same] && text[same] == other[same])
            same++;
        if (text[same] != other[same] && same > most)
            most = same;
    }
    return most;
}

// A long value, such as a path or a template, is cut to where it starts to differ.
static void add_value(struct table *table, const json_t *cells, const char *text) {
    size_t bytes = strlen(text), shared = shared_bytes(cells, text);
    size_t start = bytes > CELL_BYTES && shared > CONTEXT_BYTES ? shared - CONTEXT_BYTES : 0;
    size_t end = start + strnlen(text + start, CELL_BYTES);
    while (text_continues(text[start]))
        start--;
    while (text_continues(text[end]))
        end++;
    table_cell(table, "%s%.*s%s", start ? "..." : "", (int)(end - start), text + start,
               end < bytes ? "..." : "");
}

static void show_rows(struct buffer *page, const char *heading, const json_t *runs,
                      const json_t *rows) {
    struct table table = table_new(heading);
    for (size_t i = 0; i < json_array_size(runs); i++)
        table_add_column(&table, cell_text(runs, i));
    size_t index;
    json_t *cells;
    json_array_foreach(rows, index, cells) {
        table_cell(&table, "%s", cell_text(cells, 0));
        for (size_t i = 1; i < json_array_size(cells); i++)
            add_value(&table, cells, cell_text(cells, i));
    }
    table_finish(&table, page);
}

void comparison_view(struct buffer *page, json_t *comparison) {
    json_t *spelt = spell_comparison(comparison);
    const json_t *runs = json_object_get(spelt, "runs"), *keys = json_object_get(spelt, "keys");
    size_t count = json_array_size(keys);
    page_line(page, "the runs differ in %zu key%s", count, count == 1 ? "" : "s");
    show_rows(page, "KEY", runs, keys);
    show_rows(page, "RESULT", runs, json_object_get(spelt, "results"));
    buffer_printf(page, "\n%s\n", text_of(spelt, "note"));
    json_decref(spelt);
}

bool comparison_write_page(const char *path, json_t *comparison, struct error *error) {
    json_t *spelt = spell_comparison(comparison);
    bool ok = page_write(path, script, spelt, error);
    json_decref(spelt);
    return ok;
}
