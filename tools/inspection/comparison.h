// Several runs side by side, from the files in their folders. Any of them may still be running.
//
// A comparison is {"runs", "keys", "results", "curves"}. The first lists the folders. The next two
// have a list under each name, with a value for each run, and null where a run has none. The last
// lists what curves_to_json gives for each run.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

enum { RECENT_STEPS = 10 }; // the last ones, over which a figure of training is a mean

json_t *comparison_new(void);

// `status` is the folder's, from status_read.
bool comparison_add(json_t *comparison, const char *folder, const json_t *status,
                    struct error *error);

// After the last run: removes the keys in which the runs agree.
void comparison_finish(json_t *comparison);
