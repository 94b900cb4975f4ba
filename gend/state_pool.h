// Keeps account of the slots for recurrent layers' states. A state is as large as dozens of pages,
// so most pages have none: a running sequence has a slot of its own, and the other slots hold
// *snapshots*, each the state at the end of some prefix's last page. A snapshot is found by that
// page's hash until its slot is needed, the longest unused first.
//
// The device's work for a pass of prefill is `copies_before`, then the segments, then
// `copies_after`. Each list is in order, so a slot may be given away as soon as its copy is listed.
#pragma once

#include "gend/page_cache.h"

struct cache_copy {
    int32_t from, to; // pages, or slots
};
typedef ARRAY(struct cache_copy) cache_copies;

struct state_pool {
    struct page_cache slots; // of which there are none if the model has no recurrent layer

    // Of the pass that is being scheduled.
    cache_copies copies_before, copies_after;
    ARRAY(int32_t) unwritten; // snapshots that its segments will write, each with a reference
};

void state_pool_init(struct state_pool *pool, int32_t slots);
void state_pool_free(struct state_pool *pool);

// Each of these gives a sequence its own slot, which `page_cache_release` takes back.

// It starts as `slot` will be after the segments.
int32_t state_pool_fork(struct state_pool *pool, int32_t slot);

struct restored_state {
    int32_t slot;
    int32_t pages; // that the state has seen
    bool late;     // it is there only after the segments
};

// It starts from the last snapshot among the first `pages` of a sequence, whose hashes are given.
struct restored_state state_pool_restore(struct state_pool *pool, const struct prefix_hash *hashes,
                                         int32_t pages);

// A slot for a segment to write the snapshot in. Some slot must be free. NONE if the snapshot
// exists.
int32_t state_pool_reserve(struct state_pool *pool, struct prefix_hash hash);

// Makes a snapshot of a sequence's own slot. Some slot must be free.
void state_pool_save(struct state_pool *pool, int32_t slot, struct prefix_hash hash);

// Gives up the pass's copies, in place of what the two lists held.
void state_pool_end_pass(struct state_pool *pool, cache_copies *before, cache_copies *after);
