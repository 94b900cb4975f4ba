// Keeps a repository's folder in the cache, in the layout that huggingface_hub reads and writes.
#include "coordinator/hub/repository.h"

#include <libgen.h>
#include <string.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/glob.h"
#include "common/terminal/terminal.h"
#include "coordinator/hub/partial.h"

#define LISTING_LIMIT_BYTES ((size_t)64 << 20)

static void place_in_cache(struct hub_repository *repository) {
    const char *cache = repository->environment.cache, *id = repository->id;
    const char *slash = strchr(id, '/');
    char *name =
        slash ? text_format("%s--%.*s--%s", repository->kind, (int)(slash - id), id, slash + 1)
              : text_format("%s--%s", repository->kind, id);
    repository->folder = path_join(cache, name);
    repository->locks = text_format("%s/.locks/%s", cache, name);
    free(name);
}

static char *ref_path(const struct hub_repository *repository) {
    return text_format("%s/refs/%s", repository->folder, repository->revision);
}

static char *listing_path(const struct hub_repository *repository) {
    return text_format("%s/listings/%s.json", repository->folder, repository->commit);
}

static char *commits_key(const struct hub_repository *repository) {
    return text_format("%s/%s@%s", repository->kind, repository->id, repository->revision);
}

// huggingface_hub's listing, where it has kept one. It does not serve for a model: the snapshot
// holds the forms of the tokenizer and the weights that transformers chose, which are enough.
static json_t *read_tree(const struct hub_repository *repository) {
    if (strcmp(repository->kind, "datasets") != 0)
        return NULL;
    char *path = text_format("%s/trees/%s.json", repository->folder, repository->commit);
    json_t *tree = file_read_json(path, LISTING_LIMIT_BYTES, 0, &(struct error){0}), *entry;
    json_t *files = json_object_get(tree, "files");
    json_t *listing = json_is_object(files) ? json_array() : NULL;
    const char *name;
    json_object_foreach(files, name, entry) {
        json_array_append_new(listing, json_string(name));
    }
    json_decref(tree);
    free(path);
    return listing;
}

// Takes over `listing`. If that is NULL, the cache's is read.
static void set_commit(struct hub_repository *repository, const char *commit, json_t *listing) {
    free(repository->commit);
    free(repository->snapshot);
    json_decref(repository->listing);
    repository->commit = text_copy(commit);
    repository->snapshot = text_format("%s/snapshots/%s", repository->folder, commit);
    char *path = listing_path(repository);
    if (!listing)
        listing = file_read_json(path, LISTING_LIMIT_BYTES, 0, &(struct error){0});
    repository->listing = listing ? listing : read_tree(repository);
    free(path);
}

static void read_ref(struct hub_repository *repository) {
    char *path = ref_path(repository);
    struct buffer commit = {0};
    if (file_read(path, 64, &commit, &(struct error){0}) && hub_is_commit(commit.data))
        set_commit(repository, commit.data, NULL);
    buffer_free(&commit);
    free(path);
}

// Starts from the commit that is known without the hub, if any, and says whether the job must keep
// to it.
static bool find_fixed_commit(struct hub_repository *repository) {
    const struct hub_commits *commits = repository->commits;
    char *key = commits_key(repository);
    const char *recorded =
        commits ? json_string_value(json_object_get(commits->by_name, key)) : NULL;
    free(key);
    const char *fixed = recorded ? recorded : repository->revision;
    if (hub_is_commit(fixed)) {
        set_commit(repository, fixed, NULL);
        return true;
    }
    read_ref(repository);
    return repository->commit && commits && commits->resuming;
}

static bool receive_listing(void *context, const struct hub_reply *reply, const char *data,
                            size_t bytes) {
    struct buffer *body = context;
    (void)reply;
    buffer_append(body, data, bytes);
    return body->bytes <= LISTING_LIMIT_BYTES;
}

static bool read_listing(struct hub_repository *repository, const char *revision,
                         const struct buffer *body, struct error *error) {
    json_t *answer = json_loadb(body->data, body->bytes, JSON_DECODE_INT_AS_REAL, NULL);
    const char *commit = json_string_value(json_object_get(answer, "sha"));
    const json_t *files = json_object_get(answer, "siblings");
    bool ok = commit && hub_is_commit(commit) && json_is_array(files);
    if (!ok)
        error_set(error, "the hub's answer is not a commit and a list of files");
    else if (hub_is_commit(revision) && strcmp(commit, revision) != 0)
        ok = error_set(error, "the hub answered with the commit %s", commit);
    if (ok) {
        json_t *listing = json_array();
        for (size_t i = 0; i < json_array_size(files); i++) {
            json_t *name = json_object_get(json_array_get(files, i), "rfilename");
            if (json_is_string(name))
                json_array_append(listing, name);
        }
        set_commit(repository, commit, listing);
    } else {
        error_hint(error, "check HF_ENDPOINT and any proxy");
    }
    json_decref(answer);
    return ok;
}

// With a listing to fall back on, a busy hub is not waited for here, but only if a file is missing.
static bool ask_hub(struct hub_repository *repository, const char *revision, struct error *error) {
    char *escaped = hub_escape(revision, false);
    char *path = text_format("/api/%s/%s/revision/%s", repository->kind, repository->id, escaped);
    struct buffer body = {0};
    struct hub_request request = {.path = path,
                                  .name = repository->id,
                                  .tries_once = repository->listing != NULL,
                                  .receive = receive_listing,
                                  .context = &body};
    struct hub_reply reply;
    bool ok = hub_request(&repository->client, &request, &reply, error) &&
              read_listing(repository, revision, &body, error);
    repository->can_download = ok || (request.tries_once && hub_is_busy(&reply));
    buffer_free(&body);
    free(path);
    free(escaped);
    return ok;
}

static bool has_snapshot(const struct hub_repository *repository) {
    return repository->snapshot && path_is_folder(repository->snapshot);
}

static void find_commit(struct hub_repository *repository) {
    struct error *why_not = &repository->why_not;
    const char *offline_by = repository->environment.offline_by;
    bool is_fixed = find_fixed_commit(repository);
    if (offline_by) {
        error_set(why_not, "not in the cache %s, and %s is set", repository->folder, offline_by);
        error_hint(why_not, "run once without %s, or give a local path", offline_by);
    } else if (is_fixed && repository->listing) {
        repository->can_download = true;
    } else if (is_fixed) {
        char *commit = text_copy(repository->commit);
        if (!ask_hub(repository, commit, why_not))
            error_context(why_not, "commit %s", commit);
        free(commit);
    } else if (ask_hub(repository, repository->revision, why_not)) {
        repository->is_latest = true;
    } else if (has_snapshot(repository) && !repository->client.interrupted) {
        terminal_line("warning: %s: %s, so the cached commit %s is used", repository->id,
                      why_not->message, repository->commit);
    }
}

bool hub_repository_open(struct hub_repository *repository, struct error *error) {
    if (!hub_environment_read(&repository->environment, error) ||
        !hub_client_open(&repository->client, &repository->environment, repository->progress,
                         error))
        return false;
    place_in_cache(repository);
    find_commit(repository);
    if (!repository->client.interrupted && (repository->can_download || has_snapshot(repository)))
        return true;
    *error = repository->why_not;
    return false;
}

void hub_repository_close(struct hub_repository *repository) {
    hub_client_close(&repository->client);
    hub_environment_free(&repository->environment);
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
        if (json_is_string(name) && glob_matches(pattern, json_string_value(name)))
            json_array_append(names, name);
    }
    if (repository->listing)
        return names;
    char *path = path_join(repository->snapshot, pattern);
    struct path_list found = {0};
    glob_find(path, &found, &(struct error){0});
    for (size_t i = 0; i < found.count; i++)
        json_array_append_new(names,
                              json_string(found.items[i] + strlen(repository->snapshot) + 1));
    path_list_free(&found);
    free(path);
    return names;
}

bool hub_make_parent(const char *path, struct error *error) {
    char *copy = text_copy(path);
    bool ok = folder_make(dirname(copy), error);
    free(copy);
    return ok;
}

bool hub_repository_fetch(struct hub_repository *repository, const char *file,
                          struct error *error) {
    if (!hub_path_is_safe(file)) {
        error_set(error, "the repository names a file outside itself");
        return error_hint(error, "do not use this repository");
    }
    char *path = path_join(repository->snapshot, file);
    bool ok = path_exists(path);
    if (!ok && repository->can_download)
        ok = hub_download(repository, file, path, error);
    else if (!ok)
        *error = repository->why_not;
    free(path);
    return ok || error_context(error, "%s", file);
}

// Leaves a file that is already right untouched. The temporary file is not in refs/, where
// huggingface_hub would take it for a branch. A cache that is another user's stays as it is.
static void keep_text(const struct hub_repository *repository, const char *path, const char *text) {
    struct error ignored;
    struct buffer old = {0};
    bool same = file_read(path, LISTING_LIMIT_BYTES, &old, &ignored) && strcmp(old.data, text) == 0;
    buffer_free(&old);
    if (same)
        return;
    char *stem = path_join(repository->folder, "record"), *temporary = hub_temporary_path(stem);
    if (!hub_make_parent(path, &ignored) || !file_write(temporary, text, strlen(text), &ignored) ||
        !path_commit(temporary, path, &ignored))
        unlink(temporary);
    free(temporary);
    free(stem);
}

void hub_repository_record(const struct hub_repository *repository) {
    char *key = commits_key(repository);
    char *ref = ref_path(repository), *listing = listing_path(repository);
    char *names = json_dumps(repository->listing, 0);
    if (repository->commits)
        json_object_set_new(repository->commits->by_name, key, json_string(repository->commit));
    if (names && repository->can_download)
        keep_text(repository, listing, names);
    if (repository->is_latest)
        keep_text(repository, ref, repository->commit);
    free(names);
    free(listing);
    free(ref);
    free(key);
}
