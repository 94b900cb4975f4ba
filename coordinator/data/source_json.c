// Cuts JSON Lines or a JSON array into rows without holding more than one, and parses a row.
#include <errno.h>
#include <string.h>

#include "common/base/text.h"
#include "coordinator/data/source.h"
#include "coordinator/data/stream.h"

// Collects the object whose opening brace has just been read.
static bool read_object(struct stream *stream, struct buffer *row, struct error *error) {
    buffer_clear(row);
    buffer_push(row, '{');
    bool in_string = false, escaped = false;
    for (int depth = 1; depth > 0;) {
        int byte = stream_next(stream);
        if (byte == STREAM_END || (in_string && byte == '\n')) {
            error_set(error, "not valid JSON: %s is never closed",
                      in_string ? "a string" : "the row");
            return error_hint(error, "look for a missing quote or brace, or a file cut short");
        }
        if (row->bytes == ROW_MAX_BYTES)
            return source_row_too_large(error);
        buffer_push(row, byte);
        if (in_string) {
            in_string = escaped || byte != '"';
            escaped = !escaped && byte == '\\';
            continue;
        }
        in_string = byte == '"';
        depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
        if (depth > ROW_MAX_DEPTH)
            return error_set(error, "the row nests deeper than the limit of %d levels",
                             ROW_MAX_DEPTH);
    }
    return true;
}

// Between rows stand white space, commas, and the byte-order marks of files that were joined.
static int next_between_rows(struct stream *stream) {
    int byte;
    do
        byte = stream_next(stream);
    while (byte > 0 && strchr(" \t\n," BYTE_ORDER_MARK, byte));
    return byte;
}

static bool read_rows(struct source *source, struct stream *stream, struct buffer *row,
                      struct error *error) {
    int byte = next_between_rows(stream);
    bool is_array = byte == '[';
    if (is_array)
        byte = next_between_rows(stream);
    for (; byte == '{'; byte = next_between_rows(stream)) {
        int64_t place = stream->line;
        if (!read_object(stream, row, error))
            return source_blame(source->path, place, error);
        if (!source->take(source, row->data, row->bytes, place, error))
            return false;
        if (source->satisfied)
            return true;
    }
    if (byte != (is_array ? ']' : STREAM_END)) {
        if (byte == STREAM_END) {
            error_set(error, "not valid JSON: the array is never closed");
        } else {
            error_set(error, "expected a row, which is a JSON object and starts with {");
            error_hint(error, "remove any comment or title; a file in another format must end in "
                              ".txt, .csv, .tsv, .parquet or .arrow");
        }
        return source_blame(source->path, stream->line, error);
    }
    if (is_array && next_between_rows(stream) != STREAM_END) {
        error_set(error, "more follows the array of rows");
        error_hint(error, "write one array of objects, or one object on each line");
        return source_blame(source->path, stream->line, error);
    }
    return true;
}

bool source_read_json(struct source *source, struct error *error) {
    struct stream stream;
    if (!stream_open(&stream, source->path, error))
        return false;
    struct buffer row = {0};
    bool ok = read_rows(source, &stream, &row, error);
    buffer_free(&row);
    return stream_close(&stream, ok, error);
}

static void append_word(struct buffer *json, const char *word) {
    char *end;
    errno = 0;
    (void)strtoll(word, &end, 10);
    if (errno == ERANGE && !*end)
        buffer_printf(json, "\"%s\"", word);
    else if (strcmp(word, "NaN") == 0 || strcmp(word + (*word == '-'), "Infinity") == 0)
        buffer_printf(json, "null");
    else
        buffer_printf(json, "%s", word);
}

// Rewrites the numbers that Python and DuckDB write and jansson refuses.
static struct buffer with_plain_numbers(const char *json, size_t bytes) {
    struct buffer plain = {0}, word = {0};
    bool in_string = false, escaped = false;
    for (size_t i = 0; i < bytes; i++) {
        if (!in_string && !strchr("\"{}[]:, \t\n", json[i])) {
            buffer_push(&word, json[i]);
            continue;
        }
        if (word.bytes)
            append_word(&plain, word.data);
        word.bytes = 0;
        buffer_push(&plain, json[i]);
        in_string ^= json[i] == '"' && !escaped;
        escaped = !escaped && json[i] == '\\';
    }
    buffer_free(&word);
    return plain;
}

json_t *source_parse(const char *json, size_t bytes, struct error *error) {
    const size_t flags = JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
    json_error_t fault;
    json_t *row = json_loadb(json, bytes, flags, &fault);
    if (!row) {
        struct buffer plain = with_plain_numbers(json, bytes);
        row = json_loadb(plain.data, plain.bytes, flags, &fault);
        buffer_free(&plain);
    }
    if (!row && json_error_code(&fault) == json_error_invalid_utf8) {
        error_set(error, "the text is not UTF-8");
        error_hint(error, "save the file as UTF-8");
    } else if (!row) {
        error_set(error, "not valid JSON at character %d of the row: %s", fault.position,
                  fault.text);
        error_hint(error, "write each row as JSON, with double quotes: in Python, by json.dumps");
    }
    return row;
}
