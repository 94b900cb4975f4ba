// Runs the scheduler against a pretended device, whose cache holds for each position a digest of
// the tokens up to it, as its recurrent states do. Any page or state that is lost, stale or written
// by another sequence shows as a wrong one.
#include "gend/scheduler.h"
#include "tests/core/dice.h"
#include "tests/support/support.h"

enum {
    MAX_SEQUENCES = 24,
    MAX_SLOTS = 32,
    MAX_TOKENS = 5 * PAGE_TOKENS,
    STOP = 0,
    VOCABULARY = 150
};

struct expected {
    int32_t tokens[MAX_TOKENS];
    int32_t count, limit;
    bool ended; // finished or cancelled
};

struct state {
    int32_t tokens;               // that it has seen
    uint64_t digest, page_digest; // of those, and of their whole pages
};

struct device {
    struct scheduler scheduler;
    int32_t page_count, prefill_rows, burst;
    uint64_t (*cache)[PAGE_TOKENS];
    struct state states[MAX_SLOTS];
    struct expected sequences[MAX_SEQUENCES];
    int32_t sequence_count;
    int64_t prefilled, evicted, bursts;
};

static struct device *recurrent_device_new(int32_t rows, int32_t pages, int32_t slots,
                                           int32_t prefill_rows, int32_t burst) {
    struct device *device = NEW(struct device, 1);
    *device = (struct device){.page_count = pages,
                              .prefill_rows = prefill_rows,
                              .burst = burst,
                              .cache = memory_new(pages, sizeof *device->cache)};
    scheduler_init(&device->scheduler, rows, pages, slots);
    return device;
}

static struct device *device_new(int32_t rows, int32_t pages, int32_t prefill_rows, int32_t burst) {
    return recurrent_device_new(rows, pages, 0, prefill_rows, burst);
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

// Holds the scheduler to what `struct state_slots` promises, and no more.
static uint64_t advance_state(struct state *state, int32_t at, int32_t token) {
    if (at == 0)
        *state = (struct state){0};
    if (state->tokens != at) {
        INVARIANT(at % PAGE_TOKENS == 0 && state->tokens > at &&
                  state->tokens <= at + STATE_REWIND);
        state->digest = state->page_digest;
    }
    state->tokens = at + 1;
    state->digest = random_bits(state->digest, token);
    if (state->tokens % PAGE_TOKENS == 0)
        state->page_digest = state->digest;
    return state->digest;
}

// As a kernel does, it reads the position before from the cache.
static uint64_t compute(struct device *device, const struct sequence *sequence, int32_t at,
                        int32_t token) {
    uint64_t digest = random_bits(at ? *cell(device, sequence, at - 1) : 0, token);
    if (sequence->slots.own != NONE)
        INVARIANT(advance_state(&device->states[sequence->slots.own], at, token) == digest);
    return *cell(device, sequence, at) = digest;
}

static void copy_states(struct device *device, const cache_copies *copies) {
    for (size_t i = 0; i < copies->count; i++)
        device->states[copies->items[i].to] = device->states[copies->items[i].from];
}

// Segments run side by side, so no two may use one slot.
static void use_slot(bool used[MAX_SLOTS], int32_t slot) {
    INVARIANT(!used[slot]);
    used[slot] = true;
}

static void run_segment(struct device *device, struct segment segment, bool used[MAX_SLOTS]) {
    const struct sequence *sequence = &device->scheduler.running.items[segment.source];
    const struct sequence_slots *slots = &sequence->slots;
    if (slots->own != NONE) {
        INVARIANT(segment.past % DELTA_CHUNK == 0);
        use_slot(used, slots->own);
    }
    for (int32_t at = segment.past; at < segment.past + segment.length; at++) {
        compute(device, sequence, at, sequence->tokens.items[at]);
        for (int i = 0; i < STATE_SNAPSHOTS; i++) {
            if (slots->snapshots[i].position != at + 1)
                continue;
            use_slot(used, slots->snapshots[i].slot);
            device->states[slots->snapshots[i].slot] = device->states[slots->own];
        }
    }
}

static void prefill(struct device *device) {
    struct scheduler *scheduler = &device->scheduler;
    struct prefill pass = {0};
    scheduler_prefill(scheduler, device->prefill_rows, &pass);
    copy_states(device, &pass.states_before);
    bool used[MAX_SLOTS] = {0};
    int32_t rows = 0;
    for (size_t i = 0; i < pass.segments.count; i++) {
        struct segment segment = pass.segments.items[i];
        INVARIANT(segment.start == rows && segment.length > 0);
        run_segment(device, segment, used);
        rows += segment.length;
    }
    INVARIANT(rows <= device->prefill_rows);
    device->prefilled += rows;
    copy_states(device, &pass.states_after);
    for (size_t i = 0; i < pass.pages.count; i++)
        memcpy(device->cache[pass.pages.items[i].to], device->cache[pass.pages.items[i].from],
               sizeof *device->cache);
    prefill_free(&pass);
}

// Every page is free once, or has as many references as it has owners. A free one that has not been
// published is spoiled.
static void check_pages(struct device *device) {
    const struct scheduler *scheduler = &device->scheduler;
    const struct page *pages = scheduler->cache.pages;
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
        INVARIANT(owners[page] == pages[page].references);
    int32_t head = device->page_count, free_count = 0;
    for (int32_t page = pages[head].next; page != head; page = pages[page].next, free_count++) {
        INVARIANT(owners[page]++ == 0);
        if (!pages[page].published)
            memset(device->cache[page], 0xff, sizeof *device->cache);
    }
    INVARIANT(free_count == scheduler->cache.free_count);
    for (int32_t page = 0; page < device->page_count; page++)
        INVARIANT(owners[page] > 0);
    free(owners);
}

static void decode(struct device *device, struct burst burst, struct draw *rings) {
    const struct scheduler *scheduler = &device->scheduler;
    for (int64_t row = 0; row < burst.rows; row++) {
        const struct sequence *sequence = &scheduler->running.items[row];
        INVARIANT((size_t)sequence->cached + 1 == sequence->tokens.count);
        int32_t token = sequence->tokens.items[sequence->cached];
        for (int32_t at = sequence->cached; at < sequence->cached + burst.steps; at++) {
            token = draw_after(compute(device, sequence, at, token), sequence->id);
            const struct page *page =
                &scheduler->cache.pages[sequence->pages.items[at / PAGE_TOKENS]];
            INVARIANT(page->references == 1 && !page->published);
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
static bool work(struct device *device) {
    struct scheduler *scheduler = &device->scheduler;
    if (!scheduler->running.count && !scheduler->waiting.count)
        return false;
    prefill(device);
    size_t admitted = scheduler->running.count;
    INVARIANT(admitted <= (size_t)scheduler->max_running);
    struct burst burst = scheduler_burst(scheduler, device->burst);
    INVARIANT(!burst.rows || (burst.steps >= 1 && burst.steps <= device->burst));
    device->evicted += (int64_t)(admitted - scheduler->running.count);
    device->bursts += burst.rows > 0;

    struct draw rings[MAX_SEQUENCES * DRAW_RING];
    struct progress_report report = {0};
    decode(device, burst, rings);
    scheduler_advance(scheduler, burst, rings, &report);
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
    while (work(device))
        continue;
    for (int32_t id = 0; id < device->sequence_count; id++)
        cr_assert(device->sequences[id].ended, "sequence %d was lost", id);
    cr_assert_eq(device->scheduler.cache.free_count, device->page_count);
    cr_assert_eq(device->scheduler.states.slots.free_count, device->scheduler.states.slots.count);
}

// Prompts differ in one token at most from the one before, or from an earlier sample, and often end
// at the edge of a page.
static void add_random_group(struct device *device, struct dice *dice, int32_t *prompt) {
    if (device->sequence_count && roll(dice, 0, 3) == 0)
        memcpy(prompt, device->sequences[roll(dice, 0, device->sequence_count - 1)].tokens,
               MAX_TOKENS * sizeof *prompt);
    int32_t count = roll(dice, 0, 1) ? roll(dice, 1, 3 * (int64_t)PAGE_TOKENS)
                                     : roll(dice, 1, 3) * PAGE_TOKENS + roll(dice, -1, 2);
    prompt[roll(dice, 0, MAX_TOKENS - 1)] = roll(dice, 1, VOCABULARY);
    add_group(device, roll(dice, 1, 4), prompt, count, roll(dice, count + 1, MAX_TOKENS));
}

Test(scheduler, no_cache_size_arrival_or_cancellation_changes_a_sample_or_leaks_a_page) {
    int64_t evicted = 0;
    for (uint64_t seed = 0; seed < 900; seed++) {
        struct dice dice = {.seed = seed};
        int32_t rows = roll(&dice, 1, 12), prefill_rows = roll(&dice, 1, 200);
        int32_t pages = MAX_TOKENS / PAGE_TOKENS + (seed % 3 ? roll(&dice, 0, 6) : 60);
        int32_t slots = seed < 300 ? 0 : rows + (int32_t)larger(0, roll(&dice, -6, 16));
        if (slots)
            prefill_rows += DELTA_CHUNK - 1;
        struct device *device =
            recurrent_device_new(rows, pages, slots, prefill_rows, seed % 4 ? DRAW_RING : 1);
        int32_t prompt[MAX_TOKENS] = {0};
        while (device->sequence_count + 4 <= MAX_SEQUENCES) {
            add_random_group(device, &dice, prompt);
            for (int32_t bursts = roll(&dice, -3, 6); bursts > 0; bursts--)
                work(device);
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
        for (int32_t slots = 0; slots <= group; slots += group) {
            struct device *device = recurrent_device_new(group, pages, slots, 50, DRAW_RING);
            add_group(device, group, prompt, count, count + 1);
            finish(device);
            cr_assert_eq(device->bursts, 1, "%d tokens take a second burst", count);
            cr_assert_eq(device->prefilled, count - 1);
            device_free(device);
        }
    }
}

static void add_distinct(struct device *device, int32_t first_token, int32_t count, int32_t limit) {
    add_group(device, 1, (const int32_t[MAX_TOKENS]){first_token}, count, limit);
}

static void extend_finished_sequence(int32_t slots) {
    struct device *device = recurrent_device_new(4, 20, slots, 50, DRAW_RING);
    add_distinct(device, 1, 2 * PAGE_TOKENS - 3, 2 * PAGE_TOKENS + 5);
    finish(device);
    const struct expected *first = &device->sequences[0];
    cr_assert_gt(first->count, 2 * PAGE_TOKENS, "the second page was not filled by decoding");

    device->prefilled = 0;
    add_group(device, 1, first->tokens, 3 * PAGE_TOKENS + 1, 3 * PAGE_TOKENS + 9);
    finish(device);
    cr_assert_eq(device->prefilled, PAGE_TOKENS);
    device_free(device);
}

Test(scheduler, a_prompt_that_extends_a_finished_sequence_computes_only_its_new_pages) {
    extend_finished_sequence(0);
    extend_finished_sequence(4);
}

// The second prompt shows where they part, and leaves the state there.
Test(scheduler, the_third_prompt_with_the_same_start_continues_from_a_snapshot) {
    const int32_t prefilled_pages[] = {3, 3, 1, 1};
    struct device *device = recurrent_device_new(1, 20, 4, 200, 1);
    for (int32_t i = 0; i < (int32_t)COUNT_OF(prefilled_pages); i++) {
        const int32_t prompt[MAX_TOKENS] = {[2 * PAGE_TOKENS + 5] = i};
        device->prefilled = 0;
        add_group(device, 1, prompt, 3 * PAGE_TOKENS + 1, 3 * PAGE_TOKENS + 2);
        finish(device);
        cr_assert_eq(device->prefilled, prefilled_pages[i] * (int64_t)PAGE_TOKENS, "prompt %d", i);
    }
    device_free(device);
}

// Each prompt leaves one page, and needs one more while it runs.
Test(scheduler, the_page_that_has_been_unused_for_longest_makes_room) {
    const int32_t prompts[] = {1, 2, 3, 1, 4, 1, 3, 2};
    const bool found[] = {false, false, false, true, false, true, true, false};
    struct device *device = device_new(1, 4, 200, 1);
    for (size_t i = 0; i < COUNT_OF(prompts); i++) {
        device->prefilled = 0;
        add_distinct(device, prompts[i], PAGE_TOKENS + 1, PAGE_TOKENS + 2);
        finish(device);
        cr_assert_eq(device->prefilled, found[i] ? 0 : PAGE_TOKENS, "prompt %zu", i);
    }
    device_free(device);
}

Test(scheduler, a_long_prefill_alternates_with_decoding) {
    struct device *device = device_new(4, 20, 50, 1);
    add_distinct(device, 1, 2, 100);
    work(device);
    add_distinct(device, 2, 4 * PAGE_TOKENS, MAX_TOKENS);
    for (int32_t pass = 1; pass <= 5; pass++) {
        work(device);
        cr_assert_eq(device->prefilled, 1 + 50 * pass);
        cr_assert_eq(device->sequences[0].count, 3 + pass);
    }
    finish(device);
    device_free(device);
}
