// Decides which sequences run, and which pages of the cache each one has. It never touches the
// device: it says what to compute, and is told what was drawn.
//
//   waiting --admit--> running: prefill all but the last token, then decode --> finished
//      ^------------------ evicted, when the pages run out ----'
//
// Neighbours with a common prefix share its pages, so a prompt is prefilled once and stored once.
// None of this can change a sample: its tokens depend on its prefix and its key alone.
#pragma once

#include "common/base/memory.h"
#include "common/job/requests.h"

struct sequence {
    int64_t id;
    struct sampling sampling;
    struct end_tokens stop_tokens;
    int32_t limit;
    ARRAY(int32_t) tokens;
    ARRAY(int32_t) pages;
    int32_t cached; // tokens whose keys are in `pages`, or on their way there
};

// A sequence whose shared prefix ends inside a page gets its own copy of that page.
struct page_copy {
    int32_t from, to;
};

struct scheduler {
    int32_t max_running;
    ARRAY(struct sequence) waiting; // the next to run is the last
    ARRAY(struct sequence) running; // oldest first; a sequence's index is its row on the device
    ARRAY(int32_t) free_pages;
    int32_t *references; // for each page, the sequences that have it
    // To be made in order, after all prefill and before any decoding. The caller empties it.
    ARRAY(struct page_copy) copies;
};

// The pages must be enough for any one sequence at its limit.
void scheduler_init(struct scheduler *scheduler, int32_t max_running, int32_t page_count);
void scheduler_free(struct scheduler *scheduler);

// `tokens` holds every request's tokens, one after another.
void scheduler_add(struct scheduler *scheduler, const struct sequence_request *requests,
                   int64_t count, const int32_t *tokens);
void scheduler_cancel(struct scheduler *scheduler, int64_t id); // which may be unknown

// Starts as many waiting sequences as there is room for.
void scheduler_admit(struct scheduler *scheduler);

// Takes the next `max_rows` at most of what the running sequences have yet to prefill. A segment's
// source is its sequence's index. Returns the number of segments, 0 when there is nothing left.
int32_t scheduler_prefill(struct scheduler *scheduler, int32_t max_rows, struct segment *segments);

// Finds pages for up to `max_steps` of decoding, evicting the youngest sequences if it must.
// Returns the number of steps, which takes no sequence past its limit.
int32_t scheduler_reserve(struct scheduler *scheduler, int32_t max_steps);

struct progress_report {
    ARRAY(struct sequence_progress) sequences;
    ARRAY(struct draw) draws;
};

// Takes in `steps` draws for each running sequence from its ring, up to any stop token, and retires
// those that have finished. Appends to `report`.
void scheduler_advance(struct scheduler *scheduler, const struct draw *rings, int32_t steps,
                       struct progress_report *report);
