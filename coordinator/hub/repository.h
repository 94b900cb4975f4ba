// One revision of a repository, and its folder in the cache:
//
//   models--OWNER--NAME/blobs/ETAG             a file's contents; see partial.h until they are
//   whole
//                       snapshots/COMMIT/FILE  a relative link to a blob, or else the file itself
//                       refs/REVISION          the commit that a branch or a tag last stood at
//                       trees/COMMIT.json      huggingface_hub's list of all the commit's files
//                       listings/COMMIT.json   Baton's
#pragma once

#include <jansson.h>

#include "coordinator/hub/request.h"

struct hub_repository {
    const char *kind; // "models" or "datasets"
    const char *id, *revision;
    const struct hub_progress *progress;
    struct hub_commits *commits; // may be NULL

    struct hub_environment environment;
    struct hub_client client;
    char *folder, *locks;
    char *commit, *snapshot;
    json_t *listing; // NULL for a snapshot that another program fetched, if the hub is unreachable
    bool is_latest;  // the hub has just said that the revision stands at this commit
    bool can_download;
    struct error why_not;
};

// name.c. Whether a relative path stays within the folder that it is joined to.
bool hub_path_is_safe(const char *path);
bool hub_is_commit(const char *text);

// Given the first five fields, finds the commit: in `commits`, at the hub, or else in the cache. It
// is to be closed whether or not this succeeds.
bool hub_repository_open(struct hub_repository *repository, struct error *error);
void hub_repository_close(struct hub_repository *repository);

// A new list of the names of the files that match a glob.
json_t *hub_repository_match(const struct hub_repository *repository, const char *pattern);

// Downloads a file unless the snapshot has it.
bool hub_repository_fetch(struct hub_repository *repository, const char *file, struct error *error);

// Records the revision's commit, in `commits` and, if it is the latest, in refs/. It comes last, so
// that a fetch that fails leaves the older snapshot in use.
void hub_repository_record(const struct hub_repository *repository);

bool hub_make_parent(const char *path, struct error *error);

// download.c. Downloads a file that the snapshot lacks, whose place there is `path`.
bool hub_download(struct hub_repository *repository, const char *file, const char *path,
                  struct error *error);
