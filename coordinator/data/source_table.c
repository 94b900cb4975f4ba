// Reads CSV and TSV as spreadsheets save them: the header is the first line that names a known
// column, and it shows the separator. A TSV may also be of the kind that has no quoting.
#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "common/terminal/terminal.h"
#include "coordinator/data/source.h"
#include "coordinator/data/stream.h"

enum { HEADER_SEARCH_LINES = 20, NO_SEPARATOR = '\n' };

// A record while it is parsed. It goes on past the end of a line that leaves a quote open.
struct record {
    json_t *cells;
    struct buffer cell;
    enum { CELL_PLAIN, CELL_QUOTED, CELL_CLOSED } state;
    size_t bytes;
    bool quotes_are_text;
};

struct table {
    struct stream stream;
    struct buffer line;
    json_t *names;
    char separator;
    bool padded; // the separator is followed by a space, as when typed by hand
    // A TSV's is undecided until a cell starts with a quote.
    enum { QUOTES_ENCLOSE, QUOTES_UNDECIDED, QUOTES_ARE_TEXT } quoting;
    int64_t doubtful_line; // where the other reading would differ, or 0
    int64_t rows;
};

static void record_free(struct record *record) {
    json_decref(record->cells);
    buffer_free(&record->cell);
}

static bool end_cell(struct record *record, struct error *error) {
    struct buffer *cell = &record->cell;
    json_t *text = source_string(cell->bytes ? cell->data : "", cell->bytes, error);
    cell->bytes = 0;
    record->state = CELL_PLAIN;
    return text && json_array_append_new(record->cells, text) == 0;
}

static bool parse_line(struct record *record, const struct buffer *line, char separator,
                       bool padded, struct error *error) {
    record->bytes += line->bytes + 1;
    if (record->bytes > ROW_MAX_BYTES)
        return source_row_too_large(error);
    for (size_t i = 0; i < line->bytes; i++) {
        char byte = line->data[i];
        bool at_start = record->state == CELL_PLAIN && record->cell.bytes == 0;
        if (record->state == CELL_QUOTED) {
            if (byte == '"' && line->data[i + 1] != '"') {
                record->state = CELL_CLOSED;
                continue;
            }
            i += byte == '"';
            buffer_push(&record->cell, byte);
        } else if (byte == separator) {
            if (!end_cell(record, error))
                return false;
            i += padded && line->data[i + 1] == ' ';
        } else if (record->state == CELL_CLOSED) {
            if (byte == ' ')
                continue;
            error_set(error, "text follows the closing quote of a cell");
            return error_hint(error, "put the whole cell in quotes, and double those inside it");
        } else if (byte == '"' && at_start && !record->quotes_are_text) {
            record->state = CELL_QUOTED;
        } else {
            buffer_push(&record->cell, byte);
        }
    }
    if (record->state != CELL_QUOTED)
        return end_cell(record, error);
    buffer_push(&record->cell, '\n');
    return true;
}

// The cells of one line, or NULL if it does not parse so.
static json_t *split_line(const struct buffer *line, char separator, bool padded) {
    struct error ignored;
    struct record record = {.cells = json_array()};
    bool ok = parse_line(&record, line, separator, padded, &ignored) && record.state != CELL_QUOTED;
    json_t *cells = ok ? json_incref(record.cells) : NULL;
    record_free(&record);
    return cells;
}

static json_t *trim_all(const json_t *cells) {
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(cells); i++) {
        const char *name = json_string_value(json_array_get(cells, i));
        name += strspn(name, " ");
        size_t bytes = strlen(name);
        while (bytes > 0 && name[bytes - 1] == ' ')
            bytes--;
        json_array_append_new(names, json_stringn(name, bytes));
    }
    return names;
}

static bool names_known_column(const json_t *names, const json_t *known_columns) {
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *known;
        json_t *unused;
        json_object_foreach((json_t *)known_columns, known, unused) {
            if (strcasecmp(known, json_string_value(json_array_get(names, i))) == 0)
                return true;
        }
    }
    return false;
}

// Takes the current line as the header if it is one, with the separator that gives most columns.
static void try_header(struct table *table, const json_t *known_columns) {
    static const char separators[] = {NO_SEPARATOR, ',', '\t', ';', '|'};
    for (size_t i = 0; i < COUNT_OF(separators); i++) {
        json_t *cells = split_line(&table->line, separators[i], true), *names = trim_all(cells);
        if (json_array_size(names) > json_array_size(table->names) &&
            names_known_column(names, known_columns)) {
            json_t *unpadded = split_line(&table->line, separators[i], false);
            table->padded = json_equal(names, cells) && !json_equal(names, unpadded);
            table->separator = separators[i];
            json_decref(unpadded);
            json_decref(table->names);
            table->names = json_incref(names);
        }
        json_decref(names);
        json_decref(cells);
    }
}

static bool check_names(const json_t *names, struct error *error) {
    json_t *seen = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (*name && json_object_get(seen, name))
            ok = error_set(error, "two columns are named \"%s\"", name);
        json_object_set_new(seen, name, json_true());
    }
    json_decref(seen);
    return ok;
}

static bool read_header(struct table *table, const struct source *source, struct error *error) {
    char first[200] = "";
    for (int place = 1; place <= HEADER_SEARCH_LINES; place++) {
        enum line_result result = stream_read_line(&table->stream, &table->line, error);
        if (result == LINE_FAILED)
            return false;
        try_header(table, source->known_columns);
        if (table->names)
            return check_names(table->names, error) || source_blame(source->path, place, error);
        if (!first[0])
            snprintf(first, sizeof first, "%s", table->line.data);
    }
    error_set(error, "%s: no header in UTF-8 names a column that is needed; the first line is: %s",
              source->path, first);
    return error_hint(error, "add a header, or say which column is which in data.columns, such as "
                             "{\"prompt\": \"question\"}");
}

// A cell is text, unless it holds messages or token ids as JSON.
static json_t *cell_value(const char *name, json_t *cell, struct error *error) {
    const char *text = json_string_value(cell);
    if (strncmp(text, "[{'role':", 9) == 0 || strncmp(text, "[{'content':", 12) == 0) {
        error_set(error, "\"%s\" holds messages in Python's notation", name);
        error_hint(error, "write them with json.dumps, or save the table as JSON Lines");
        return NULL;
    }
    json_t *list = *text == '[' ? json_loads(text, 0, NULL) : NULL;
    const json_t *first = json_array_get(list, 0);
    if (list && (json_object_get(first, "role") ||
                 (json_object_get(first, "from") && json_object_get(first, "value")) ||
                 strcasecmp(name, "prompt_ids") == 0))
        return list;
    json_decref(list);
    return json_incref(cell);
}

// Without the blank ones at the end.
static size_t count_used(const json_t *cells) {
    size_t used = json_array_size(cells);
    while (used > 0 && strspn(json_string_value(json_array_get(cells, used - 1)), " \t") ==
                           json_string_length(json_array_get(cells, used - 1)))
        used--;
    return used;
}

static bool fits_header(const json_t *cells, const json_t *names) {
    size_t used = count_used(cells), columns = json_array_size(names);
    return used == 0 || (used <= columns && json_array_size(cells) >= columns);
}

// Gives an empty object for a record that is blank or repeats the header.
static bool fill_row(json_t *row, const json_t *names, const json_t *cells, struct error *error) {
    size_t columns = json_array_size(names);
    if (count_used(cells) == 0 || json_equal(cells, names))
        return true;
    if (!fits_header(cells, names)) {
        error_set(error, "the header has %zu cells, and this row %zu", columns,
                  json_array_size(cells));
        return error_hint(error, "put quotes round a cell that holds the separator or a new line");
    }
    for (size_t i = 0; i < columns; i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (*name &&
            json_object_set_new(row, name, cell_value(name, json_array_get(cells, i), error)))
            return false;
    }
    return true;
}

// What the rest of a TSV shows of its two readings.
struct survey {
    bool has_ragged_line;  // with quotes as text, some line does not fit the header
    int64_t broken_line;   // with quoting, the first record that does not parse or fit starts here
    int64_t spanning_line; // and the first that has several lines, here
    bool looks_quoted;     // one of those has a doubled quote, or a line indented with a tab
};

static bool fits_with_quotes_as_text(const struct table *table, const struct buffer *line) {
    struct record record = {.cells = json_array(), .quotes_are_text = true};
    bool fits = parse_line(&record, line, table->separator, table->padded, &(struct error){0}) &&
                fits_header(record.cells, table->names);
    record_free(&record);
    return fits;
}

// Adds a line to the record that began at line `start`, and says whether that goes on.
static bool survey_quoted(struct survey *survey, const struct table *table, struct record *record,
                          const struct buffer *line, int64_t start) {
    bool continued = record->state == CELL_QUOTED;
    bool parsed = parse_line(record, line, table->separator, table->padded, &(struct error){0});
    bool goes_on = parsed && record->state == CELL_QUOTED;
    if (!parsed || (!goes_on && !fits_header(record->cells, table->names)))
        survey->broken_line = start;
    if (continued && !survey->spanning_line)
        survey->spanning_line = start;
    if ((continued && line->data[0] == '\t') ||
        ((continued || goes_on) && strstr(line->data, "\"\"")))
        survey->looks_quoted = true;
    return goes_on;
}

// Reads the file a second time, from the line `start`. Its faults are left to the first reading.
static struct survey survey_from(const struct table *table, int64_t start) {
    struct survey survey = {0};
    struct stream stream;
    struct error ignored;
    if (!stream_open(&stream, table->stream.path, &ignored))
        return survey;
    struct buffer line = {0};
    struct record record = {.cells = json_array()};
    for (int64_t place = 1;
         !survey.has_ragged_line && stream_read_line(&stream, &line, &ignored) == LINE_READ;
         place++) {
        if (place < start)
            continue;
        survey.has_ragged_line = !fits_with_quotes_as_text(table, &line);
        if (survey.broken_line || survey_quoted(&survey, table, &record, &line, start))
            continue;
        json_array_clear(record.cells);
        record.bytes = 0;
        start = place + 1;
    }
    if (!survey.broken_line && record.state == CELL_QUOTED)
        survey.broken_line = start;
    record_free(&record);
    buffer_free(&line);
    stream_close(&stream, true, &ignored);
    return survey;
}

// Spreadsheets and pandas quote a TSV's cells as a CSV's. Most other programs quote nothing. Where
// only one reading fits the header, it is taken. Where both do, a cell of several lines would have
// to hold just the right number of tabs in each, which is unlikely unless there is one column.
static void decide_quoting(struct table *table, int64_t place) {
    struct survey survey = survey_from(table, place);
    table->quoting = QUOTES_ENCLOSE;
    if (survey.has_ragged_line)
        return;
    bool has_columns = json_array_size(table->names) > 1;
    if (survey.broken_line || (survey.spanning_line && has_columns && !survey.looks_quoted))
        table->quoting = QUOTES_ARE_TEXT;
    table->doubtful_line = survey.spanning_line ? survey.spanning_line : survey.broken_line;
}

// A header in quotes settles it, and a pipe cannot be read twice.
static bool may_lack_quoting(const struct table *table) {
    const char *path = table->stream.path, *name = strrchr(path, '/');
    bool is_tsv = table->separator == '\t' ||
                  (table->separator == NO_SEPARATOR && strcasestr(name ? name : path, ".tsv"));
    struct stat status;
    return is_tsv && !strchr(table->line.data, '"') && stat(path, &status) == 0 &&
           S_ISREG(status.st_mode);
}

static void warn_of_quoting(const struct table *table) {
    const char *reading =
        table->quoting == QUOTES_ARE_TEXT
            ? "no cell is taken as quoted, so each line is a row and its quotes are text"
            : "the quote that starts a cell is closed on a later line, so those lines are one row";
    terminal_line("warning: %s, line %" PRId64 ": %s", table->stream.path, table->doubtful_line,
                  reading);
    terminal_line("hint: if that is wrong, look for a stray quote, or save the rows as JSON Lines");
}

static bool parse_next_line(struct table *table, struct record *record, int64_t place,
                            struct error *error) {
    const char *line = table->line.data;
    if (table->quoting == QUOTES_UNDECIDED && (line[0] == '"' || strstr(line, "\t\"")))
        decide_quoting(table, place);
    record->quotes_are_text = table->quoting == QUOTES_ARE_TEXT;
    return parse_line(record, &table->line, table->separator, table->padded, error);
}

static enum line_result read_record(struct table *table, struct source *source,
                                    struct error *error) {
    int64_t place = table->stream.line;
    struct record record = {.cells = json_array()};
    json_t *row = json_object();
    enum line_result result;
    bool ok = true;
    do {
        result = stream_read_line(&table->stream, &table->line, error);
        if (result == LINE_READ)
            ok = parse_next_line(table, &record, place, error);
        else if (result == LINE_NONE && record.state == CELL_QUOTED)
            ok = error_set(error, "a quote is never closed");
    } while (ok && result == LINE_READ && record.state == CELL_QUOTED);
    if (ok && result == LINE_READ)
        ok = fill_row(row, table->names, record.cells, error);
    if (!ok)
        source_blame(source->path, place, error);
    else if (json_object_size(row) > 0)
        ok = source_take_object(source, row, place, error);
    table->rows += json_object_size(row) > 0;
    json_decref(row);
    record_free(&record);
    return ok ? result : LINE_FAILED;
}

bool source_read_table(struct source *source, struct error *error) {
    struct table table = {0};
    if (!stream_open(&table.stream, source->path, error))
        return false;
    enum line_result result = read_header(&table, source, error) ? LINE_READ : LINE_FAILED;
    if (result == LINE_READ && may_lack_quoting(&table))
        table.quoting = QUOTES_UNDECIDED;
    while (result == LINE_READ && !source->satisfied)
        result = read_record(&table, source, error);
    bool is_precheck = source->satisfied && table.rows == 1; // the whole file is read after it
    if (table.doubtful_line && result != LINE_FAILED && !is_precheck)
        warn_of_quoting(&table);
    json_decref(table.names);
    buffer_free(&table.line);
    return stream_close(&table.stream, result != LINE_FAILED, error);
}
