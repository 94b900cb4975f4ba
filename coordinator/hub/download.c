// Downloads one file into the cache's blobs, taking up where an earlier attempt stopped.
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "coordinator/hub/repository.h"

enum { FRUITLESS_ATTEMPTS = 3, PAUSE_MICROSECONDS = 200000 };

struct download {
    struct hub_repository *repository;
    const char *file;
    char *path; // at the hub
    char *blob, *partial;
    int64_t total_bytes, done_bytes;
    FILE *output;
    bool begun;   // a piece of this attempt's body has come
    bool stopped; // by a failure that another attempt would not mend, which is in `error`
    struct error error;
};

static int64_t size_of(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : -1;
}

static bool report(struct download *download, struct error *error) {
    const struct hub_progress *progress = download->repository->progress;
    return !progress ||
           progress->report(progress->context, download->file, download->done_bytes,
                            download->total_bytes) ||
           error_set(error, "the download was interrupted");
}

static bool refuse_write(const struct download *download, struct error *error) {
    error_system(error, "cannot write %s", download->partial);
    return error_hint(error, "make room there, or set HF_HOME to another folder");
}

static bool restart(struct download *download, struct error *error) {
    download->done_bytes = 0;
    return (fflush(download->output) == 0 && ftruncate(fileno(download->output), 0) == 0) ||
           refuse_write(download, error);
}

static bool store(struct download *download, const struct hub_reply *reply, const char *data,
                  size_t bytes, struct error *error) {
    if (!download->begun && reply->first_byte != download->done_bytes) {
        if (reply->first_byte != 0)
            return error_set(error, "the hub sent another part of the file than was asked for");
        if (!restart(download, error)) // a server may ignore the range
            return false;
    }
    download->begun = true;
    if ((int64_t)bytes > download->total_bytes - download->done_bytes)
        return restart(download, error) &&
               error_set(error, "the hub sent more than the file's %" PRId64 " bytes",
                         download->total_bytes);
    download->done_bytes += (int64_t)bytes;
    return fwrite(data, 1, bytes, download->output) == bytes || refuse_write(download, error);
}

static bool receive(void *context, const struct hub_reply *reply, const char *data, size_t bytes) {
    struct download *download = context;
    if (!download->stopped && bytes)
        download->stopped = !store(download, reply, data, bytes, &download->error);
    if (!download->stopped && download->done_bytes < download->total_bytes)
        download->stopped = !report(download, &download->error);
    return !download->stopped;
}

// Tries again after a broken connection or a busy server, for as long as that gets further.
static bool fill(struct download *download, struct error *error) {
    int64_t furthest = download->done_bytes;
    for (int fruitless = 0; download->done_bytes < download->total_bytes;) {
        usleep(fruitless * fruitless * PAUSE_MICROSECONDS);
        struct hub_request request = {download->path, download->done_bytes, receive, download};
        struct hub_reply reply;
        download->begun = false;
        bool answered = hub_request(&download->repository->client, &request, &reply, error);
        if (download->stopped) {
            *error = download->error;
            return false;
        }
        if (reply.status / 100 == 4 && reply.status != 429)
            return false;
        if (download->done_bytes > furthest) {
            furthest = download->done_bytes;
            fruitless = 0;
        } else if (++fruitless == FRUITLESS_ATTEMPTS) {
            if (answered)
                error_set(error, "the hub sent %" PRId64 " of %" PRId64 " bytes", furthest,
                          download->total_bytes);
            return error_hint(error, "run the command again to take up the download");
        }
    }
    return true;
}

static bool write_blob(struct download *download, struct error *error) {
    download->output = fopen(download->partial, "abe");
    if (!download->output)
        return refuse_write(download, error);
    download->done_bytes = size_of(download->partial);
    bool ok = (download->done_bytes <= download->total_bytes || restart(download, error)) &&
              fill(download, error) &&
              ((fflush(download->output) == 0 && fsync(fileno(download->output)) == 0) ||
               refuse_write(download, error));
    fclose(download->output);
    return ok && path_commit(download->partial, download->blob, error);
}

// Takes the lock that huggingface_hub takes, showing the holder's progress meanwhile.
static bool wait_for_lock(struct download *download, int lock, struct error *error) {
    while (flock(lock, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return error_system(error, "cannot take a lock in %s", download->repository->locks);
        int64_t bytes = size_of(download->partial);
        download->done_bytes = bytes > 0 && bytes < download->total_bytes ? bytes : 0;
        if (!report(download, error))
            return false;
        usleep(PAUSE_MICROSECONDS);
    }
    return true;
}

static bool obtain_blob(struct download *download, const char *etag, struct error *error) {
    const struct hub_repository *repository = download->repository;
    char *blobs = path_join(repository->folder, "blobs");
    char *lock_path = text_format("%s/%s.lock", repository->locks, etag);
    download->blob = path_join(blobs, etag);
    download->partial = text_format("%s.incomplete", download->blob);
    bool ok = folder_make(blobs, error) && folder_make(repository->locks, error);
    int lock = ok ? open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (lock < 0) {
        if (ok)
            error_system(error, "cannot create %s", lock_path);
        ok = error_hint(error, "set HF_HOME to a folder that you can write to");
    } else {
        ok = wait_for_lock(download, lock, error) &&
             (size_of(download->blob) == download->total_bytes || write_blob(download, error));
        close(lock);
    }
    free(download->partial);
    free(download->blob);
    free(lock_path);
    free(blobs);
    return ok;
}

static bool check_description(const struct hub_reply *reply, struct error *error) {
    size_t length = 0;
    while (isalnum((unsigned char)reply->etag[length]) || reply->etag[length] == '-')
        length++;
    if (length > 0 && !reply->etag[length] && reply->bytes >= 0)
        return true;
    error_set(error, "the hub gave no usable ETag and size for the file");
    return error_hint(error, "check HF_ENDPOINT and any proxy");
}

bool hub_download(struct hub_repository *repository, const char *file, char **etag,
                  struct error *error) {
    char *escaped = hub_escape(file, true);
    const char *prefix = strcmp(repository->kind, "datasets") == 0 ? "/datasets" : "";
    struct download download = {
        .repository = repository,
        .file = file,
        .path =
            text_format("%s/%s/resolve/%s/%s", prefix, repository->id, repository->commit, escaped),
    };
    struct hub_reply reply;
    bool ok = hub_request(&repository->client, &(struct hub_request){.path = download.path}, &reply,
                          error) &&
              check_description(&reply, error);
    download.total_bytes = reply.bytes;
    ok = ok && obtain_blob(&download, reply.etag, error);
    download.done_bytes = download.total_bytes;
    ok = ok && report(&download, error);
    *etag = ok ? text_copy(reply.etag) : NULL;
    free(download.path);
    free(escaped);
    return ok;
}
