// The parent of a fork: the checkpoint that `resume_from` names.
#pragma once

#include "coordinator/config/config.h"

// Its folder with no links in it, since checkpoints/best may move on; NULL if the job is no fork.
// The caller frees it.
char *parent_folder(const struct config *config);

// The output_dir of the job that wrote it, or NULL if it has left that. The caller frees it.
char *parent_job_folder(const char *parent);

// Refuses one of this job's own checkpoints, and a folder that is no checkpoint. A fork whose
// output_dir `is_bound` has something of its own to go on from, so its parent may be gone.
bool parent_check(const char *parent, const char *output_dir, bool is_bound, struct error *error);
