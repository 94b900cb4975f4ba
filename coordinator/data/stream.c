// Reads text files through zlib, which passes plain ones through.
#include "coordinator/data/stream.h"

#include <string.h>

#include "common/base/text.h"
#include "coordinator/data/source.h"

#define LFS_POINTER "version https://git-lfs.github.com/spec/v1"

bool stream_open(struct stream *stream, const char *path, struct error *error) {
    *stream = (struct stream){.path = path, .file = gzopen(path, "rbe"), .line = 1};
    if (!stream->file)
        return error_system(error, "cannot read %s", path);
    gzbuffer(stream->file, 1 << 18);
    unsigned char start[sizeof LFS_POINTER - 1] = {0};
    int bytes = gzread(stream->file, start, sizeof start);
    if (memcmp(start, "\xff\xfe", 2) == 0 || memcmp(start, "\xfe\xff", 2) == 0) {
        gzclose(stream->file);
        error_set(error, "%s: the file is in UTF-16", path);
        return error_hint(error, "save it as UTF-8");
    }
    if (memcmp(start, LFS_POINTER, sizeof start) == 0) {
        gzclose(stream->file);
        error_set(error, "%s: the file is a Git LFS pointer, not the data", path);
        return error_hint(error, "run git lfs pull in its repository");
    }
    int skipped = memcmp(start, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    while (bytes > skipped)
        gzungetc(start[--bytes], stream->file);
    return true;
}

bool stream_close(struct stream *stream, bool ok, struct error *error) {
    int status;
    const char *cause = gzerror(stream->file, &status); // starts with the path
    if (status != Z_OK) {
        ok = error_set(error, "cannot read %s", cause);
        if (status != Z_ERRNO)
            error_hint(error, "the compressed file is damaged or cut short: fetch it again");
    }
    gzclose(stream->file);
    return ok;
}

enum line_result stream_read_line(struct stream *stream, struct buffer *line, struct error *error) {
    buffer_clear(line);
    for (int byte; (byte = stream_next(stream)) != '\n';) {
        if (byte == STREAM_END)
            return line->bytes ? LINE_READ : LINE_NONE;
        if (line->bytes == ROW_MAX_BYTES) {
            source_row_too_large(error);
            source_blame(stream->path, stream->line, error);
            return LINE_FAILED;
        }
        buffer_push(line, byte);
    }
    return LINE_READ;
}
