// Downloads one file into the cache, checks its digest, and links it into the snapshot.
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/terminal/terminal.h"
#include "coordinator/hub/partial.h"
#include "coordinator/hub/repository.h"

enum { ATTEMPTS_WITHOUT_PROGRESS = 3, PAUSE_MICROSECONDS = 200000 };
enum { LOCK_MODE = 0664 }; // as huggingface_hub's, so that the cache's other users can open it

struct download {
    struct hub_repository *repository;
    const char *file;
    char *url_path;
    const char *destination; // the blob, or the snapshot's file where there are no links
    struct hub_partial partial;
    bool begun;   // a piece of this attempt's body has come
    bool stopped; // by a failure that another attempt would not mend, which is in `error`
    struct error error;
};

static bool is_in_cache(const struct download *download) {
    struct stat status;
    return stat(download->destination, &status) == 0 &&
           status.st_size == download->partial.total_bytes;
}

static bool report(const struct download *download, int64_t done_bytes, struct error *error) {
    return hub_report(&download->repository->client, download->file, done_bytes,
                      download->partial.total_bytes, error);
}

static bool store(struct download *download, const struct hub_reply *reply, const char *data,
                  size_t bytes, struct error *error) {
    struct hub_partial *partial = &download->partial;
    if (!download->begun && reply->first_byte != partial->done_bytes) {
        if (reply->first_byte != 0)
            return error_set(error, "the hub sent another part of the file than was asked for");
        if (!hub_partial_clear(partial, error)) // a server may ignore the range
            return false;
    }
    download->begun = true;
    if ((int64_t)bytes > partial->total_bytes - partial->done_bytes)
        return hub_partial_clear(partial, error) &&
               error_set(error, "the hub sent more than the file's %" PRId64 " bytes",
                         partial->total_bytes);
    return hub_partial_append(partial, data, bytes, error);
}

static bool receive(void *context, const struct hub_reply *reply, const char *data, size_t bytes) {
    struct download *download = context;
    const struct hub_partial *partial = &download->partial;
    if (!download->stopped && bytes)
        download->stopped = !store(download, reply, data, bytes, &download->error);
    if (!download->stopped && partial->done_bytes < partial->total_bytes)
        download->stopped = !report(download, partial->done_bytes, &download->error);
    return !download->stopped;
}

// Tries again after a broken connection, for as long as that gets further.
static bool fill(struct download *download, struct error *error) {
    struct hub_client *client = &download->repository->client;
    const struct hub_partial *partial = &download->partial;
    int64_t furthest = partial->done_bytes;
    for (int failures = 0; partial->done_bytes < partial->total_bytes;) {
        usleep(failures * failures * PAUSE_MICROSECONDS);
        struct hub_request request = {.path = download->url_path,
                                      .name = download->file,
                                      .first_byte = partial->done_bytes,
                                      .is_download = true,
                                      .receive = receive,
                                      .context = download};
        struct hub_reply reply;
        download->begun = false;
        bool answered = hub_request(client, &request, &reply, error);
        if (download->stopped) {
            *error = download->error;
            return false;
        }
        if (reply.status >= 400) // hub_request has waited for those that are worth another try
            return false;
        if (partial->done_bytes > furthest) {
            furthest = partial->done_bytes;
            failures = 0;
        } else if (++failures == ATTEMPTS_WITHOUT_PROGRESS) {
            if (answered)
                error_set(error, "the hub sent %" PRId64 " of %" PRId64 " bytes", furthest,
                          partial->total_bytes);
            return error_hint(error, "run the command again to resume the download");
        }
    }
    return true;
}

// A wrong digest may come of an earlier download's bytes or of chance, so it gets a second try.
static bool fill_and_verify(struct download *download, struct error *error) {
    struct hub_partial *partial = &download->partial;
    for (int attempt = 0; attempt < 2; attempt++) {
        if (!fill(download, error))
            return false;
        if (hub_digest_matches(partial->digest, partial->etag))
            return true;
        if (!hub_partial_clear(partial, error))
            return false;
    }
    error_set(error, "the download does not have the digest that the hub gives for it, %s",
              partial->etag);
    return error_hint(error, "check HF_ENDPOINT and any proxy; nothing was added to the cache");
}

static bool write_blob(struct download *download, struct error *error) {
    struct hub_partial *partial = &download->partial;
    bool is_checked = hub_etag_is_digest(partial->etag);
    if (!is_checked)
        terminal_line("warning: %s: the hub gives no digest, so only the size is checked",
                      download->file);
    bool ok = hub_partial_open(partial, is_checked, error) && fill_and_verify(download, error) &&
              hub_partial_commit(partial, download->destination, error);
    hub_partial_close(partial);
    return ok || is_in_cache(download); // the process that finishes first removes this one's file
}

// Waits for the lock that huggingface_hub takes, while its holder makes progress. The lock only
// saves a second download, so whatever else goes wrong with it, this goes on without.
static bool wait_for_lock(struct download *download, int lock, struct error *error) {
    const struct hub_partial *partial = &download->partial;
    double limit_seconds = (double)download->repository->environment.download_seconds;
    double last_change = clock_now();
    uint64_t last_stamp = 0;
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        struct hub_activity activity = hub_partial_activity(partial->blob);
        if (activity.stamp != last_stamp)
            last_change = clock_now();
        last_stamp = activity.stamp;
        if (clock_now() - last_change > limit_seconds) {
            terminal_line("%s: another program's download has stalled, so Baton makes its own",
                          download->file);
            break;
        }
        if (!report(download, activity.bytes < partial->total_bytes ? activity.bytes : 0, error))
            return false;
        usleep(PAUSE_MICROSECONDS);
    }
    return true;
}

// -1 if it cannot be opened.
static int open_lock(const struct hub_repository *repository, const char *etag) {
    folder_make(repository->locks, &(struct error){0});
    char *path = text_format("%s/%s.lock", repository->locks, etag);
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, LOCK_MODE);
    if (lock >= 0)
        fchmod(lock, LOCK_MODE); // whatever the umask
    free(path);
    return lock;
}

static bool obtain_blob(struct download *download, struct error *error) {
    int lock = open_lock(download->repository, download->partial.etag);
    bool ok = (lock < 0 || wait_for_lock(download, lock, error)) &&
              (is_in_cache(download) || write_blob(download, error));
    if (lock >= 0)
        close(lock);
    return ok;
}

// Makes a link to the blob, for `file` in a snapshot, under a temporary name that the caller frees.
// NULL if the file system has no links.
static char *make_link(const struct download *download) {
    struct buffer target = {0};
    for (const char *slash = download->file; (slash = strchr(slash, '/')); slash++)
        buffer_printf(&target, "../");
    buffer_printf(&target, "../../blobs/%s", download->partial.etag);
    char *stem = path_join(download->repository->folder, "link"), *path = hub_temporary_path(stem);
    if (symlink(target.data, path) != 0) {
        free(path);
        path = NULL;
    }
    free(stem);
    buffer_free(&target);
    return path;
}

static bool links_work(const struct download *download) {
    char *link = download->repository->environment.without_links ? NULL : make_link(download);
    bool works = link != NULL;
    if (works)
        unlink(link);
    free(link);
    return works;
}

// The rename replaces a link whose blob is gone.
static bool link_blob(const struct download *download, const char *path, struct error *error) {
    char *link = make_link(download);
    bool ok = (link && rename(link, path) == 0) || path_exists(path) ||
              error_system(error, "cannot create the link %s", path);
    if (link)
        unlink(link);
    free(link);
    return ok;
}

static bool add_to_snapshot(struct download *download, const char *path, struct error *error) {
    // The snapshot's folder comes first: huggingface_hub takes a repository without for corrupt.
    if (!hub_make_parent(path, error) || !hub_make_parent(download->partial.blob, error))
        return error_hint(error, "set HF_HOME to a folder that you can write to");
    bool linked = links_work(download);
    download->destination = linked ? download->partial.blob : path;
    return (is_in_cache(download) || obtain_blob(download, error)) &&
           (!linked || link_blob(download, path, error)) &&
           report(download, download->partial.total_bytes, error);
}

static bool check_metadata(const struct hub_reply *reply, struct error *error) {
    size_t length = 0;
    while (isalnum((unsigned char)reply->etag[length]) || reply->etag[length] == '-')
        length++;
    if (length > 0 && !reply->etag[length] && reply->bytes >= 0)
        return true;
    error_set(error, "the hub gave no usable ETag and size for the file");
    return error_hint(error, "check HF_ENDPOINT and any proxy");
}

bool hub_download(struct hub_repository *repository, const char *file, const char *path,
                  struct error *error) {
    char *escaped = hub_escape(file, true), *blob = NULL;
    const char *prefix = strcmp(repository->kind, "datasets") == 0 ? "/datasets" : "";
    struct download download = {
        .repository = repository,
        .file = file,
        .url_path =
            text_format("%s/%s/resolve/%s/%s", prefix, repository->id, repository->commit, escaped),
    };
    struct hub_request request = {.path = download.url_path, .name = file};
    struct hub_reply metadata;
    bool ok = hub_request(&repository->client, &request, &metadata, error) &&
              check_metadata(&metadata, error);
    if (ok) {
        blob = text_format("%s/blobs/%s", repository->folder, metadata.etag);
        download.partial = (struct hub_partial){
            .blob = blob, .etag = metadata.etag, .total_bytes = metadata.bytes};
        ok = add_to_snapshot(&download, path, error);
    }
    free(blob);
    free(download.url_path);
    free(escaped);
    return ok;
}
