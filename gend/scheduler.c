// Continuous batching over a paged cache.
#include "gend/scheduler.h"

#include <string.h>

#include "common/base/number.h"

void scheduler_init(struct scheduler *scheduler, int32_t max_running, int32_t page_count) {
    *scheduler = (struct scheduler){.max_running = max_running};
    page_cache_init(&scheduler->cache, page_count);
}

// The last first, so that a prefix stays in the cache longer than what follows it.
static void release_pages(struct scheduler *scheduler, struct sequence *sequence) {
    for (size_t i = sequence->pages.count; i > 0; i--)
        page_cache_release(&scheduler->cache, sequence->pages.items[i - 1]);
    ARRAY_FREE(&sequence->pages);
    sequence->cached = sequence->hashed_pages = 0;
    sequence->hash = (struct prefix_hash){0};
    sequence->decoding = false;
}

static void retire(struct scheduler *scheduler, struct sequence *sequence) {
    release_pages(scheduler, sequence);
    ARRAY_FREE(&sequence->tokens);
}

void scheduler_free(struct scheduler *scheduler) {
    for (size_t i = 0; i < scheduler->waiting.count; i++)
        retire(scheduler, &scheduler->waiting.items[i]);
    for (size_t i = 0; i < scheduler->running.count; i++)
        retire(scheduler, &scheduler->running.items[i]);
    ARRAY_FREE(&scheduler->waiting);
    ARRAY_FREE(&scheduler->running);
    page_cache_free(&scheduler->cache);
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
                                      .limit = request->limit};
        ARRAY_APPEND(&sequence->tokens, tokens, request->token_count);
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

static struct prefix_hash next_hash(const struct sequence *sequence) {
    return prefix_hash_next(sequence->hash,
                            sequence->tokens.items + (int64_t)sequence->hashed_pages * PAGE_TOKENS);
}

static void publish_full_pages(struct scheduler *scheduler, struct sequence *sequence) {
    for (; sequence->hashed_pages < sequence->cached / PAGE_TOKENS; sequence->hashed_pages++) {
        sequence->hash = next_hash(sequence);
        page_cache_publish(&scheduler->cache, sequence->pages.items[sequence->hashed_pages],
                           sequence->hash);
    }
}

static void acquire_prefix(struct scheduler *scheduler, struct sequence *sequence) {
    while (sequence->cached + PAGE_TOKENS <= prefill_length(sequence)) {
        struct prefix_hash hash = next_hash(sequence);
        int32_t page = page_cache_acquire(&scheduler->cache, hash);
        if (page == NONE)
            return;
        ARRAY_PUSH(&sequence->pages, page);
        sequence->hash = hash;
        sequence->hashed_pages++;
        sequence->cached += PAGE_TOKENS;
    }
}

// Whether all that the sequence has left to prefill is in one page of its neighbour's, as it is for
// the later samples of a prompt.
static bool can_copy_rest(const struct sequence *sequence, const struct sequence *neighbour) {
    int32_t length = prefill_length(sequence), rest = length - sequence->cached;
    return neighbour && rest > 0 && rest < PAGE_TOKENS && length <= neighbour->cached &&
           memcmp(sequence->tokens.items, neighbour->tokens.items, length * sizeof(int32_t)) == 0;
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
static bool admit_next(struct scheduler *scheduler, struct prefill *prefill) {
    if (!scheduler->waiting.count || scheduler->running.count == (size_t)scheduler->max_running)
        return false;
    struct sequence *sequence = &scheduler->waiting.items[scheduler->waiting.count - 1];
    int64_t pages = divide_up((int64_t)sequence->tokens.count, PAGE_TOKENS);
    acquire_prefix(scheduler, sequence);
    if (scheduler->cache.free_count <
        pages - sequence->hashed_pages + growing_sequences(scheduler)) {
        INVARIANT(scheduler->running.count > 0);
        release_pages(scheduler, sequence);
        return false;
    }
    while ((int64_t)sequence->pages.count < pages)
        ARRAY_PUSH(&sequence->pages, page_cache_allocate(&scheduler->cache));

    const struct sequence *neighbour = youngest(scheduler);
    if (can_copy_rest(sequence, neighbour)) {
        ARRAY_PUSH(&prefill->copies, (struct page_copy){neighbour->pages.items[pages - 1],
                                                        sequence->pages.items[pages - 1]});
        sequence->cached = prefill_length(sequence);
    }
    sequence->reused = sequence->cached;
    ARRAY_PUSH(&scheduler->running, *sequence);
    scheduler->waiting.count--;
    return true;
}

// A page is published as soon as it is scheduled, since a pass stores all its keys before it reads
// any.
void scheduler_prefill(struct scheduler *scheduler, int32_t max_rows, struct prefill *prefill) {
    prefill->segments.count = prefill->copies.count = 0;
    int32_t rows = 0;
    do {
        struct sequence *sequence = youngest(scheduler);
        if (!is_prefilling(sequence) || rows == max_rows)
            continue;
        int32_t length =
            (int32_t)smaller(prefill_length(sequence) - sequence->cached, max_rows - rows);
        ARRAY_PUSH(&prefill->segments, (struct segment){rows, length, sequence->cached,
                                                        (int32_t)scheduler->running.count - 1});
        sequence->cached += length;
        rows += length;
        publish_full_pages(scheduler, sequence);
    } while (!is_prefilling(youngest(scheduler)) && admit_next(scheduler, prefill));
}

static void evict_youngest(struct scheduler *scheduler) {
    INVARIANT(scheduler->running.count > 1);
    struct sequence sequence = scheduler->running.items[--scheduler->running.count];
    release_pages(scheduler, &sequence);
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
    ARRAY_PUSH(&report->sequences, progress);
    return progress.finished;
}

void scheduler_advance(struct scheduler *scheduler, struct burst burst, const struct draw *rings,
                       struct progress_report *report) {
    size_t kept = 0;
    for (size_t row = 0; row < scheduler->running.count; row++) {
        struct sequence *sequence = &scheduler->running.items[row];
        bool finished = row < (size_t)burst.rows &&
                        take_draws(sequence, rings + row * DRAW_RING, burst.steps, report);
        publish_full_pages(scheduler, sequence);
        if (finished)
            retire(scheduler, sequence);
        else
            scheduler->running.items[kept++] = *sequence;
    }
    scheduler->running.count = kept;
}
