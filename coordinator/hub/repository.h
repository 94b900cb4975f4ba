// One revision of a repository, and its folder in the cache:
//
//   models--OWNER--NAME/blobs/ETAG             a file's contents; ETAG.incomplete until whole
//                       snapshots/COMMIT/FILE  a relative link to a blob
//                       refs/REVISION          the commit that a branch or a tag last stood at
//                       listings/COMMIT.json   Baton's addition: all its files, fetched or not
#pragma once

#include <jansson.h>

#include "coordinator/hub/request.h"

struct hub_repository {
    const char *kind; // "models" or "datasets"
    const char *id, *revision;
    const struct hub_progress *progress;

    struct hub_client client;
    char *folder, *locks;
    char *commit, *snapshot;
    json_t *listing; // NULL for a snapshot that another program fetched, when the hub is away
    bool online;
    struct error why_offline;
};

// name.c. Whether a relative path stays within the folder that it is joined to.
bool hub_path_is_safe(const char *path);
bool hub_is_commit(const char *text);

// Given the first four fields, finds the commit: from the hub, or else from the cache. It is to be
// closed whether or not this succeeds.
bool hub_repository_open(struct hub_repository *repository, struct error *error);
void hub_repository_close(struct hub_repository *repository);

// A new list of the names of the files that match a glob.
json_t *hub_repository_match(const struct hub_repository *repository, const char *pattern);

// Sees to it that a file is in the snapshot.
bool hub_repository_fetch(struct hub_repository *repository, const char *file, struct error *error);

// Records the revision's commit. It comes last, so that a fetch that fails leaves the older
// snapshot in use.
bool hub_repository_remember(const struct hub_repository *repository, struct error *error);

// download.c. Downloads a file that the snapshot lacks, and gives the name of its blob.
bool hub_download(struct hub_repository *repository, const char *file, char **etag,
                  struct error *error);
