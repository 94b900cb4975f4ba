// How many samples a KV cache holds when each is as long as it may be. The whole pages of a prompt
// are shared by its group. With recurrent layers, a running sample needs a slot for its state too.
#pragma once

#include "coordinator/plan/planner.h"

int64_t cache_pages_for(const struct demand *demand, int64_t samples);

// The inverse, with a fraction for a sample that fits in part.
double cache_samples_in(const struct demand *demand, int64_t pages);

// The memory that is left for pages and slots, which may be negative, and the size of one of each.
struct cache_room {
    int64_t bytes;
    int64_t page_bytes, slot_bytes; // the second is 0 for a model with no recurrent layer
};

struct cache_sizes {
    int64_t samples; // that may run at once; 0 if none of full length fits
    int64_t pages, slots;
};

// Takes as much of the room as that many samples could use.
struct cache_sizes cache_divide(const struct demand *demand, struct cache_room room,
                                int64_t samples);
