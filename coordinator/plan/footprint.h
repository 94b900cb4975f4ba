// The memory that a plan takes on each rank. Workspaces are measured with the functions that the
// workers lay them out with.
#pragma once

#include "coordinator/plan/planner.h"

// What the processes take outside the regions.
int64_t footprint_overhead_bytes(const struct job *job, const struct demand *demand);

// From the plan's stage and offloads: each store's placements, and every region but the scratch.
void footprint_place_stores(struct job *job);

// From the plan's sizes: the scratch makes up what the regions idle in a phase do not give it.
void footprint_size_scratch(struct job *job, const struct demand *demand);

// The pages of KV cache that fit in `device_bytes` beside the rest of the plan. It may be negative.
int64_t footprint_spare_pages(const struct job *job, int64_t device_bytes);
