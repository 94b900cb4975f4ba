// Continuous batching over a paged cache.
#include "gend/scheduler.h"

#include <string.h>

#include "common/base/number.h"

void scheduler_init(struct scheduler *scheduler, int32_t max_running, int32_t page_count) {
    *scheduler =
        (struct scheduler){.max_running = max_running, .references = NEW(int32_t, page_count)};
    for (int32_t page = page_count - 1; page >= 0; page--)
        ARRAY_PUSH(&scheduler->free_pages, page);
}

static int32_t take_page(struct scheduler *scheduler) {
    INVARIANT(scheduler->free_pages.count > 0);
    int32_t page = scheduler->free_pages.items[--scheduler->free_pages.count];
    scheduler->references[page] = 1;
    return page;
}

static void release_pages(struct scheduler *scheduler, struct sequence *sequence) {
    for (size_t i = 0; i < sequence->pages.count; i++)
        if (--scheduler->references[sequence->pages.items[i]] == 0)
            ARRAY_PUSH(&scheduler->free_pages, sequence->pages.items[i]);
    ARRAY_FREE(&sequence->pages);
    sequence->cached = 0;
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
    ARRAY_FREE(&scheduler->free_pages);
    ARRAY_FREE(&scheduler->copies);
    free(scheduler->references);
    scheduler->references = NULL;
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
        ARRAY_RESERVE(&sequence->tokens, request->token_count);
        memcpy(sequence->tokens.items, tokens, request->token_count * sizeof *tokens);
        sequence->tokens.count = request->token_count;
        tokens += request->token_count;
    }
}

static void remove_from(struct scheduler *scheduler, struct sequence *sequences, size_t *count,
                        int64_t id) {
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        if (sequences[i].id == id)
            retire(scheduler, &sequences[i]);
        else
            sequences[kept++] = sequences[i];
    }
    *count = kept;
}

void scheduler_cancel(struct scheduler *scheduler, int64_t id) {
    remove_from(scheduler, scheduler->waiting.items, &scheduler->waiting.count, id);
    remove_from(scheduler, scheduler->running.items, &scheduler->running.count, id);
}

static int32_t prefill_length(const struct sequence *sequence) {
    return (int32_t)sequence->tokens.count - 1;
}

// How many of the sequence's tokens need no prefill, thanks to its neighbour. A page that they only
// partly share is copied once prefill is over, so it can be used only if nothing is left to
// prefill.
static int32_t inherited_tokens(const struct sequence *sequence, const struct sequence *neighbour) {
    int32_t most = (int32_t)smaller(prefill_length(sequence), prefill_length(neighbour)),
            common = 0;
    while (common < most && sequence->tokens.items[common] == neighbour->tokens.items[common])
        common++;
    return common == prefill_length(sequence) ? common : common - common % PAGE_TOKENS;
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

static void share_pages(struct scheduler *scheduler, struct sequence *sequence,
                        const struct sequence *neighbour) {
    int32_t whole = sequence->cached / PAGE_TOKENS;
    for (int32_t i = 0; i < whole; i++) {
        scheduler->references[neighbour->pages.items[i]]++;
        ARRAY_PUSH(&sequence->pages, neighbour->pages.items[i]);
    }
    if (sequence->cached % PAGE_TOKENS) {
        struct page_copy copy = {neighbour->pages.items[whole], take_page(scheduler)};
        ARRAY_PUSH(&scheduler->copies, copy);
        ARRAY_PUSH(&sequence->pages, copy.to);
    }
}

void scheduler_admit(struct scheduler *scheduler) {
    while (scheduler->waiting.count && scheduler->running.count < (size_t)scheduler->max_running) {
        struct sequence sequence = scheduler->waiting.items[scheduler->waiting.count - 1];
        size_t running = scheduler->running.count;
        if (running)
            sequence.cached = inherited_tokens(&sequence, &scheduler->running.items[running - 1]);
        int64_t pages = divide_up((int64_t)sequence.tokens.count, PAGE_TOKENS);
        int64_t needed = pages - sequence.cached / PAGE_TOKENS + growing_sequences(scheduler);
        if ((int64_t)scheduler->free_pages.count < needed)
            break;

        if (running)
            share_pages(scheduler, &sequence, &scheduler->running.items[running - 1]);
        while ((int64_t)sequence.pages.count < pages)
            ARRAY_PUSH(&sequence.pages, take_page(scheduler));
        scheduler->waiting.count--;
        ARRAY_PUSH(&scheduler->running, sequence);
    }
    INVARIANT(scheduler->running.count || !scheduler->waiting.count);
}

// Oldest first, so a shared page is filled no later than in the first pass that reads it.
int32_t scheduler_prefill(struct scheduler *scheduler, int32_t max_rows, struct segment *segments) {
    int32_t count = 0, rows = 0;
    for (size_t i = 0; i < scheduler->running.count && rows < max_rows; i++) {
        struct sequence *sequence = &scheduler->running.items[i];
        int32_t length =
            (int32_t)smaller(prefill_length(sequence) - sequence->cached, max_rows - rows);
        if (length == 0)
            continue;
        segments[count++] = (struct segment){rows, length, sequence->cached, (int32_t)i};
        sequence->cached += length;
        rows += length;
    }
    return count;
}

static void evict_youngest(struct scheduler *scheduler) {
    INVARIANT(scheduler->running.count > 1);
    struct sequence sequence = scheduler->running.items[--scheduler->running.count];
    release_pages(scheduler, &sequence);
    ARRAY_PUSH(&scheduler->waiting, sequence);
}

int32_t scheduler_reserve(struct scheduler *scheduler, int32_t max_steps) {
    int64_t steps = max_steps;
    for (size_t i = 0; i < scheduler->running.count; i++) {
        const struct sequence *sequence = &scheduler->running.items[i];
        steps = smaller(steps, sequence->limit - (int64_t)sequence->tokens.count);
    }
    for (size_t i = 0; i < scheduler->running.count; i++) {
        struct sequence *sequence = &scheduler->running.items[i];
        while (i < scheduler->running.count &&
               (int64_t)sequence->pages.count * PAGE_TOKENS < sequence->cached + steps) {
            if (scheduler->free_pages.count)
                ARRAY_PUSH(&sequence->pages, take_page(scheduler));
            else
                evict_youngest(scheduler);
        }
    }
    return (int32_t)steps;
}

void scheduler_advance(struct scheduler *scheduler, const struct draw *rings, int32_t steps,
                       struct progress_report *report) {
    size_t kept = 0;
    for (size_t row = 0; row < scheduler->running.count; row++) {
        struct sequence *sequence = &scheduler->running.items[row];
        struct sequence_progress progress = {.id = sequence->id,
                                             .position = (int32_t)sequence->tokens.count};
        for (; progress.draw_count < steps && !progress.finished; progress.draw_count++) {
            struct draw draw = rings[row * DRAW_RING + sequence->cached++ % DRAW_RING];
            ARRAY_PUSH(&sequence->tokens, draw.token);
            ARRAY_PUSH(&report->draws, draw);
            progress.finished = end_tokens_include(&sequence->stop_tokens, draw.token) ||
                                sequence->tokens.count == (size_t)sequence->limit;
        }
        ARRAY_PUSH(&report->sequences, progress);
        if (progress.finished)
            retire(scheduler, sequence);
        else
            scheduler->running.items[kept++] = *sequence;
    }
    scheduler->running.count = kept;
}
