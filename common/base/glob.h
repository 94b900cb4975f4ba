// Globs over paths: `*`, `?` and `[a-z]` within a name, `**` for any number of folders, and
// `{a,b}`. As in Python's glob and in shells, a wildcard does not match a name's leading dot.
#pragma once

#include "common/base/memory.h"

// Empty when zeroed. It owns its strings.
struct path_list {
    char **items;
    size_t count, capacity;
};

void path_list_free(struct path_list *paths);

// Adds the paths that match, if any: for each alternative in braces, in order of their bytes. The
// start of the pattern that names something which exists is taken as it stands, so a folder such as
// "exp [v2]" needs no escaping. Fails on a folder that it cannot read.
bool glob_find(const char *pattern, struct path_list *paths, struct error *error);

// Whether glob_find could give the file `path`, without a look at the disk. Both are relative.
bool glob_matches(const char *pattern, const char *path);
