// Tells rows that the user has changed from rows that only this release of Baton reads or
// tokenizes in another way. A job goes on with the second kind, and says so.
#pragma once

#include "coordinator/setup/setup.h"

// `before` and `now` are from inputs_digest. Gives each data set of the second kind its present
// digests in `before`, so that no later comparison blames it, and returns whether there was one.
// `record` is the folder's resume.json, or NULL; `warnings` may be NULL too.
bool changed_rows_excuse(const struct setup *setup, const json_t *record, json_t *before,
                         const json_t *now, json_t *warnings);
