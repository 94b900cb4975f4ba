// A file while it is written into a cache that other programs, on other hosts too, write at once.
// Nothing here relies on a lock, since flock does nothing on some shared file systems:
//
// - A process writes only to a file under a random name of its own, and renames it when it is
// whole.
// - On stopping early it closes that file and renames it ETAG.baton.incomplete. One later process
//   takes that over, by renaming it again.
// - Any other ETAG.baton-*.incomplete may still have a writer, so it is copied and never continued.
// - Other programs' partial files may have holes, and are neither read nor removed.
#pragma once

#include <stdio.h>

#include "common/base/error.h"
#include "coordinator/hub/digest.h"

struct hub_partial {
    const char *blob, *etag; // the path blobs/ETAG, and its last name
    int64_t total_bytes;

    char *path;
    FILE *file;
    int64_t done_bytes;
    EVP_MD_CTX *digest; // of those bytes
};

// FOLDER/STEM.baton-RANDOM.incomplete for the `stem` FOLDER/STEM, which the caller frees.
// `hf cache prune` removes what a crash leaves under such a name in blobs/.
char *hub_temporary_path(const char *stem);

// Given the first three fields, starts a file. With `resume` it holds what an earlier download got.
// It is to be closed whether or not this succeeds.
bool hub_partial_open(struct hub_partial *partial, bool resume, struct error *error);

// Keeps the bytes for a later download, unless they were committed or cleared.
void hub_partial_close(struct hub_partial *partial);

bool hub_partial_append(struct hub_partial *partial, const char *data, size_t bytes,
                        struct error *error);
bool hub_partial_clear(struct hub_partial *partial, struct error *error);

// Renames the whole file to `destination`, and removes Baton's other partial files of this blob.
bool hub_partial_commit(struct hub_partial *partial, const char *destination, struct error *error);

// The size of the longest partial file of this blob, whichever program writes it, and a number that
// changes whenever any of them does.
struct hub_activity {
    int64_t bytes;
    uint64_t stamp;
};
struct hub_activity hub_partial_activity(const char *blob);
