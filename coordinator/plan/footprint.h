// The memory that a plan takes on each rank. Workspaces are measured with the functions that the
// workers lay them out with.
#pragma once

#include "coordinator/plan/cache.h"

// The graphs of decoding steps, for a range of 512 rows.
int64_t footprint_graph_bytes(const struct job *job);

// What the processes take outside the regions, with the graphs of the first range.
int64_t footprint_overhead_bytes(const struct job *job, const struct demand *demand);

// From the plan's stage and offloads: each store's placements, and every region but the scratch.
void footprint_place_stores(struct job *job);

// From the plan's sizes: the scratch makes up what the regions idle in a phase do not give it.
void footprint_size_scratch(struct job *job, const struct demand *demand);

// What the rest of the plan leaves of `device_bytes`.
struct cache_room footprint_cache_room(const struct job *job, int64_t device_bytes);
