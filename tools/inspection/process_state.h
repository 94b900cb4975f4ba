// What the status board cannot say of a running job's processes, but time and the kernel can.
#pragma once

#include <jansson.h>
#include <stdbool.h>

// Adds `resident_bytes` and `condition` to each process of `status`, and to each worker
// `silent_seconds`, counted on from `earlier`: the status `seconds` before, or NULL. Returns
// whether every worker has been seen to beat since then.
bool process_state_add(json_t *status, const json_t *earlier, double seconds);
