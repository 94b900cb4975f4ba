// Decides which sequences run, and which pages of the cache each one has. It never touches the
// device: it says what to compute, and is told what was drawn.
//
//   waiting --admit--> running: prefill all but the last token, then decode --> finished
//      ^------------------ evicted, when the pages run out ----'
//
// A sequence is admitted once those before it have all their prefill scheduled. So it finds their
// pages in the cache, and only the youngest sequence can be part of the way through its prefill.
// None of this can change a sample: its tokens depend on its prefix and its sampling alone.
//
// A model with recurrent layers can continue a prefix only from a state. The later samples of a
// prompt copy their neighbour's, and others go back to the last snapshot among the pages that they
// found. Snapshots are left where a later request is likely to want one:
//
//   at the end of the pages that were found    for a third prompt with the same system text
//   at the prompt's last whole page            for a late sample, or a turn that rewrites the
//   answer at the newest page that was decoded        for the next turn, or a return from eviction
#pragma once

#include "common/job/requests.h"
#include "gend/state_pool.h"

struct sequence {
    int64_t id;
    struct sampling sampling;
    struct end_tokens stop_tokens;
    int32_t limit;
    ARRAY(int32_t) tokens;
    ARRAY(struct prefix_hash) hashes; // of its whole pages

    // While it runs.
    ARRAY(int32_t) pages;
    int32_t cached;          // tokens that `pages` and its state have seen, or are about to
    int32_t reused;          // of those, the ones that were there when it was admitted
    int32_t found_pages;     // the leading ones that it found in the cache
    int32_t published_pages; // and those that it has found or published
    bool decoding;           // it has begun to
    struct sequence_slots slots;
    int32_t saved_pages; // in the newest snapshot of its decoding
};

struct scheduler {
    int32_t max_running;
    ARRAY(struct sequence) waiting; // the next to run is the last
    ARRAY(struct sequence) running; // oldest first; a sequence's index is its row on the device
    struct page_cache cache;
    struct state_pool states;
};

// The pages must be enough for any one sequence at its limit. The slots for states are none, or at
// least `max_running`.
void scheduler_init(struct scheduler *scheduler, int32_t max_running, int32_t page_count,
                    int32_t slot_count);
void scheduler_free(struct scheduler *scheduler);

// `tokens` holds every request's tokens, one after another.
void scheduler_add(struct scheduler *scheduler, const struct sequence_request *requests,
                   int64_t count, const int32_t *tokens);
void scheduler_cancel(struct scheduler *scheduler, int64_t id); // which may be unknown

// One pass of prefill, which must be run before anything else is scheduled.
struct prefill {
    ARRAY(struct segment) segments; // a segment's source is its sequence's index
    // Each list is copied in order: the first before the segments, and the others after them.
    cache_copies states_before, states_after;
    cache_copies pages; // for sequences whose shared prefix ends inside a page
};

void prefill_free(struct prefill *prefill);

// Admits as many sequences as there is room for, and takes `max_rows` at most of their prefill. It
// replaces what `prefill` held. With states, `max_rows` is at least DELTA_CHUNK.
void scheduler_prefill(struct scheduler *scheduler, int32_t max_rows, struct prefill *prefill);

// The first `rows` running sequences each decode `steps` tokens.
struct burst {
    int32_t rows, steps;
};

// Finds pages for up to `max_steps` of decoding, evicting the youngest sequences if it must. No
// sequence is taken past its limit.
//
// A long prefill alternates with bursts, so that it does not stall the sequences that are decoding.
// If there are none, the burst has no rows until the prefill is over: a batch that starts together
// takes the fewest steps.
struct burst scheduler_burst(struct scheduler *scheduler, int32_t max_steps);

struct progress_report {
    ARRAY(struct sequence_progress) sequences;
    ARRAY(struct draw) draws;
};

// Takes in the burst's draws from each row's ring, up to any stop token, and retires the sequences
// that have finished. Appends to `report`.
void scheduler_advance(struct scheduler *scheduler, struct burst burst, const struct draw *rings,
                       struct progress_report *report);
