// Keeps a repository's folder in the cache, in the layout that huggingface_hub reads and writes.
#include "coordinator/hub/repository.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <libgen.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/file.h"

#define LISTING_LIMIT_BYTES ((size_t)64 << 20)

static char *home_folder(void) {
    const char *chosen = hub_variable("HF_HOME"), *caches = hub_variable("XDG_CACHE_HOME");
    const char *home = hub_variable("HOME");
    if (chosen)
        return text_copy(chosen);
    return caches ? path_join(caches, "huggingface")
                  : path_join(home ? home : ".", ".cache/huggingface");
}

static void place_in_cache(struct hub_repository *repository, const char *home) {
    const char *chosen = hub_variable("HF_HUB_CACHE"), *id = repository->id;
    char *cache = chosen ? text_copy(chosen) : path_join(home, "hub");
    const char *slash = strchr(id, '/');
    char *name =
        slash ? text_format("%s--%.*s--%s", repository->kind, (int)(slash - id), id, slash + 1)
              : text_format("%s--%s", repository->kind, id);
    repository->folder = path_join(cache, name);
    repository->locks = text_format("%s/.locks/%s", cache, name);
    free(name);
    free(cache);
}

static bool is_offline(void) {
    static const char *const truths[] = {"1", "true", "yes", "on"};
    const char *value = hub_variable("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT_OF(truths); i++)
        if (strcasecmp(value, truths[i]) == 0)
            return true;
    return false;
}

static bool receive_listing(void *context, const struct hub_reply *reply, const char *data,
                            size_t bytes) {
    struct buffer *body = context;
    (void)reply;
    buffer_append(body, data, bytes);
    return body->bytes <= LISTING_LIMIT_BYTES;
}

static bool read_listing(struct hub_repository *repository, const struct buffer *body,
                         struct error *error) {
    json_t *answer = json_loadb(body->data, body->bytes, JSON_DECODE_INT_AS_REAL, NULL);
    const char *commit = json_string_value(json_object_get(answer, "sha"));
    const json_t *files = json_object_get(answer, "siblings");
    bool ok = commit && hub_is_commit(commit) && json_is_array(files);
    if (ok) {
        repository->commit = text_copy(commit);
        repository->listing = json_array();
        for (size_t i = 0; i < json_array_size(files); i++) {
            json_t *name = json_object_get(json_array_get(files, i), "rfilename");
            if (json_is_string(name))
                json_array_append(repository->listing, name);
        }
    } else {
        error_set(error, "the hub's answer is not a commit and a list of files");
        error_hint(error, "check HF_ENDPOINT and any proxy");
    }
    json_decref(answer);
    return ok;
}

static bool ask_hub(struct hub_repository *repository, struct error *error) {
    if (is_offline()) {
        error_set(error, "not in the cache %s, and HF_HUB_OFFLINE is set", repository->folder);
        return error_hint(error, "run once without HF_HUB_OFFLINE, or give a local path");
    }
    char *revision = hub_escape(repository->revision, false);
    char *path = text_format("/api/%s/%s/revision/%s", repository->kind, repository->id, revision);
    struct buffer body = {0};
    struct hub_request request = {.path = path, .receive = receive_listing, .context = &body};
    struct hub_reply reply;
    bool ok = hub_request(&repository->client, &request, &reply, error) &&
              read_listing(repository, &body, error);
    buffer_free(&body);
    free(path);
    free(revision);
    return ok;
}

static char *ref_path(const struct hub_repository *repository) {
    return text_format("%s/refs/%s", repository->folder, repository->revision);
}

static char *listing_path(const struct hub_repository *repository) {
    return text_format("%s/listings/%s.json", repository->folder, repository->commit);
}

// The commit that the cache has for the revision, or NULL. The caller frees it.
static char *cached_commit(const struct hub_repository *repository) {
    if (hub_is_commit(repository->revision))
        return text_copy(repository->revision);
    char *path = ref_path(repository);
    struct buffer commit = {0};
    struct error ignored;
    if (!file_read(path, 64, &commit, &ignored) || !hub_is_commit(commit.data))
        buffer_free(&commit);
    free(path);
    return commit.data;
}

bool hub_repository_open(struct hub_repository *repository, struct error *error) {
    char *home = home_folder();
    place_in_cache(repository, home);
    bool ok = hub_client_open(&repository->client, home, error);
    free(home);
    if (!ok)
        return false;
    repository->online = ask_hub(repository, &repository->why_offline);
    if (!repository->online)
        repository->commit = cached_commit(repository);
    if (repository->commit)
        repository->snapshot =
            text_format("%s/snapshots/%s", repository->folder, repository->commit);
    if (repository->online)
        return true;
    if (!repository->snapshot || !path_is_folder(repository->snapshot)) {
        *error = repository->why_offline;
        return false;
    }
    char *path = listing_path(repository);
    struct error ignored;
    repository->listing = file_read_json(path, LISTING_LIMIT_BYTES, 0, &ignored);
    free(path);
    return true;
}

void hub_repository_close(struct hub_repository *repository) {
    hub_client_close(&repository->client);
    json_decref(repository->listing);
    free(repository->snapshot);
    free(repository->commit);
    free(repository->locks);
    free(repository->folder);
}

json_t *hub_repository_match(const struct hub_repository *repository, const char *pattern) {
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(repository->listing); i++) {
        json_t *name = json_array_get(repository->listing, i);
        if (json_is_string(name) && fnmatch(pattern, json_string_value(name), FNM_PATHNAME) == 0)
            json_array_append(names, name);
    }
    if (repository->listing)
        return names;
    char *path = path_join(repository->snapshot, pattern);
    glob_t found = {0};
    glob(path, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        json_array_append_new(names,
                              json_string(found.gl_pathv[i] + strlen(repository->snapshot) + 1));
    globfree(&found);
    free(path);
    return names;
}

static bool make_parent(const char *path, struct error *error) {
    char *copy = text_copy(path);
    bool ok = folder_make(dirname(copy), error);
    free(copy);
    return ok;
}

static bool link_blob(const char *path, const char *file, const char *etag, struct error *error) {
    struct buffer target = {0};
    for (const char *slash = file; (slash = strchr(slash, '/')); slash++)
        buffer_printf(&target, "../");
    buffer_printf(&target, "../../blobs/%s", etag);
    bool ok = make_parent(path, error) && (symlink(target.data, path) == 0 || errno == EEXIST ||
                                           error_system(error, "cannot create the link %s", path));
    buffer_free(&target);
    return ok;
}

bool hub_repository_fetch(struct hub_repository *repository, const char *file,
                          struct error *error) {
    if (!hub_path_is_safe(file)) {
        error_set(error, "the repository names a file outside itself");
        return error_hint(error, "do not use this repository");
    }
    char *path = path_join(repository->snapshot, file), *etag = NULL;
    bool ok = path_exists(path);
    if (!ok && repository->online)
        ok = hub_download(repository, file, &etag, error) && link_blob(path, file, etag, error);
    else if (!ok)
        *error = repository->why_offline;
    free(etag);
    free(path);
    return ok || error_context(error, "%s", file);
}

// Leaves a file that is already right untouched.
static bool keep_text(const char *path, const char *text, struct error *error) {
    struct buffer old = {0};
    bool same = file_read(path, LISTING_LIMIT_BYTES, &old, error) && strcmp(old.data, text) == 0;
    buffer_free(&old);
    return same || (make_parent(path, error) && file_write(path, text, strlen(text), error));
}

bool hub_repository_remember(const struct hub_repository *repository, struct error *error) {
    if (!repository->online || access(repository->folder, W_OK) != 0) // a shared, read-only cache
        return true;
    int lock = open(repository->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    flock(lock, LOCK_EX); // jobs that start together write the same two files
    char *ref = ref_path(repository), *listing = listing_path(repository);
    char *names = json_dumps(repository->listing, 0);
    bool ok = keep_text(listing, names, error) &&
              (hub_is_commit(repository->revision) || keep_text(ref, repository->commit, error));
    free(names);
    free(listing);
    free(ref);
    close(lock);
    return ok;
}
