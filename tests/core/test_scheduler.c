// Runs the scheduler against a pretended device, whose cache holds for each position a digest of
// the tokens up to it. Any page that is lost, stale or written by a stranger shows as a wrong one.
#include "gend/scheduler.h"
#include "tests/core/dice.h"
#include "tests/support/support.h"

enum { MAX_SEQUENCES = 24, MAX_TOKENS = 5 * PAGE_TOKENS, STOP = 0, VOCABULARY = 150 };

struct expected {
    int32_t tokens[MAX_TOKENS];
    int32_t count, limit;
    bool ended; // finished or cancelled
};

struct device {
    struct scheduler scheduler;
    int32_t page_count, prefill_rows, burst;
    uint64_t (*cache)[PAGE_TOKENS];
    struct expected sequences[MAX_SEQUENCES];
    int32_t sequence_count;
    int64_t prefilled, evicted;
};

static struct device *device_new(int32_t rows, int32_t pages, int32_t prefill_rows, int32_t burst) {
    struct device *device = NEW(struct device, 1);
    *device = (struct device){.page_count = pages,
                              .prefill_rows = prefill_rows,
                              .burst = burst,
                              .cache = memory_new(pages, sizeof *device->cache)};
    scheduler_init(&device->scheduler, rows, pages);
    return device;
}

static void device_free(struct device *device) {
    scheduler_free(&device->scheduler);
    free(device->cache);
    free(device);
}

static int32_t draw_after(uint64_t digest, int64_t id) {
    return (int32_t)(random_bits(digest, id) % VOCABULARY);
}

static uint64_t digest_of(const int32_t *tokens, int32_t count) {
    uint64_t digest = 0;
    for (int32_t i = 0; i < count; i++)
        digest = random_bits(digest, tokens[i]);
    return digest;
}

static uint64_t *cell(const struct device *device, const struct sequence *sequence, int32_t at) {
    INVARIANT((size_t)(at / PAGE_TOKENS) < sequence->pages.count);
    return &device->cache[sequence->pages.items[at / PAGE_TOKENS]][at % PAGE_TOKENS];
}

// As a kernel does, it reads the position before from the cache.
static uint64_t compute(struct device *device, const struct sequence *sequence, int32_t at,
                        int32_t token) {
    return *cell(device, sequence, at) =
               random_bits(at ? *cell(device, sequence, at - 1) : 0, token);
}

static void prefill(struct device *device) {
    struct scheduler *scheduler = &device->scheduler;
    struct segment segments[MAX_SEQUENCES];
    for (int32_t count; (count = scheduler_prefill(scheduler, device->prefill_rows, segments));) {
        int32_t rows = 0;
        for (const struct segment *each = segments; each < segments + count; each++) {
            const struct sequence *sequence = &scheduler->running.items[each->source];
            INVARIANT(each->start == rows && each->length > 0);
            for (int32_t at = each->past; at < each->past + each->length; at++, rows++)
                compute(device, sequence, at, sequence->tokens.items[at]);
        }
        INVARIANT(rows <= device->prefill_rows);
        device->prefilled += rows;
    }
    for (size_t i = 0; i < scheduler->copies.count; i++)
        memcpy(device->cache[scheduler->copies.items[i].to],
               device->cache[scheduler->copies.items[i].from], sizeof *device->cache);
    scheduler->copies.count = 0;
}

// Every page is free once, or has as many references as it has owners.
static void check_pages(struct device *device) {
    const struct scheduler *scheduler = &device->scheduler;
    int32_t *owners = NEW(int32_t, device->page_count);
    for (size_t row = 0; row < scheduler->running.count; row++) {
        const struct sequence *sequence = &scheduler->running.items[row];
        for (size_t i = 0; i < sequence->pages.count; i++)
            owners[sequence->pages.items[i]]++;
        uint64_t digest = 0;
        for (int32_t at = 0; at < sequence->cached; at++) {
            digest = random_bits(digest, sequence->tokens.items[at]);
            INVARIANT(*cell(device, sequence, at) == digest);
        }
    }
    for (int32_t page = 0; page < device->page_count; page++)
        INVARIANT(owners[page] == scheduler->references[page]);
    for (size_t i = 0; i < scheduler->free_pages.count; i++) {
        INVARIANT(owners[scheduler->free_pages.items[i]]++ == 0);
        memset(device->cache[scheduler->free_pages.items[i]], 0xff, sizeof *device->cache);
    }
    for (int32_t page = 0; page < device->page_count; page++)
        INVARIANT(owners[page] > 0);
    free(owners);
}

static void decode(struct device *device, int32_t steps, struct draw *rings) {
    const struct scheduler *scheduler = &device->scheduler;
    for (size_t row = 0; row < scheduler->running.count; row++) {
        const struct sequence *sequence = &scheduler->running.items[row];
        INVARIANT((size_t)sequence->cached + 1 == sequence->tokens.count);
        int32_t token = sequence->tokens.items[sequence->cached];
        for (int32_t at = sequence->cached; at < sequence->cached + steps; at++) {
            token = draw_after(compute(device, sequence, at, token), sequence->id);
            INVARIANT(scheduler->references[sequence->pages.items[at / PAGE_TOKENS]] == 1);
            rings[row * DRAW_RING + at % DRAW_RING] = (struct draw){.token = token};
        }
    }
}

// Each token must be the one that the sequence would draw if it ran alone.
static void check_report(struct device *device, const struct progress_report *report) {
    const struct draw *draw = report->draws.items;
    for (size_t i = 0; i < report->sequences.count; i++) {
        struct sequence_progress progress = report->sequences.items[i];
        struct expected *sequence = &device->sequences[progress.id];
        INVARIANT(progress.position == sequence->count && progress.draw_count > 0);
        for (int32_t drawn = 0; drawn < progress.draw_count; drawn++, draw++) {
            int32_t token = draw_after(digest_of(sequence->tokens, sequence->count), progress.id);
            INVARIANT(!sequence->ended && draw->token == token);
            sequence->tokens[sequence->count++] = token;
            sequence->ended = token == STOP || sequence->count == sequence->limit;
        }
        INVARIANT(progress.finished == sequence->ended);
    }
    INVARIANT(draw == report->draws.items + report->draws.count);
}

// As gend/main.c does. Returns whether there was work.
static bool burst(struct device *device) {
    struct scheduler *scheduler = &device->scheduler;
    if (!scheduler->running.count && !scheduler->waiting.count)
        return false;
    scheduler_admit(scheduler);
    INVARIANT(scheduler->running.count <= (size_t)scheduler->max_running);
    prefill(device);
    size_t admitted = scheduler->running.count;
    int32_t steps = scheduler_reserve(scheduler, device->burst);
    INVARIANT(steps >= 1 && steps <= device->burst && scheduler->running.count > 0);
    device->evicted += (int64_t)(admitted - scheduler->running.count);

    struct draw rings[MAX_SEQUENCES * DRAW_RING];
    struct progress_report report = {0};
    decode(device, steps, rings);
    scheduler_advance(scheduler, rings, steps, &report);
    check_report(device, &report);
    check_pages(device);
    ARRAY_FREE(&report.sequences);
    ARRAY_FREE(&report.draws);
    return true;
}

static void add_group(struct device *device, int32_t group, const int32_t *prompt, int32_t count,
                      int32_t limit) {
    struct sequence_request requests[MAX_SEQUENCES];
    int32_t tokens[MAX_SEQUENCES * MAX_TOKENS];
    for (int64_t i = 0; i < group; i++) {
        requests[i] = (struct sequence_request){.id = device->sequence_count,
                                                .stop_tokens = {1, {STOP}},
                                                .token_count = count,
                                                .limit = limit};
        struct expected *sequence = &device->sequences[device->sequence_count++];
        *sequence = (struct expected){.count = count, .limit = limit};
        memcpy(sequence->tokens, prompt, count * sizeof *prompt);
        memcpy(tokens + i * count, prompt, count * sizeof *prompt);
    }
    scheduler_add(&device->scheduler, requests, group, tokens);
}

static void finish(struct device *device) {
    while (burst(device))
        continue;
    for (int32_t id = 0; id < device->sequence_count; id++)
        cr_assert(device->sequences[id].ended, "sequence %d was lost", id);
    cr_assert_eq(device->scheduler.free_pages.count, (size_t)device->page_count);
}

// Prompts differ from the one before in one token at most, and often end at the edge of a page.
static void add_random_group(struct device *device, struct dice *dice, int32_t *prompt) {
    int32_t count = roll(dice, 0, 1) ? roll(dice, 1, 3 * (int64_t)PAGE_TOKENS)
                                     : roll(dice, 1, 3) * PAGE_TOKENS + roll(dice, -1, 2);
    prompt[roll(dice, 0, MAX_TOKENS - 1)] = roll(dice, 1, VOCABULARY);
    add_group(device, roll(dice, 1, 4), prompt, count, roll(dice, count + 1, MAX_TOKENS));
}

Test(scheduler, no_cache_size_arrival_or_cancellation_changes_a_sample_or_leaks_a_page) {
    int64_t evicted = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct dice dice = {.seed = seed};
        int32_t rows = roll(&dice, 1, 12), prefill_rows = roll(&dice, 1, 200);
        int32_t pages = MAX_TOKENS / PAGE_TOKENS + (seed % 3 ? roll(&dice, 0, 6) : 60);
        struct device *device = device_new(rows, pages, prefill_rows, seed % 4 ? DRAW_RING : 1);
        int32_t prompt[MAX_TOKENS] = {0};
        while (device->sequence_count + 4 <= MAX_SEQUENCES) {
            add_random_group(device, &dice, prompt);
            for (int32_t bursts = roll(&dice, -3, 6); bursts > 0; bursts--)
                burst(device);
            int32_t id = roll(&dice, 0, MAX_SEQUENCES - 1); // perhaps unknown, or finished
            scheduler_cancel(&device->scheduler, id);
            device->sequences[id].ended = true;
            check_pages(device);
        }
        finish(device);
        evicted += device->evicted;
        device_free(device);
    }
    cr_assert_gt(evicted, 100);
}

Test(scheduler, a_shared_prompt_is_prefilled_and_stored_once) {
    const int32_t prompt[MAX_TOKENS] = {0}, group = 8;
    for (int32_t count = 1; count <= 3 * PAGE_TOKENS + 1; count++) {
        int32_t pages = (count - 1) / PAGE_TOKENS + group;
        struct device *device = device_new(group, pages, 50, DRAW_RING);
        add_group(device, group, prompt, count, count + 1);
        cr_assert(burst(device) && !burst(device), "%d tokens take a second round", count);
        cr_assert_eq(device->prefilled, count - 1);
        finish(device);
        device_free(device);
    }
}
