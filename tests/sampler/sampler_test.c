// The sampler as a service, with real workers. This program stands where the coordinator would.
#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "coordinator/tasks/self_test.h"
#include "tests/sampler/live_job.h"
#include "tests/support/support.h"

enum { VOCABULARY = 250, MAX_POSITIONS = 3 * PAGE_TOKENS + 20, MAX_REQUESTS = 64 };
enum { DEADLINE_SECONDS = 300 }; // tells a hang from a slow machine

struct result {
    ARRAY(struct draw) draws;
    enum finish finish;
    int32_t cached_tokens; // at its first event
};

struct rig {
    struct live_job job;
    struct result results[MAX_REQUESTS]; // by id
};

static void lend(struct rig *rig) {
    struct error error;
    assert_ok(engine_open(rig->job.run.engine, PURPOSE_GENERATE, model_bit(0), &error));
}

static void recall(struct rig *rig) {
    struct error error;
    assert_ok(engine_close(rig->job.run.engine, NULL, &error));
}

static const char *write_config(const char *model, const char *device, int ranks) {
    json_t *config = json_pack("{ss ss ss ss si si s{ss} s[{ss ss}] s{si} s{si si}}", "task",
                               "grpo", "output_dir", "out", "model",
                               source_path(formatted("tests/fixtures/models/%s", model)), "device",
                               device, "memory_gb", 4, "ranks_per_node", ranks, "data", "train",
                               source_path("tests/fixtures/jobs/prompts.jsonl"), "rewards",
                               "builtin", "regex", "pattern", "a", "training", "batch_size", 2,
                               "generation", "samples_per_prompt", 3, "max_new_tokens", 160);
    const char *path = scratch_path("run.json");
    cr_assert(json_dump_file(config, path, 0) == 0);
    json_decref(config);
    return path;
}

static struct rig *rig_open(const char *model, const char *device, int ranks) {
    if (strcmp(device, "cuda") == 0 && !path_exists("/dev/nvidiactl"))
        cr_skip_test("there is no GPU");
    struct rig *rig = NEW(struct rig, 1);
    live_job_start(&rig->job, write_config(model, device, ranks));
    cr_assert_geq(rig->job.setup->job.plan.max_positions, MAX_POSITIONS);
    return rig;
}

static void rig_close(struct rig *rig) {
    live_job_stop(&rig->job);
    for (int id = 0; id < MAX_REQUESTS; id++)
        ARRAY_FREE(&rig->results[id].draws);
    free(rig);
}

static void take_events(struct rig *rig) {
    for (struct sample_event event; sampler_next(rig->job.run.sampler, &event);) {
        struct result *result = &rig->results[event.id];
        cr_assert(!result->finish && event.draw_count > 0 && event.version == 0);
        if (!result->draws.count)
            result->cached_tokens = event.cached_tokens;
        ARRAY_APPEND(&result->draws, event.draws, event.draw_count);
        result->finish = event.finish;
    }
}

// Returns once the request has finished, or has that many tokens.
static const struct result *run_until(struct rig *rig, int64_t id, size_t tokens) {
    struct error error;
    const struct result *result = &rig->results[id];
    for (double deadline = clock_now() + DEADLINE_SECONDS;
         !result->finish && result->draws.count < tokens; take_events(rig)) {
        cr_assert(clock_now() < deadline, "request %d gets no tokens", (int)id);
        assert_ok(event_loop_run_once(rig->job.run.loop, &error));
    }
    return result;
}

static int64_t submit(struct rig *rig, struct sample_request request) {
    int64_t id = sampler_submit(rig->job.run.sampler, &request);
    cr_assert_lt(id, MAX_REQUESTS);
    return id;
}

// With an empty cache, and nothing beside it.
static const struct result *run_alone(struct rig *rig, struct sample_request request) {
    lend(rig);
    const struct result *result = run_until(rig, submit(rig, request), SIZE_MAX);
    recall(rig);
    cr_assert_eq(result->cached_tokens, 0);
    return result;
}

// The log-probs too, bit for bit.
static void assert_starts(const struct result *whole, const struct result *start) {
    cr_assert_leq(start->draws.count, whole->draws.count);
    if (start->draws.count)
        cr_assert_arr_eq(start->draws.items, whole->draws.items,
                         start->draws.count * sizeof(struct draw));
}

static void assert_same(const struct result *expected, const struct result *actual) {
    cr_assert(actual->finish == expected->finish && actual->draws.count == expected->draws.count);
    assert_starts(expected, actual);
}

// Even numbers share their first two pages. The tokens last until the next call.
static struct sample_request request_numbered(int number, int32_t stop_token) {
    static const char *const stop_texts[] = {"a", "e", "i", "n", "o", "r", "s", "t", " ", "7"};
    int32_t count = number % 2 ? 1 + 11 * number : 2 * PAGE_TOKENS + number;
    static int32_t tokens[MAX_POSITIONS];
    for (int32_t i = 0; i < count; i++) {
        bool shared = number % 2 == 0 && i < 2 * PAGE_TOKENS;
        tokens[i] = (int32_t)(random_bits(shared ? 0 : number, i) % VOCABULARY);
    }
    struct sample_request request = {.tokens = tokens,
                                     .token_count = count,
                                     .max_new_tokens = 70 - 3 * number,
                                     .sampling = {.key = number,
                                                  .inverse_temperature = 0.5F + (float)number / 8,
                                                  .top_k = number % 3 == 1 ? 2 + number : 0,
                                                  .top_p = number % 4 == 2 ? 0.8F : 1,
                                                  .greedy = number == 5},
                                     .group = number};
    if (number == 3)
        request.stop_texts =
            (struct config_texts){.items = stop_texts, .count = COUNT_OF(stop_texts)};
    if (number == 9)
        request.stop_tokens = (struct end_tokens){1, {stop_token}};
    return request;
}

// There are more requests than rows. They come before the lease, during it and between two leases.
static void each_request_gets_what_it_would_get_alone(const char *model, const char *device,
                                                      int ranks) {
    enum { COUNT = 12, BEFORE = 4, DURING = 9, RUNNING = 2, UNSENT = 7, UNLEASED = 8 };
    struct rig *rig = rig_open(model, device, ranks);
    int32_t stop_token = run_alone(rig, request_numbered(9, NONE))->draws.items[20].token;
    int64_t ids[COUNT];
    for (int number = 0; number < BEFORE; number++)
        ids[number] = submit(rig, request_numbered(number, stop_token));
    lend(rig);
    run_until(rig, ids[RUNNING], 1);
    for (int number = BEFORE; number < DURING; number++)
        ids[number] = submit(rig, request_numbered(number, stop_token));
    sampler_cancel(rig->job.run.sampler, ids[RUNNING]);
    sampler_cancel(rig->job.run.sampler, ids[UNSENT]);
    size_t drawn = rig->results[ids[RUNNING]].draws.count;
    run_until(rig, ids[1], 20);
    recall(rig);

    sampler_cancel(rig->job.run.sampler, ids[UNLEASED]);
    for (int number = DURING; number < COUNT; number++)
        ids[number] = submit(rig, request_numbered(number, stop_token));
    lend(rig);
    for (int number = 0; number < COUNT; number++)
        if (number != RUNNING && number != UNSENT && number != UNLEASED)
            run_until(rig, ids[number], SIZE_MAX);
    sampler_cancel(rig->job.run.sampler, ids[0]); // it has finished
    recall(rig);

    const struct result *results = &rig->results[ids[0]];
    cr_assert(results[RUNNING].draws.count == drawn && results[UNSENT].draws.count == 0);
    cr_assert(results[3].finish == FINISH_STOP && results[9].finish == FINISH_STOP);
    cr_assert_eq(results[0].finish, FINISH_LENGTH);
    for (int number = 0; number < COUNT; number++) {
        const struct result *alone = run_alone(rig, request_numbered(number, stop_token));
        if (number == RUNNING || number == UNSENT || number == UNLEASED)
            assert_starts(alone, &results[number]);
        else
            assert_same(alone, &results[number]);
    }
    rig_close(rig);
}

TEST_WITH(each_request_gets_what_it_would_get_alone, cpu, "qwen3", "cpu", 1)
TEST_WITH(each_request_gets_what_it_would_get_alone, two_ranks, "qwen3", "cpu", 2)
TEST_WITH(each_request_gets_what_it_would_get_alone, cuda, "qwen3", "cuda", 1)
TEST_WITH(each_request_gets_what_it_would_get_alone, recurrent_cpu, "qwen3_5_text", "cpu", 1)
TEST_WITH(each_request_gets_what_it_would_get_alone, recurrent_cuda, "qwen3_5_text", "cuda", 1)

// The first turn's prompt fills one page, and its answer a second.
static void a_next_turn_computes_only_its_new_pages(const char *model, const char *device) {
    enum { PROMPT = PAGE_TOKENS + 10, ANSWER = PAGE_TOKENS, NEXT = 3 * PAGE_TOKENS + 5 };
    struct rig *rig = rig_open(model, device, 1);
    int32_t tokens[NEXT];
    for (int32_t i = 0; i < NEXT; i++)
        tokens[i] = (int32_t)(random_bits(1, i) % VOCABULARY);
    struct sample_request request = {.tokens = tokens,
                                     .token_count = PROMPT,
                                     .max_new_tokens = ANSWER,
                                     .sampling = {.inverse_temperature = 1, .top_p = 1}};
    lend(rig);
    const struct result *first = run_until(rig, submit(rig, request), SIZE_MAX);
    for (int32_t i = 0; i < ANSWER; i++)
        tokens[PROMPT + i] = first->draws.items[i].token;
    request.token_count = NEXT;
    request.max_new_tokens = 12;
    const struct result *next = run_until(rig, submit(rig, request), SIZE_MAX);
    recall(rig);

    cr_assert(first->cached_tokens == 0 && next->cached_tokens == 2 * PAGE_TOKENS);
    assert_same(run_alone(rig, request), next);
    rig_close(rig);
}

TEST_WITH(a_next_turn_computes_only_its_new_pages, cpu, "qwen3", "cpu")
TEST_WITH(a_next_turn_computes_only_its_new_pages, cuda, "qwen3", "cuda")
TEST_WITH(a_next_turn_computes_only_its_new_pages, recurrent_cpu, "qwen3_5_text", "cpu")
TEST_WITH(a_next_turn_computes_only_its_new_pages, recurrent_cuda, "qwen3_5_text", "cuda")

Test(sampler, a_stop_text_may_begin_in_tokens_that_were_sampled_earlier) {
    struct rig *rig = rig_open("qwen3", "cpu", 1);
    int32_t tokens[] = {70, 71, 72, 0};
    struct sample_request request = {.tokens = tokens,
                                     .token_count = 3,
                                     .max_new_tokens = 1,
                                     .sampling = {.inverse_temperature = 1, .top_p = 1}};
    tokens[3] = run_alone(rig, request)->draws.items[0].token;
    struct buffer text = {0};
    tokenizer_decode(rig->job.run.models->tokenizer, tokens + 2, 2, DECODE_KEEP_SPECIAL, &text);
    request.stop_texts = (struct config_texts){.items = (const char *[]){text.data}, .count = 1};
    cr_assert_eq(run_alone(rig, request)->finish, FINISH_LENGTH);
    request.sampled_tokens = 1;
    cr_assert_eq(run_alone(rig, request)->finish, FINISH_STOP);
    buffer_free(&text);
    rig_close(rig);
}

static void the_self_test_finds_no_gap(const char *device) {
    struct error error;
    struct rig *rig = rig_open("qwen3", device, 1);
    double gap = -1;
    assert_ok(self_test_measure_gap(&rig->job.run, &gap, &error));
    cr_assert_eq(gap, 0);
    rig_close(rig);
}

TEST_WITH(the_self_test_finds_no_gap, cpu, "cpu")
TEST_WITH(the_self_test_finds_no_gap, cuda, "cuda")

Test(sampler, the_self_test_leaves_the_fault_points_their_numbers) {
    const char *point = scratch_file("faults/turn-1.grant", "18"); // SIGCONT, which harms no one
    cr_assert(setenv("BATON_FAULTS", scratch_path("faults"), 1) == 0);
    struct error error;
    struct rig *rig = rig_open("qwen3", "cpu", 1);
    double gap;
    assert_ok(self_test_measure_gap(&rig->job.run, &gap, &error));
    cr_assert(path_exists(point));
    lend(rig);
    cr_assert(!path_exists(point));
    recall(rig);
    rig_close(rig);
}
