// When checkpoints are written, how they come to be whole, and which are kept.
//
// The coordinator puts its files in step-N.partial, and each shardd then adds its shards while the
// job goes on. When all have reported, the folder is renamed, and only then are older ones removed.
// A checkpoint of step N can begin at any time up to the first update of step N + 1.
#pragma once

#include "coordinator/tasks/run.h"

struct checkpoints;

// For a run that stands at its newest checkpoint, or at the start, and whose journal is open.
// `inputs` goes into each manifest. The event loop completes each checkpoint, and serves SIGUSR1.
struct checkpoints *checkpoints_open(struct run *run, json_t *inputs);
// Removes any that is unfinished, so the workers must be gone.
void checkpoints_close(struct checkpoints *checkpoints);

// Each begins a checkpoint if one is due.
bool checkpoints_after_step(struct checkpoints *checkpoints, struct error *error);
// Also call this as a start begins, since an earlier one may have ended before it could.
bool checkpoints_after_evaluation(struct checkpoints *checkpoints, struct error *error);

// Returns when the one in hand, if any, is whole.
bool checkpoints_wait(struct checkpoints *checkpoints, struct error *error);
// Returns when the last finished step has a checkpoint, unless they are off.
bool checkpoints_finish(struct checkpoints *checkpoints, struct error *error);
int64_t checkpoints_newest(const struct checkpoints *checkpoints); // its step, or 0

bool position_from_manifest(json_t *manifest, struct position *position);
