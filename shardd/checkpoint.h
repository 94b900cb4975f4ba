// Saves this rank's share of the trained models, and restores them from any number of ranks'.
#pragma once

#include "shardd/holding.h"

// A thread that streams the live state to the disk. No store may be updated until it has ended.
struct saver;

struct saver *saver_start(const struct holdings *holdings, const struct save_request *request);
bool saver_is_done(const struct saver *saver);
// Waits for it, beating all the while, and frees it. Returns whether the shards are on the disk.
bool saver_finish(struct saver *saver, struct error *error);

// Gives the trained stores the state in the job's checkpoint. `staged` has room for a unit in fp32.
bool restore_stores(const struct holdings *holdings, void *staged, struct error *error);
