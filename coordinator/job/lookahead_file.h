// A checkpoint's lookahead.json: the samples that were begun for later steps. It is there only if
// there are any, and the manifest then has its digest.
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "coordinator/rl/trajectory.h"

// Writes the file into `folder`, and its digest into `manifest`.
bool lookahead_file_write(const char *folder, const struct trajectories *lookahead,
                          json_t *manifest, struct error *error);

bool lookahead_file_exists(const struct checkpoint *checkpoint);
bool lookahead_file_verify(const struct checkpoint *checkpoint, struct error *error);

// Adds the samples of the checkpoint in `folder` to `lookahead`, whose data set and group are set.
// If the rows now have other tokens it adds none, and they are sampled afresh.
bool lookahead_file_read(const char *folder, struct trajectories *lookahead, struct error *error);
