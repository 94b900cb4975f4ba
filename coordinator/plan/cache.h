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
    int64_t samples; // that may run at once; 0 if the least does not fit
    int64_t pages, slots;
};

// What one sample of full length needs, be it a step's or an evaluation's.
int64_t cache_least_pages(const struct demand *demand);

// Takes the pages and slots of `least`, and as much more of the room as that many samples could
// use.
struct cache_sizes cache_divide(const struct demand *demand, struct cache_room room,
                                struct cache_sizes least, int64_t samples);
