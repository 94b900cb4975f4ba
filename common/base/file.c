// Whole files and folders.
#include "common/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"

char *path_join(const char *folder, const char *name) {
    return text_format("%s/%s", folder, name);
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool path_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool folder_has(const char *folder, const char *name) {
    char *path = path_join(folder, name);
    bool found = path_exists(path);
    free(path);
    return found;
}

// The descriptor keeps its file's number from being used again. A file system that does not answer
// tells nothing.
bool file_is_displaced(int descriptor, const char *folder, const char *name) {
    char *path = path_join(folder, name);
    struct stat held, named;
    bool answered = stat(path, &named) == 0 && fstat(descriptor, &held) == 0;
    bool displaced = answered ? held.st_dev != named.st_dev || held.st_ino != named.st_ino
                              : errno == ENOENT || errno == ENOTDIR || errno == ESTALE;
    free(path);
    return displaced;
}

bool file_read(const char *path, size_t limit_bytes, struct buffer *contents, struct error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_system(error, "cannot read %s", path);
    struct stat status;
    size_t total = 0;
    bool fits = fstat(fileno(file), &status) != 0 || (size_t)status.st_size <= limit_bytes;
    while (fits && !feof(file) && !ferror(file)) {
        char block[1 << 16];
        size_t bytes = fread(block, 1, sizeof block, file);
        buffer_append(contents, block, bytes);
        total += bytes;
        fits = total <= limit_bytes; // a pipe has no size to check beforehand
    }
    bool ok = !ferror(file) || error_system(error, "cannot read %s", path);
    fclose(file);
    if (!fits)
        return error_set(error, "%s: the file is larger than the limit of %zu bytes", path,
                         limit_bytes);
    return ok;
}

bool file_read_text(const char *path, size_t limit_bytes, struct buffer *text,
                    struct error *error) {
    if (!file_read(path, limit_bytes, text, error))
        return false;
    INVARIANT(text->data);
    if (text_starts_with(text->data, BYTE_ORDER_MARK)) {
        text->bytes -= strlen(BYTE_ORDER_MARK);
        memmove(text->data, text->data + strlen(BYTE_ORDER_MARK), text->bytes + 1);
    }
    return true;
}

bool file_write(const char *path, const void *data, size_t bytes, struct error *error) {
    char *partial = text_format("%s.partial", path);
    FILE *file = fopen(partial, "wbe");
    bool ok = file && fwrite(data, 1, bytes, file) == bytes && fflush(file) == 0 &&
              fsync(fileno(file)) == 0;
    if (!ok)
        error_system(error, "cannot write %s", path);
    if (file)
        fclose(file);
    ok = ok && path_commit(partial, path, error);
    if (!ok)
        unlink(partial);
    free(partial);
    return ok;
}

json_t *file_read_json(const char *path, size_t limit_bytes, size_t flags, struct error *error) {
    struct buffer contents = {0};
    json_t *value = NULL;
    if (file_read_text(path, limit_bytes, &contents, error)) {
        json_error_t fault;
        value = json_loadb(contents.data, contents.bytes, flags, &fault);
        if (!value) {
            error_set(error, "%s, line %d: not valid JSON: %s", path, fault.line, fault.text);
            error_hint(error, "mend that line, or fetch the file again if it was cut off");
        }
    }
    buffer_free(&contents);
    return value;
}

bool file_write_json(const char *path, const json_t *value, struct error *error) {
    char *dump = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    INVARIANT(dump);
    char *text = text_format("%s\n", dump);
    bool ok = file_write(path, text, strlen(text), error);
    free(text);
    free(dump);
    return ok;
}

bool folder_make(const char *path, struct error *error) {
    char *prefix = text_copy(path);
    bool ok = true;
    for (size_t end = 1; ok && path[end - 1]; end++) {
        if (path[end] != '/' && path[end] != '\0')
            continue;
        prefix[end] = '\0';
        ok = mkdir(prefix, 0777) == 0 || errno == EEXIST;
        prefix[end] = path[end];
    }
    if (ok && !path_is_folder(path)) {
        ok = false;
        errno = ENOTDIR;
    }
    if (!ok)
        error_system(error, "cannot create the folder %s", path);
    free(prefix);
    return ok;
}

bool folder_check_writable(const char *path, struct error *error) {
    char *copy = text_copy(path), *nearest = copy;
    while (access(nearest, F_OK) != 0 && errno == ENOENT && strlen(nearest) > 1)
        nearest = dirname(nearest);
    char *inside = path_join(nearest, ".");
    bool ok = access(inside, W_OK) == 0 || error_system(error, "cannot write in %s", nearest);
    free(inside);
    free(copy);
    return ok;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

bool folder_remove(const char *path, struct error *error) {
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return error_system(error, "cannot remove %s", path);
    return true;
}

bool path_commit(const char *from, const char *to, struct error *error) {
    if (rename(from, to) != 0)
        return error_system(error, "cannot rename %s to %s", from, to);
    char *copy = text_copy(to);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = (folder >= 0 && fsync(folder) == 0) || error_system(error, "cannot sync %s", to);
    if (folder >= 0)
        close(folder);
    free(copy);
    return ok;
}
