// Episodes with real workers. This program stands where the coordinator would.
#include "common/base/clock.h"
#include "common/base/file.h"
#include "coordinator/episodes/exchange.h"
#include "coordinator/tasks/run.h"
#include "tests/sampler/live_job.h"
#include "tests/support/support.h"

enum { DEADLINE_SECONDS = 300 }; // tells a hang from a slow machine
enum { TURN_TOKENS = 12 };

struct rig {
    struct live_job job;
    struct episodes *episodes;
};

static struct rig *rig_open(const char *device, int ranks) {
    if (strcmp(device, "cuda") == 0 && !path_exists("/dev/nvidiactl"))
        cr_skip_test("there is no GPU");
    json_t *config =
        json_pack("{ss ss s{ss ss} ss si si s{si}}", "task", "serve", "output_dir", "out", "model",
                  "path", source_path("tests/fixtures/models/qwen3"), "chat_template",
                  "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>\n{% endfor %}"
                  "{% if add_generation_prompt %}a:{% endif %}",
                  "device", device, "memory_gb", 4, "ranks_per_node", ranks, "generation",
                  "max_new_tokens", 100);
    const char *path = scratch_path("run.json");
    cr_assert(json_dump_file(config, path, 0) == 0);
    json_decref(config);

    struct error error;
    struct rig *rig = NEW(struct rig, 1);
    live_job_start(&rig->job, path);
    const struct job *job = &rig->job.setup->job;
    struct run *run = &rig->job.run;
    assert_ok(engine_open(run->engine, PURPOSE_GENERATE, model_bit(0), &error));
    struct episodes_options options = {.loop = run->loop,
                                       .sampler = run->sampler,
                                       .journal = run->journal,
                                       .tokenizer = run->models->tokenizer,
                                       .end_tokens = run->models->end_tokens,
                                       .vocabulary = job->stores[0].shape.vocabulary,
                                       .max_positions = job->plan.max_positions};
    assert_ok(rig->episodes = episodes_open(&options, &error));
    return rig;
}

static void rig_close(struct rig *rig) {
    episodes_close(rig->episodes);
    live_job_stop(&rig->job);
    free(rig);
}

static struct episode *begin(const struct rig *rig, uint64_t key, int64_t max_turns) {
    struct episode_options options = {key, &rig->job.run.config->generation,
                                      .max_turns = max_turns};
    return episode_begin(rig->episodes, &options);
}

// A new list: the messages, any reply, and then what the user says.
static json_t *followed(const json_t *messages, const json_t *reply, const char *said) {
    json_t *list = messages ? json_copy((json_t *)messages) : json_array();
    json_array_append(list, (json_t *)reply);
    json_array_append_new(list, json_pack("{ss ss}", "role", "user", "content", said));
    return list;
}

static struct exchange *ask(struct episode *episode, struct exchange_request request) {
    struct error error;
    request.max_tokens = TURN_TOKENS;
    struct exchange *exchange = exchange_begin(episode, &request, &(enum refusal){0}, &error);
    assert_ok(exchange);
    return exchange;
}

static struct exchange *finish(const struct rig *rig, struct exchange *exchange) {
    struct error error;
    for (double start = clock_now(); exchange->state == EXCHANGE_RUNNING;) {
        cr_assert(clock_now() < start + DEADLINE_SECONDS);
        assert_ok(event_loop_run_once(rig->job.run.loop, &error));
        episodes_advance(rig->episodes);
    }
    return exchange;
}

// Two choices; then, from the second, two requests that are alike and one that is not; and a fresh
// start. In `disorder` those four come the other way round, one is given up and one is repeated.
static struct episode *play(const struct rig *rig, uint64_t key, bool disorder) {
    struct episode *episode = begin(rig, key, 6);
    json_t *first =
        followed(NULL, NULL,
                 "A question that is long enough to fill a page of the cache, and then some more.");
    struct exchange *opening =
        finish(rig, ask(episode, (struct exchange_request){.messages = first, .choices = 2}));
    const json_t *reply = opening->choices[1].message;
    json_t *next[] = {followed(first, reply, "More"), followed(first, reply, "More"),
                      followed(first, reply, "Less"), followed(NULL, NULL, "Anew")};
    struct exchange *exchanges[COUNT_OF(next)];
    for (size_t i = 0; i < COUNT_OF(next); i++) {
        struct exchange_request request = {.messages = next[disorder ? COUNT_OF(next) - 1 - i : i]};
        if (disorder)
            exchange_free(ask(episode, request));
        exchanges[i] = ask(episode, request);
        if (!disorder)
            continue;
        request.is_retry = true;
        finish(rig, exchanges[i]);
        exchange_free(finish(rig, ask(episode, request)));
    }
    for (size_t i = 0; i < COUNT_OF(next); i++) {
        exchange_free(finish(rig, exchanges[i]));
        json_decref(next[i]);
    }
    exchange_free(opening);
    json_decref(first);
    return episode;
}

static bool same_branches(const struct branches *a, const struct branches *b) {
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++) {
        const struct branch *left = &a->items[i], *right = &b->items[i];
        same = left->sample.tokens.count == right->sample.tokens.count &&
               left->logprobs.count == right->logprobs.count &&
               !memcmp(left->sample.tokens.items, right->sample.tokens.items,
                       left->sample.tokens.count * sizeof(int32_t)) &&
               !memcmp(left->logprobs.items, right->logprobs.items,
                       left->logprobs.count * sizeof(float));
    }
    return same;
}

static void assert_trainer_agrees(const struct rig *rig, const struct branch *branch) {
    struct error error;
    const struct sample *sample = &branch->sample;
    cr_assert_eq((size_t)sample_trained_tokens(sample), branch->logprobs.count);
    struct model_pass pass = {.workload = {&sample, 1, 1, OUTPUT_BEFORE_TRAINED},
                              .loss = {.kind = LOSS_NONE, .inverse_temperature = 1},
                              .outputs = NEW(float, branch->logprobs.count)};
    assert_ok(trainer_score(rig->job.run.trainer, &pass, 1, &error));
    cr_assert_arr_eq(pass.outputs, branch->logprobs.items, branch->logprobs.count * sizeof(float));
    free(pass.outputs);
}

static void branches_are_on_policy_in_any_order(const char *device, int ranks) {
    struct error error;
    struct rig *rig = rig_open(device, ranks);
    struct episode *episodes[] = {play(rig, 7, false), play(rig, 7, true), play(rig, 8, false)};
    struct branches branches[COUNT_OF(episodes)];
    for (size_t i = 0; i < COUNT_OF(episodes); i++)
        branches[i] = episode_branches(episodes[i]);
    cr_assert(same_branches(&branches[0], &branches[1]));
    cr_assert_not(same_branches(&branches[0], &branches[2]));

    struct episode_counts counts = episode_counts(episodes[1]);
    cr_assert_eq(counts.turns, 6);
    cr_assert_eq(branches[1].count, 5);
    if (ranks == 1)
        cr_assert_geq(counts.cached_tokens, 3 * PAGE_TOKENS);
    assert_ok(engine_close(rig->job.run.engine, NULL, &error));
    int64_t trained = 0;
    for (size_t i = 0; i < branches[1].count; i++) {
        const struct branch *branch = &branches[1].items[i];
        cr_assert_eq(json_array_size(branch->messages), i < 3 ? 4 : 2);
        assert_trainer_agrees(rig, branch);
        trained += (int64_t)branch->logprobs.count;
        for (size_t j = 0; j < i; j++)
            cr_assert_not(json_equal(branch->messages, branches[1].items[j].messages));
    }
    cr_assert_eq(trained, counts.sampled_tokens);
    for (size_t i = 0; i < COUNT_OF(episodes); i++) {
        branches_free(&branches[i]);
        episode_free(episodes[i]);
    }
    rig_close(rig);
}
TEST_WITH(branches_are_on_policy_in_any_order, cpu, "cpu", 1)
TEST_WITH(branches_are_on_policy_in_any_order, two_ranks, "cpu", 2)
TEST_WITH(branches_are_on_policy_in_any_order, cuda, "cuda", 1)

Test(episodes, the_jobs_settings_win_with_one_notice) {
    struct error error;
    struct rig *rig = rig_open("cpu", 1);
    json_t *messages = followed(NULL, NULL, "Hello");
    struct branches branches[3];
    for (size_t i = 0; i < COUNT_OF(branches); i++) {
        struct episode *episode = begin(rig, 1, 0);
        struct exchange_request request = {.messages = messages,
                                           .wishes = {.has_temperature = i > 0}};
        exchange_free(finish(rig, ask(episode, request)));
        branches[i] = episode_branches(episode);
        episode_free(episode);
    }
    cr_assert(same_branches(&branches[0], &branches[1]) &&
              same_branches(&branches[0], &branches[2]));

    struct buffer events = {0};
    assert_ok(journal_flush(rig->job.run.journal, &error));
    assert_ok(file_read(scratch_path("out/events.jsonl"), 1 << 20, &events, &error));
    const char *notice = strstr(events.data, "its own temperature");
    cr_assert(notice && !strstr(notice + 1, "its own temperature"), "%s", events.data);
    buffer_free(&events);
    for (size_t i = 0; i < COUNT_OF(branches); i++)
        branches_free(&branches[i]);
    json_decref(messages);
    rig_close(rig);
}
