// A state_dict as torch.save writes it: a zip archive, or before PyTorch 1.6 a run of pickles.
#pragma once

#include "common/weights/catalog.h"

// Adds the file's tensors to the catalog.
bool torch_file_list(struct catalog *catalog, const struct stored_file *file, struct error *error);
