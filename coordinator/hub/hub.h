// Models and data files by their Hugging Face names, kept in the cache that `transformers` uses.
// Reads HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_TOKEN_PATH, HF_ENDPOINT and HF_HUB_OFFLINE.
#pragma once

#include <stdint.h>

#include "common/base/error.h"

#define HUB_DATA_PREFIX "hf://datasets/"

// Hears how a download stands, often, and once at its end with `done_bytes` equal to `total_bytes`.
// Returning false stops the download, which a later call resumes.
struct hub_progress {
    bool (*report)(void *context, const char *file, int64_t done_bytes, int64_t total_bytes);
    void *context;
};

enum hub_need { HUB_WITHOUT_WEIGHTS, HUB_WITH_WEIGHTS };

// Whether `name` has the form [OWNER/]NAME[@REVISION].
bool hub_name_is_valid(const char *name);

// Fetches what the cache lacks of a model or a PEFT adapter, and gives its folder, which the
// caller frees. `progress` may be NULL.
bool hub_model(const char *name, enum hub_need need, char **folder,
               const struct hub_progress *progress, struct error *error);

// The same for hf://datasets/OWNER/NAME[@REVISION]/FILE. FILE may be a glob, and then so is `path`.
bool hub_data(const char *address, char **path, const struct hub_progress *progress,
              struct error *error);
