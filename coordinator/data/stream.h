// A text file, gzipped or not, read by bytes or lines with a count of the lines.
#pragma once

#include <stdint.h>
#include <zlib.h>

#include "common/base/memory.h"

enum { STREAM_END = -1 };

struct stream {
    const char *path;
    gzFile file;
    int64_t line; // of the next byte, from 1
};

// Steps over a byte-order mark.
bool stream_open(struct stream *stream, const char *path, struct error *error);

// Returns `ok`, unless the stream ended early on a fault: that explains whatever else went wrong,
// so it replaces the error.
bool stream_close(struct stream *stream, bool ok, struct error *error);

// The next byte or STREAM_END. Each of CRLF, CR and LF reads as one '\n'.
static inline int stream_next(struct stream *stream) {
    int byte = gzgetc(stream->file);
    if (byte == '\r') {
        int after = gzgetc(stream->file);
        if (after != '\n' && after != STREAM_END)
            gzungetc(after, stream->file);
        byte = '\n';
    }
    stream->line += byte == '\n';
    return byte;
}

enum line_result { LINE_READ, LINE_NONE, LINE_FAILED };

// Replaces `line` with the next one, less its ending. A line past ROW_MAX_BYTES fails.
enum line_result stream_read_line(struct stream *stream, struct buffer *line, struct error *error);
