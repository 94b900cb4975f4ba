// The folders that `save_to_disk` writes, for a Dataset or a DatasetDict.
#pragma once

#include "coordinator/data/source.h"

bool saved_folder_is(const char *path);

// Adds the Arrow files of a Dataset, or of a DatasetDict's `split`, in the order of their rows.
bool saved_folder_find(const char *folder, const char *split, struct source_paths *paths,
                       struct error *error);
