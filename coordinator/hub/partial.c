// Writes, takes over and removes the partial files of a blob.
#include "coordinator/hub/partial.h"

#include <inttypes.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/glob.h"

// What follows the blob's path in the name of a partial file.
#define STOPPED ".baton.incomplete"
#define BATONS ".baton*.incomplete"
#define ANYONES "*.incomplete"

enum { ABANDONED_SECONDS = 3600 };

char *hub_temporary_path(const char *stem) {
    uint64_t number;
    INVARIANT(getrandom(&number, sizeof number, 0) == sizeof number);
    return text_format("%s.baton-%016" PRIx64 ".incomplete", stem, number);
}

static struct path_list find_partials(const char *blob, const char *ending) {
    char *pattern = text_format("%s%s", blob, ending);
    struct path_list paths = {0};
    glob_find(pattern, &paths, &(struct error){0});
    free(pattern);
    return paths;
}

static bool refuse_write(const struct hub_partial *partial, struct error *error) {
    return error_system(error, "cannot write %s", partial->path);
}

static void count_bytes(struct hub_partial *partial, const char *data, size_t bytes) {
    EVP_DigestUpdate(partial->digest, data, bytes);
    partial->done_bytes += (int64_t)bytes;
}

bool hub_partial_append(struct hub_partial *partial, const char *data, size_t bytes,
                        struct error *error) {
    count_bytes(partial, data, bytes);
    return fwrite(data, 1, bytes, partial->file) == bytes || refuse_write(partial, error);
}

bool hub_partial_clear(struct hub_partial *partial, struct error *error) {
    EVP_MD_CTX_free(partial->digest);
    partial->digest = hub_digest_begin(partial->etag, partial->total_bytes);
    partial->done_bytes = 0;
    return (fflush(partial->file) == 0 && ftruncate(fileno(partial->file), 0) == 0) ||
           refuse_write(partial, error);
}

// Digests a file of earlier bytes, and copies them unless it is this process's own by now. What a
// failed read leaves out is downloaded again, or else shows in the digest.
static bool take_bytes(struct hub_partial *partial, const char *path, struct error *error) {
    FILE *file = fopen(path, "rbe");
    bool ok = true;
    while (ok && file && !feof(file) && !ferror(file)) {
        char block[1 << 16];
        size_t bytes = fread(block, 1, sizeof block, file);
        if (path == partial->path)
            count_bytes(partial, block, bytes);
        else
            ok = hub_partial_append(partial, block, bytes, error);
    }
    bool damaged = !file || ferror(file) || partial->done_bytes > partial->total_bytes;
    if (file)
        fclose(file);
    return ok && (!damaged || hub_partial_clear(partial, error));
}

// After a kill. Files that nobody has written for a long time go, so that they do not pile up.
static bool copy_longest(struct hub_partial *partial, struct error *error) {
    struct path_list paths = find_partials(partial->blob, BATONS);
    const char *longest = NULL;
    struct stat status;
    for (size_t i = 0, most = 0; i < paths.count; i++) {
        if (stat(paths.items[i], &status) == 0 && (size_t)status.st_size > most) {
            most = (size_t)status.st_size;
            longest = paths.items[i];
        }
    }
    bool ok = !longest || take_bytes(partial, longest, error);
    for (size_t i = 0; ok && i < paths.count; i++)
        if (strcmp(paths.items[i], partial->path) != 0 && stat(paths.items[i], &status) == 0 &&
            clock_wall() - (double)status.st_mtime > ABANDONED_SECONDS)
            unlink(paths.items[i]);
    path_list_free(&paths);
    return ok;
}

bool hub_partial_open(struct hub_partial *partial, bool resume, struct error *error) {
    partial->path = hub_temporary_path(partial->blob);
    partial->digest = hub_digest_begin(partial->etag, partial->total_bytes);
    partial->done_bytes = 0;
    char *stopped = text_format("%s" STOPPED, partial->blob);
    // Another user's file can be read, but not continued.
    bool taken_over = resume && access(stopped, W_OK) == 0 && rename(stopped, partial->path) == 0;
    free(stopped);
    partial->file = fopen(partial->path, "abe");
    if (!partial->file)
        return refuse_write(partial, error);
    if (taken_over)
        return take_bytes(partial, partial->path, error);
    return !resume || copy_longest(partial, error);
}

void hub_partial_close(struct hub_partial *partial) {
    if (partial->file)
        fclose(partial->file);
    char *stopped = text_format("%s" STOPPED, partial->blob);
    bool is_useful = partial->done_bytes > 0 && hub_etag_is_digest(partial->etag);
    if (!is_useful || rename(partial->path, stopped) != 0)
        unlink(partial->path);
    free(stopped);
    free(partial->path);
    EVP_MD_CTX_free(partial->digest);
}

bool hub_partial_commit(struct hub_partial *partial, const char *destination, struct error *error) {
    if (fflush(partial->file) != 0 || fsync(fileno(partial->file)) != 0)
        return refuse_write(partial, error);
    // A blob that another process finished first stays: on NFS, its readers would lose it.
    struct stat status;
    bool is_there = stat(destination, &status) == 0 && status.st_size == partial->total_bytes;
    if (!is_there && !path_commit(partial->path, destination, error))
        return false;
    struct path_list paths = find_partials(partial->blob, BATONS);
    for (size_t i = 0; i < paths.count; i++)
        unlink(paths.items[i]);
    path_list_free(&paths);
    return true;
}

struct hub_activity hub_partial_activity(const char *blob) {
    struct path_list paths = find_partials(blob, ANYONES);
    struct hub_activity activity = {0};
    for (size_t i = 0; i < paths.count; i++) {
        struct stat status;
        if (stat(paths.items[i], &status) != 0)
            continue;
        activity.bytes = status.st_size > activity.bytes ? status.st_size : activity.bytes;
        activity.stamp += (uint64_t)status.st_size + (uint64_t)status.st_mtime;
    }
    path_list_free(&paths);
    return activity;
}
