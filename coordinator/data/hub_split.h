// A data set on the hub, by its name, config and split.
#pragma once

#include "common/base/glob.h"
#include "coordinator/hub/data_set.h"

struct hub_split {
    const char *address; // hf://datasets/OWNER/NAME[@REVISION]
    const char *config;  // NULL for the default one
    const char *split;
};

// Fetches what the cache lacks of the split, and adds its files to `paths`. `commits` and
// `progress` may be NULL.
bool hub_split_fetch(struct hub_split split, struct hub_commits *commits, struct path_list *paths,
                     const struct hub_progress *progress, struct error *error);
