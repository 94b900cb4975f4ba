// Plans keep their budgets and the user's choices, waste nothing, and say truly what would fit.
#include <math.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "common/checkpoint/checkpoint.h"
#include "common/job/partition.h"
#include "common/job/workspace.h"
#include "coordinator/plan/cache.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/traffic.h"
#include "tests/core/dice.h"
#include "tests/core/gpu_plans.h"
#include "tests/support/support.h"

static const double QWEN_7B_WEIGHTS = 7615616512; // as its model card counts them

static struct model_shape qwen_7b(void) {
    scratch_file("qwen/config.json",
                 "{\"model_type\": \"qwen2\", \"hidden_size\": 3584, \"intermediate_size\": 18944,"
                 " \"num_hidden_layers\": 28, \"num_attention_heads\": 28, \"vocab_size\": 152064,"
                 " \"num_key_value_heads\": 4, \"max_position_embeddings\": 32768,"
                 " \"hidden_act\": \"silu\", \"tie_word_embeddings\": false}");
    return shape_of(scratch_path("qwen"));
}

static int32_t perhaps(struct dice *dice, int32_t low, int32_t high) {
    return roll(dice, 0, 2) ? PLAN_FREE : roll(dice, low, high);
}

static struct job *random_job(struct model_shape shape, uint64_t seed,
                              struct plan_request *request) {
    struct dice dice = {.seed = seed};
    shape.layers = roll(&dice, 1, 28);
    shape.tied = roll(&dice, 0, 1);
    struct job *job = gpu_job(shape, seed % 3 ? 0 : 16, roll(&dice, 1, 4));
    job->device = seed % 5 ? DEVICE_CUDA : DEVICE_CPU;
    job->generator = seed % 4 ? 0 : NONE;
    job->stores[job->store_count - 1].averaged = roll(&dice, 0, 1);
    if (roll(&dice, 0, 1))
        job_add_reference(job);
    int32_t prompts = roll(&dice, 1, 32), group = roll(&dice, 1, 8), prompt = roll(&dice, 1, 2000);
    *request = free_request(rl_demand(prompts, group, prompt, roll(&dice, 1, 2000)), 0, 0);
    request->device_bytes = roll(&dice, 4, 80) * GIB;
    request->host_bytes = roll(&dice, 1, 128) * GIB;
    if (job->device == DEVICE_CPU)
        request->host_bytes += request->device_bytes;
    request->stage = perhaps(&dice, 0, 3);
    request->offload_optimizer = perhaps(&dice, 0, 1);
    request->offload_parameters = perhaps(&dice, 0, 1);
    request->recompute = perhaps(&dice, 0, 1);
    request->micro_batch_tokens = perhaps(&dice, request->demand.max_positions, 8192);
    request->tensor_parallel = roll(&dice, 0, 2) ? 1 : roll(&dice, 0, 1) ? PLAN_FREE : job->ranks;
    if (roll(&dice, 0, 1)) {
        int32_t rows = roll(&dice, 1, 300), fresh = roll(&dice, 1, 30000);
        add_evaluation(&request->demand, rows, roll(&dice, 1, 16), fresh);
        request->demand.evaluation.scored_tokens = roll(&dice, 0, 1) ? prompt + fresh : 0;
    }
    return job;
}

static bool respects(int64_t choice, int64_t value) {
    return choice == PLAN_FREE || choice == value;
}

struct span {
    enum region_id region;
    int64_t start, end;
};

static struct span span_of(const struct job *job, const struct store *store,
                           struct placement placement, int64_t element_bytes) {
    struct partition partition = partition_state(job, store, job->ranks - 1);
    int64_t bytes = partition_held(&partition, placement.sharded) * element_bytes;
    return (struct span){placement.region, placement.offset, placement.offset + bytes};
}

static void assert_stores_lie_apart(const struct job *job) {
    struct span spans[3 * MAX_STORES], *end = spans;
    for (const struct store *each = job->stores; each < job->stores + job->store_count; each++) {
        *end++ = span_of(job, each, each->weights, 2);
        if (!each->trainable)
            continue;
        *end++ = span_of(job, each, each->gradients, 4);
        *end++ = span_of(job, each, each->optimizer, each->averaged ? 16 : 12);
    }
    for (const struct span *one = spans; one < end; one++) {
        cr_assert_leq(one->end, job->plan.region_bytes[one->region]);
        for (const struct span *other = spans; other < one; other++)
            cr_assert(one->region != other->region || one->start >= other->end);
    }
}

// Each phase has room in the regions that it is lent, and some phase needs all of the scratch.
static void assert_scratch_is_sized_to_need(const struct job *job) {
    const int64_t *bytes = job->plan.region_bytes;
    struct arena training = {0}, generation = {0}, staging = {0};
    struct arena scoring = {0};
    training_workspace(&training, job, 0, true);
    training_workspace(&scoring, job, 0, false);
    staging_workspace(&staging, job);
    if (job->generator != NONE)
        generation_workspace(&generation, job);
    int64_t needed = larger(larger(training.peak_bytes, scoring.peak_bytes) - bytes[REGION_GATHER],
                            generation.peak_bytes - bytes[REGION_GRADIENTS]);
    needed = larger(needed, staging.peak_bytes - bytes[REGION_GATHER] - bytes[REGION_GRADIENTS]);
    needed = larger(needed, slicing_workspace_bytes(job) - bytes[REGION_GRADIENTS]);
    cr_assert_geq(bytes[REGION_SCRATCH], needed);
    cr_assert_leq(bytes[REGION_SCRATCH], larger(needed, 0) + REGION_ALIGNMENT);
}

static void assert_sound(const struct job *job, const struct plan_request *request) {
    const struct plan *plan = &job->plan;
    const struct demand *demand = &request->demand;
    cr_assert_leq(plan_device_bytes(job), request->device_bytes);
    cr_assert_leq(plan_host_bytes(job), request->host_bytes);
    cr_assert(respects(request->stage, plan->stage) &&
              respects(request->offload_optimizer, plan->offload_optimizer) &&
              respects(request->offload_parameters, plan->offload_parameters) &&
              respects(request->recompute, plan->recompute) &&
              respects(request->micro_batch_tokens, plan->micro_batch_tokens));
    cr_assert_geq(plan->micro_batch_tokens, demand->unit_tokens);
    cr_assert_leq(plan->micro_batch_tokens,
                  larger(demand->update_tokens, request->micro_batch_tokens));
    assert_stores_lie_apart(job);
    assert_scratch_is_sized_to_need(job);
    if (job->generator == NONE)
        return;
    int64_t pages = divide_up(plan->max_positions, PAGE_TOKENS);
    cr_assert(respects(request->tensor_parallel, plan->tensor_parallel));
    cr_assert(plan->prefill_rows >= 1 && plan->decode_rows >= 1 &&
              plan->decode_rows <=
                  larger(demand->sequences, demand->evaluation.sequences) * plan->tensor_parallel);
    cr_assert(plan->cache_pages >= pages && plan->cache_pages <= plan->decode_rows * pages);
    if (shape_of_layer(&job->stores[0].shape, 0)->mixer == MIXER_DELTA)
        cr_assert(plan->state_slots >= plan->decode_rows && plan->prefill_rows >= DELTA_CHUNK);
    else
        cr_assert_eq(plan->state_slots, 0);
}

static double number_after(const char *text, const char *label) {
    const char *found = strstr(text, label);
    cr_assert(found, "\"%s\" lacks \"%s\"", text, label);
    found += strlen(label);
    return strncmp(found, "true", 4) == 0 ? 1 : strtod(found, NULL);
}

// More ranks divide the same host's memory, which on the CPU is the device's too.
static void assert_suggestion_fits(struct job *job, struct plan_request request, const char *hint) {
    struct error error;
    int32_t ranks = (int32_t)number_after(hint, "fit on ");
    request.host_bytes = request.host_bytes * job->ranks / ranks;
    if (job->device == DEVICE_CPU)
        request.device_bytes = smaller(request.device_bytes, request.host_bytes);
    job->ranks = job->node_ranks = ranks;
    request.tensor_parallel =
        strstr(hint, "tensor_parallel") ? (int32_t)number_after(hint, "tensor_parallel ") : 1;
    request.stage = (int32_t)number_after(hint, "sharding.stage ");
    request.offload_optimizer = (int32_t)number_after(hint, "offload_optimizer ");
    request.offload_parameters = (int32_t)number_after(hint, "offload_parameters ");
    request.recompute = (int32_t)number_after(hint, "recompute ");
    request.micro_batch_tokens = (int64_t)number_after(hint, "micro_batch_tokens ");
    cr_assert(plan_job(job, &request, &error), "%s, but %s", hint, error.message);
}

// Adding what the message says is missing, of each kind of memory that it names, is enough.
static void assert_shortfall_is_true(struct job *job, struct plan_request request,
                                     const char *message) {
    struct error error;
    static const char *const labels[] = {"of device memory", "of host memory"};
    int64_t *budgets[] = {&request.device_bytes, &request.host_bytes};
    for (size_t i = 0; i < COUNT_OF(labels); i++)
        if (strstr(message, labels[i]))
            *budgets[i] +=
                (int64_t)ceil(number_after(strstr(message, labels[i]), "so ") * (double)GIB);
    cr_assert(plan_job(job, &request, &error), "%s, but then %s", message, error.message);
}

Test(planner, a_plan_is_sound_and_a_refusal_is_true) {
    struct model_shape attentive = qwen_7b(), recurrent = qwen(QWEN3_5_4B);
    int planned = 0, suggested = 0;
    for (uint64_t seed = 0; seed < 600; seed++) {
        struct error error;
        struct plan_request request;
        struct job *job = random_job(seed < 400 ? attentive : recurrent, seed, &request);
        if (plan_job(job, &request, &error)) {
            assert_sound(job, &request);
            planned++;
        } else {
            assert_shortfall_is_true(job, request, error.message);
            if (strstr(error.hint, "would fit")) {
                assert_suggestion_fits(job, request, error.hint);
                suggested++;
            }
        }
        free(job);
    }
    cr_assert(planned > 100 && suggested > 50, "%d planned, %d suggested", planned, suggested);
}

// Of each weight's 2 + 4 + 12 bytes, stage 1 shards the last, stage 2 the last two, stage 3 all.
Test(planner, model_states_fall_with_ranks_as_zero_predicts) {
    static const double sharded[] = {0, 12, 16, 18};
    struct model_shape shape = qwen_7b();
    struct error error;
    for (int32_t ranks = 1; ranks <= 64; ranks += 1 + ranks / 2) {
        for (int32_t stage = 0; stage <= 3; stage++) {
            struct job *job = gpu_job(shape, 0, ranks);
            struct plan_request request = free_request(rl_demand(1, 1, 8, 8), 1000 * GIB, 0);
            request.stage = stage;
            assert_ok(plan_job(job, &request, &error));
            const int64_t *bytes = job->plan.region_bytes;
            int64_t held =
                bytes[REGION_WEIGHTS] + bytes[REGION_GRADIENTS] + bytes[REGION_OPTIMIZER];
            double predicted = QWEN_7B_WEIGHTS * (18 - sharded[stage] + sharded[stage] / ranks);
            cr_assert_float_eq((double)held / predicted, 1, 0.005, "stage %d on %d", stage, ranks);
            free(job);
        }
    }
}

// With GRPO's default batch and lengths, and the shares of memory that a job may take.
static struct job *plan_qwen_7b(int32_t lora_rank, bool reference, int64_t device_bytes) {
    struct error error;
    struct job *job = gpu_job(qwen_7b(), lora_rank, 1);
    if (reference)
        job_add_reference(job);
    struct plan_request request =
        free_request(rl_demand(32, 8, 512, 1024), device_bytes, 128 * GIB / 10 * 9);
    assert_ok(plan_job(job, &request, &error));
    assert_sound(job, &request);
    return job;
}

Test(planner, qwen_7b_trains_all_its_weights_on_one_h100) {
    for (int reference = 0; reference < 2; reference++) {
        struct job *job = plan_qwen_7b(0, reference, 78 * GIB);
        cr_assert(job->plan.offload_optimizer && !job->plan.offload_parameters);
        free(job);
    }
}

Test(planner, qwen_7b_trains_with_lora_in_24_gib) {
    struct job *job = plan_qwen_7b(16, true, 24 * GIB);
    cr_assert_eq(plan_host_bytes(job), 0);
    free(job);
}

Test(planner, with_room_to_spare_nothing_is_offloaded_or_recomputed) {
    struct job *job = plan_qwen_7b(0, true, 1000 * GIB);
    cr_assert(!job->plan.offload_optimizer && !job->plan.offload_parameters &&
              !job->plan.recompute);
    cr_assert_eq(job->plan.decode_rows, 32 * 8);
    free(job);
}

// Worked by hand from ZeRO's accounting, with fp32 gradients: for three micro-batches on each of
// 64 ranks, in bytes for each weight that the others hold.
Test(planner, a_step_moves_what_zero_predicts) {
    struct model_shape shape = qwen_7b();
    double again =
        26.0 * (double)layout_of_base(&shape, DTYPE_BF16).types[0].elements / QWEN_7B_WEIGHTS;
    const double bytes[] = {4 + 4, 4 + 2, 3 * 4 + 2, 3 * (4 + 2 + 2 * again)};
    struct demand demand = {1024, true, 1024, 3072, .minibatches = 1, .updates = 1};
    for (int32_t stage = 0; stage <= 3; stage++) {
        struct error error;
        struct job *job = gpu_job(shape, 0, 64);
        job->generator = NONE;
        struct plan_request request = free_request(demand, 1000 * GIB, 1000 * GIB);
        request.stage = stage;
        request.micro_batch_tokens = 1024;
        assert_ok(plan_job(job, &request, &error));
        struct traffic step = traffic_of_step(job, &demand);
        double moved = (double)(step.generation + step.passes + step.gradients + step.updates);
        cr_assert_float_eq(moved / (QWEN_7B_WEIGHTS * 63.0 / 64), bytes[stage], 0.01, "stage %d",
                           stage);
        free(job);
    }
}

static bool trains_alike(const struct plan *one, const struct plan *other) {
    return one->stage == other->stage && one->recompute == other->recompute &&
           one->offload_optimizer == other->offload_optimizer &&
           one->offload_parameters == other->offload_parameters &&
           one->micro_batch_tokens == other->micro_batch_tokens &&
           one->logit_rows == other->logit_rows;
}

Test(planner, an_evaluation_takes_spare_room_and_leaves_training_alone) {
    for (enum size size = QWEN_4B; size <= QWEN3_5_4B; size += QWEN3_5_4B - QWEN_4B) {
        struct job *job = gpu_job(qwen(size), 16, 1);
        struct plan_request request = on_h100(rl_demand(1, 4, 256, 512));
        struct plan alone = outcome_of(job, request).plan;
        cr_assert_eq(alone.decode_rows, 4);
        for (int32_t fresh = 500; fresh <= 32000; fresh *= 64) {
            add_evaluation(&request.demand, 250, 16, fresh);
            request.demand.evaluation.scored_tokens = 256 + fresh;
            struct plan plan = outcome_of(job, request).plan;
            assert_sound(job, &request);
            cr_assert(trains_alike(&plan, &alone));
            cr_assert_geq(plan.decode_rows, size == QWEN_4B ? 512 : 128);
            cr_assert_geq(plan.cache_pages * PAGE_TOKENS, plan.decode_rows * 500);
        }
        free(job);
    }
}

Test(planner, a_policy_that_no_gpu_holds_is_told_of_a_group_that_does) {
    struct error error;
    struct job *job = gpu_job(qwen(QWEN_30B_A3B), 16, 1);
    struct plan_request request = free_request(rl_demand(4, 8, 256, 1024), 40 * GIB, 0);
    for (int nodes = 1; nodes <= 2; nodes++) {
        job->ranks = nodes;
        cr_assert_not(plan_job(job, &request, &error));
        cr_assert(strstr(error.hint, "ranks with generation.tensor_parallel") &&
                      strstr(error.hint, "model.quantize") && !strstr(error.hint, "model.lora"),
                  "%s", error.hint);
    }
    assert_suggestion_fits(job, request, error.hint);
    free(job);
}

Test(planner, logits_stop_growing_unless_a_stored_plan_had_more) {
    struct job *job = gpu_job(qwen(QWEN_1_5B), 0, 1);
    cr_assert_eq(outcome_of(job, on_h100(sft_demand(8, 16384))).plan.logit_rows, 4096);
    struct plan_request request = on_h100(sft_demand(8, 32768));
    cr_assert_eq(outcome_of(job, request).plan.logit_rows, 4096);
    request.logit_rows = 8192;
    cr_assert_eq(outcome_of(job, request).plan.logit_rows, 8192);
    free(job);
}

Test(planner, a_checkpoint_without_logit_rows_had_a_quarter_of_its_micro_batch) {
    struct error error;
    struct plan plan;
    struct job *job = job_of(qwen(QWEN_1_5B), 0);
    struct checkpoint *checkpoint = checkpoint_open(
        source_path("tests/fixtures/releases/95df5d4/stopped/grpo/checkpoints/step-2"), &error);
    assert_ok(checkpoint);
    checkpoint_plan(checkpoint, job, &plan);
    cr_assert(plan.micro_batch_tokens == 780 && plan.logit_rows == 256);
    checkpoint_close(checkpoint);
    free(job);
}

// A prompt of 200 tokens has three whole pages to share, and each sample two pages of its own.
Test(planner, a_cache_holds_a_groups_prompt_once) {
    struct demand demand = rl_demand(4, 4, 200, 100);
    cr_assert_eq(cache_pages_for(&demand, 5), 2 * 3 + 5 * 2);
    cr_assert_eq(cache_samples_in(&demand, 6), 1.5);
    for (int64_t samples = 1; samples <= 16; samples++)
        cr_assert_eq(cache_samples_in(&demand, cache_pages_for(&demand, samples)), (double)samples);
}

// Ten samples want 20 pages and 10 slots, which are each as large as 8 pages.
Test(planner, states_and_pages_share_a_cache_as_the_samples_need_them) {
    static const struct {
        int64_t bytes;
        bool conversations;
        struct cache_sizes sizes;
    } cases[] = {{9, false, {0}},
                 {10, false, {1, 2, 1}},
                 {50, false, {5, 10, 5}},
                 {100, false, {10, 20, 10}},
                 {999, false, {10, 20, 14}},
                 {999, true, {10, 20, 24}}};
    struct demand demand = rl_demand(10, 1, 1, 2 * PAGE_TOKENS - 1);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        demand.conversations = cases[i].conversations;
        struct cache_sizes sizes = cache_divide(&demand, (struct cache_room){cases[i].bytes, 1, 8},
                                                (struct cache_sizes){1, 2, 1}, 10);
        cr_expect(memcmp(&sizes, &cases[i].sizes, sizeof sizes) == 0, "case %zu", i);
    }
}

Test(planner, rows_beyond_512_take_neither_pages_nor_snapshots_that_samples_need) {
    static const enum size sizes[] = {QWEN_1_5B, QWEN_8B, QWEN_30B_A3B, QWEN3_5_4B};
    int with_more = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (int32_t tokens = 128; tokens <= 4096; tokens *= 2) {
            struct job *job = gpu_job(qwen(sizes[i]), 16, 1);
            struct plan_request request = on_h100(rl_demand(128, 8, 256, tokens));
            struct plan plan = outcome_of(job, request).plan;
            assert_sound(job, &request);
            if (plan.decode_rows > 512) {
                cr_expect_geq(plan.cache_pages, cache_pages_for(&request.demand, plan.decode_rows));
                cr_expect_eq(plan.state_slots, 0);
                with_more++;
            }
            free(job);
        }
    cr_expect_gt(with_more, 4);
}
