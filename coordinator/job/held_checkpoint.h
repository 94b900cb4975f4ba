// Keeps a checkpoint readable while the job that wrote it goes on, and may remove it.
#pragma once

#include "common/base/error.h"
#include "common/base/memory.h"

typedef ARRAY(int) held_files; // descriptors

// Opens each file of `checkpoint`, and makes `folder` of links to those descriptors. Any process of
// this user and host can read it as the checkpoint until the release, which is due even on failure.
bool checkpoint_hold(const char *checkpoint, const char *folder, held_files *files,
                     struct error *error);
void checkpoint_release(held_files *files);
