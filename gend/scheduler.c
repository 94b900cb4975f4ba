// Continuous batching over a paged cache.
#include "gend/scheduler.h"

#include <string.h>

#include "common/base/number.h"

_Static_assert(DRAW_RING - 1 <= (int)STATE_REWIND,
               "a burst's state serves for the page that it ended");

void scheduler_init(struct scheduler *scheduler, int32_t max_running, int32_t page_count,
                    int32_t slot_count) {
    INVARIANT(slot_count == 0 || slot_count >= max_running);
    *scheduler = (struct scheduler){.max_running = max_running};
    page_cache_init(&scheduler->cache, page_count);
    state_pool_init(&scheduler->states, slot_count);
}

static bool keeps_states(const struct scheduler *scheduler) {
    return scheduler->states.slots.count > 0;
}

// The last page first, so that a prefix stays in the cache longer than what follows it.
static void release(struct scheduler *scheduler, struct sequence *sequence) {
    for (size_t i = sequence->pages.count; i > 0; i--)
        page_cache_release(&scheduler->cache, sequence->pages.items[i - 1]);
    ARRAY_FREE(&sequence->pages);
    if (sequence->slots.own != NONE)
        page_cache_release(&scheduler->states.slots, sequence->slots.own);
    sequence->slots = (struct sequence_slots){.own = NONE};
    sequence->cached = sequence->found_pages = sequence->published_pages = 0;
    sequence->decoding = false;
}

static void retire(struct scheduler *scheduler, struct sequence *sequence) {
    release(scheduler, sequence);
    ARRAY_FREE(&sequence->tokens);
    ARRAY_FREE(&sequence->hashes);
}

void scheduler_free(struct scheduler *scheduler) {
    for (size_t i = 0; i < scheduler->waiting.count; i++)
        retire(scheduler, &scheduler->waiting.items[i]);
    for (size_t i = 0; i < scheduler->running.count; i++)
        retire(scheduler, &scheduler->running.items[i]);
    ARRAY_FREE(&scheduler->waiting);
    ARRAY_FREE(&scheduler->running);
    page_cache_free(&scheduler->cache);
    state_pool_free(&scheduler->states);
}

static void hash_whole_pages(struct sequence *sequence) {
    for (size_t page = sequence->hashes.count; page < sequence->tokens.count / PAGE_TOKENS;
         page++) {
        struct prefix_hash before =
            page ? sequence->hashes.items[page - 1] : (struct prefix_hash){0};
        ARRAY_PUSH(&sequence->hashes,
                   prefix_hash_next(before, sequence->tokens.items + page * PAGE_TOKENS));
    }
}

void scheduler_add(struct scheduler *scheduler, const struct sequence_request *requests,
                   int64_t count, const int32_t *tokens) {
    ARRAY_RESERVE(&scheduler->waiting, count);
    struct sequence *waiting = scheduler->waiting.items;
    memmove(waiting + count, waiting, scheduler->waiting.count * sizeof *waiting);
    scheduler->waiting.count += count;
    for (int64_t i = 0; i < count; i++) {
        const struct sequence_request *request = &requests[i];
        struct sequence *sequence = &waiting[count - 1 - i];
        *sequence = (struct sequence){.id = request->id,
                                      .sampling = request->sampling,
                                      .stop_tokens = request->stop_tokens,
                                      .limit = request->limit,
                                      .slots.own = NONE};
        ARRAY_APPEND(&sequence->tokens, tokens, request->token_count);
        hash_whole_pages(sequence);
        tokens += request->token_count;
    }
}

static void remove_from(struct scheduler *scheduler, struct sequence *sequences, size_t *count,
                        int64_t id) {
    for (size_t i = 0; i < *count; i++) {
        if (sequences[i].id != id)
            continue;
        retire(scheduler, &sequences[i]);
        memmove(sequences + i, sequences + i + 1, (--*count - i) * sizeof *sequences);
        return;
    }
}

void scheduler_cancel(struct scheduler *scheduler, int64_t id) {
    remove_from(scheduler, scheduler->waiting.items, &scheduler->waiting.count, id);
    remove_from(scheduler, scheduler->running.items, &scheduler->running.count, id);
}

static int32_t prefill_length(const struct sequence *sequence) {
    return (int32_t)sequence->tokens.count - 1;
}

static struct sequence *youngest(const struct scheduler *scheduler) {
    size_t count = scheduler->running.count;
    return count ? &scheduler->running.items[count - 1] : NULL;
}

static bool is_prefilling(const struct sequence *sequence) {
    return sequence && sequence->cached < prefill_length(sequence);
}

static void publish_full_pages(struct scheduler *scheduler, struct sequence *sequence) {
    for (; sequence->published_pages < sequence->cached / PAGE_TOKENS; sequence->published_pages++)
        page_cache_publish(&scheduler->cache, sequence->pages.items[sequence->published_pages],
                           sequence->hashes.items[sequence->published_pages]);
}

static void acquire_prefix(struct scheduler *scheduler, struct sequence *sequence) {
    while (sequence->cached + PAGE_TOKENS <= prefill_length(sequence)) {
        int32_t page =
            page_cache_acquire(&scheduler->cache, sequence->hashes.items[sequence->found_pages]);
        if (page == NONE)
            return;
        ARRAY_PUSH(&sequence->pages, page);
        sequence->published_pages = ++sequence->found_pages;
        sequence->cached += PAGE_TOKENS;
    }
}

// Whether all that the sequence has left to prefill is in one page of its neighbour's, and in its
// state, as it is for the later samples of a prompt.
static bool can_copy_rest(const struct scheduler *scheduler, const struct sequence *sequence,
                          const struct sequence *neighbour) {
    int32_t length = prefill_length(sequence);
    if (!neighbour || length == 0 || length - sequence->cached >= PAGE_TOKENS)
        return false;
    bool reached =
        keeps_states(scheduler) ? neighbour->cached == length : neighbour->cached >= length;
    return reached &&
           memcmp(sequence->tokens.items, neighbour->tokens.items, length * sizeof(int32_t)) == 0;
}

// A pass of prefill, while it is scheduled.
struct filling {
    struct prefill *prefill;
    int32_t rows, free_rows;
};

static void copy_rest(struct scheduler *scheduler, struct sequence *sequence,
                      const struct sequence *neighbour, struct prefill *prefill) {
    int32_t page = sequence->found_pages;
    if (is_prefilling(sequence))
        ARRAY_PUSH(&prefill->pages,
                   (struct cache_copy){neighbour->pages.items[page], sequence->pages.items[page]});
    if (keeps_states(scheduler))
        sequence->slots.own = state_pool_fork(&scheduler->states, neighbour->slots.own);
    sequence->cached = prefill_length(sequence);
}

// The sequence keeps the pages that it found beyond the snapshot, and writes the same bits to them.
static void restore_state(struct scheduler *scheduler, struct sequence *sequence,
                          struct filling *filling) {
    struct restored_state state =
        state_pool_restore(&scheduler->states, sequence->hashes.items, sequence->found_pages);
    sequence->slots.own = state.slot;
    sequence->cached = state.pages * PAGE_TOKENS;
    if (state.late)
        filling->free_rows = 0;
}

// One spare page is kept for each of these, or a newcomer would soon be evicted again.
static int64_t growing_sequences(const struct scheduler *scheduler) {
    int64_t count = 0;
    for (size_t i = 0; i < scheduler->running.count; i++) {
        const struct sequence *sequence = &scheduler->running.items[i];
        count += (int64_t)sequence->pages.count * PAGE_TOKENS < sequence->limit - 1;
    }
    return count;
}

// Returns whether there was a sequence, and room for it.
static bool admit_next(struct scheduler *scheduler, struct filling *filling) {
    if (!scheduler->waiting.count || scheduler->running.count == (size_t)scheduler->max_running)
        return false;
    struct sequence *sequence = &scheduler->waiting.items[scheduler->waiting.count - 1];
    int64_t pages = divide_up((int64_t)sequence->tokens.count, PAGE_TOKENS);
    acquire_prefix(scheduler, sequence);
    if (scheduler->cache.free_count <
        pages - sequence->found_pages + growing_sequences(scheduler)) {
        INVARIANT(scheduler->running.count > 0);
        release(scheduler, sequence);
        return false;
    }
    while ((int64_t)sequence->pages.count < pages)
        ARRAY_PUSH(&sequence->pages, page_cache_allocate(&scheduler->cache));

    const struct sequence *neighbour = youngest(scheduler);
    if (can_copy_rest(scheduler, sequence, neighbour))
        copy_rest(scheduler, sequence, neighbour, filling->prefill);
    else if (keeps_states(scheduler))
        restore_state(scheduler, sequence, filling);
    sequence->reused = sequence->cached;
    ARRAY_PUSH(&scheduler->running, *sequence);
    scheduler->waiting.count--;
    return true;
}

// Each sequence that may yet be admitted to this pass has the first claim on a slot.
static bool has_spare_slot(const struct scheduler *scheduler) {
    int64_t free_rows = scheduler->max_running - (int64_t)scheduler->running.count;
    return scheduler->states.slots.free_count >
           smaller((int64_t)scheduler->waiting.count, free_rows);
}

static void reserve_snapshots(struct scheduler *scheduler, struct sequence *sequence,
                              struct segment segment) {
    const int32_t wanted[STATE_SNAPSHOTS] = {sequence->found_pages,
                                             prefill_length(sequence) / PAGE_TOKENS};
    for (int i = 0; i < STATE_SNAPSHOTS; i++) {
        int32_t position = wanted[i] * PAGE_TOKENS;
        if (position <= segment.past || position > segment.past + segment.length ||
            !has_spare_slot(scheduler))
            continue;
        int32_t slot =
            state_pool_reserve(&scheduler->states, sequence->hashes.items[wanted[i] - 1]);
        if (slot != NONE)
            sequence->slots.snapshots[i] = (struct state_snapshot){position, slot};
    }
}

// A page is published as soon as it is scheduled, since a pass stores all its keys before it reads
// any.
static void prefill_youngest(struct scheduler *scheduler, struct filling *filling) {
    struct sequence *sequence = youngest(scheduler);
    int32_t length = prefill_length(sequence) - sequence->cached;
    if (length > filling->free_rows)
        length =
            filling->free_rows - (keeps_states(scheduler) ? filling->free_rows % DELTA_CHUNK : 0);
    if (length == 0)
        return;
    struct segment segment = {filling->rows, length, sequence->cached,
                              (int32_t)scheduler->running.count - 1};
    ARRAY_PUSH(&filling->prefill->segments, segment);
    if (keeps_states(scheduler))
        reserve_snapshots(scheduler, sequence, segment);
    sequence->cached += length;
    filling->rows += length;
    filling->free_rows -= length;
    publish_full_pages(scheduler, sequence);
}

void scheduler_prefill(struct scheduler *scheduler, int32_t max_rows, struct prefill *prefill) {
    prefill->segments.count = prefill->pages.count = 0;
    struct filling filling = {.prefill = prefill, .free_rows = max_rows};
    do {
        if (is_prefilling(youngest(scheduler)))
            prefill_youngest(scheduler, &filling);
    } while (!is_prefilling(youngest(scheduler)) && admit_next(scheduler, &filling));
    state_pool_end_pass(&scheduler->states, &prefill->states_before, &prefill->states_after);
}

void prefill_free(struct prefill *prefill) {
    ARRAY_FREE(&prefill->segments);
    ARRAY_FREE(&prefill->states_before);
    ARRAY_FREE(&prefill->states_after);
    ARRAY_FREE(&prefill->pages);
}

static void evict_youngest(struct scheduler *scheduler) {
    INVARIANT(scheduler->running.count > 1);
    struct sequence sequence = scheduler->running.items[--scheduler->running.count];
    release(scheduler, &sequence);
    ARRAY_PUSH(&scheduler->waiting, sequence);
}

static size_t ready_rows(const struct scheduler *scheduler) {
    return scheduler->running.count - is_prefilling(youngest(scheduler));
}

struct burst scheduler_burst(struct scheduler *scheduler, int32_t max_steps) {
    if (is_prefilling(youngest(scheduler)) && !scheduler->running.items[0].decoding)
        return (struct burst){0};
    int64_t steps = max_steps;
    for (size_t i = 0; i < ready_rows(scheduler); i++) {
        const struct sequence *sequence = &scheduler->running.items[i];
        steps = smaller(steps, sequence->limit - (int64_t)sequence->tokens.count);
    }
    for (size_t i = 0; i < ready_rows(scheduler); i++) {
        struct sequence *sequence = &scheduler->running.items[i];
        sequence->decoding = true;
        while (i < scheduler->running.count &&
               (int64_t)sequence->pages.count * PAGE_TOKENS < sequence->cached + steps) {
            if (scheduler->cache.free_count)
                ARRAY_PUSH(&sequence->pages, page_cache_allocate(&scheduler->cache));
            else
                evict_youngest(scheduler);
        }
    }
    return (struct burst){(int32_t)ready_rows(scheduler), (int32_t)steps};
}

// Returns whether the sequence has finished.
static bool take_draws(struct sequence *sequence, const struct draw *ring, int32_t steps,
                       struct progress_report *report) {
    struct sequence_progress progress = {.id = sequence->id,
                                         .position = (int32_t)sequence->tokens.count,
                                         .cached_tokens = sequence->reused};
    for (; progress.draw_count < steps && !progress.finished; progress.draw_count++) {
        struct draw draw = ring[sequence->cached++ % DRAW_RING];
        ARRAY_PUSH(&sequence->tokens, draw.token);
        ARRAY_PUSH(&report->draws, draw);
        progress.finished = end_tokens_include(&sequence->stop_tokens, draw.token) ||
                            sequence->tokens.count == (size_t)sequence->limit;
    }
    hash_whole_pages(sequence);
    ARRAY_PUSH(&report->sequences, progress);
    return progress.finished;
}

// Replaces the sequence's last such snapshot, if there is room for every sequence to have one.
static void save_decoded_page(struct scheduler *scheduler, struct sequence *sequence) {
    struct state_pool *states = &scheduler->states;
    if ((size_t)states->slots.count < 2 * scheduler->running.count)
        return;
    if (sequence->saved_pages)
        page_cache_forget(&states->slots, sequence->hashes.items[sequence->saved_pages - 1]);
    sequence->saved_pages = sequence->cached / PAGE_TOKENS;
    state_pool_save(states, sequence->slots.own, sequence->hashes.items[sequence->saved_pages - 1]);
}

void scheduler_advance(struct scheduler *scheduler, struct burst burst, const struct draw *rings,
                       struct progress_report *report) {
    size_t kept = 0;
    for (size_t row = 0; row < scheduler->running.count; row++) {
        struct sequence *sequence = &scheduler->running.items[row];
        int32_t whole_pages = sequence->cached / PAGE_TOKENS;
        bool finished = row < (size_t)burst.rows &&
                        take_draws(sequence, rings + row * DRAW_RING, burst.steps, report);
        publish_full_pages(scheduler, sequence);
        if (sequence->cached / PAGE_TOKENS > whole_pages)
            save_decoded_page(scheduler, sequence);
        if (finished)
            retire(scheduler, sequence);
        else
            scheduler->running.items[kept++] = *sequence;
    }
    scheduler->running.count = kept;
}
