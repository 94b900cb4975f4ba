// Models and data files by their Hugging Face names, kept in the cache that `transformers` uses.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/base/error.h"

#define HUB_DATA_PREFIX "hf://datasets/"

// Is called often during a download, and once at its end with `done_bytes` equal to `total_bytes`.
// That is 0 while the hub is waited for. Returning false stops the download, which a later call
// resumes.
struct hub_progress {
    bool (*report)(void *context, const char *file, int64_t done_bytes, int64_t total_bytes);
    void *context;
};

// The commits that a job's names stand for. A name that has one here is fetched at that commit, and
// the cache's refs/ stay as they are. Any other is looked up, and added.
struct hub_commits {
    json_t *by_name; // {"models/OWNER/NAME@main": COMMIT}; a job keeps it with its checkpoints
    // The job has run before, maybe under a release that kept no commits. So a name that has none
    // takes the commit that the cache has for it, and the hub's latest only if there is none.
    bool resuming;
};

enum hub_need { HUB_WITHOUT_WEIGHTS, HUB_WITH_WEIGHTS };

// Whether `name` has the form [OWNER/]NAME[@REVISION].
bool hub_name_is_valid(const char *name);

// Fetches what the cache lacks of a model or a PEFT adapter, and gives its folder, which the
// caller frees. `commits` and `progress` may be NULL.
bool hub_model_at(const char *name, enum hub_need need, struct hub_commits *commits, char **folder,
                  const struct hub_progress *progress, struct error *error);

// The same for hf://datasets/OWNER/NAME[@REVISION]/FILE. FILE may be a glob, and then so is `path`.
bool hub_data_at(const char *address, struct hub_commits *commits, char **path,
                 const struct hub_progress *progress, struct error *error);
