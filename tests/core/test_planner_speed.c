// On an H100, plans are fast, slow down smoothly as jobs grow, and warn when they cannot be fast.
#include <math.h>

#include "common/base/memory.h"
#include "coordinator/plan/describe.h"
#include "tests/core/gpu_plans.h"
#include "tests/support/support.h"

// The second job is `growth` times the first, in its length or in its batch. Time can go with the
// cube of the length: more tokens, each of which reads more keys, in fewer samples at once. Beyond
// that, an RL step may lose a tenth where it has to begin recomputing or offloading.
static void assert_no_cliff(struct outcome small, struct outcome large, double growth,
                            const char *where) {
    if (isinf(large.seconds))
        return;
    double ratio = large.seconds / small.seconds;
    cr_assert(ratio > 0.95 && ratio < 1.1 * pow(growth, 3), "%s: %.1f s, then %.1f s", where,
              small.seconds, large.seconds);
    cr_assert_gt(large.running, 0.85 * small.running / growth, "%s: %.1f samples, then %.1f", where,
                 small.running, large.running);
    cr_assert_gt(large.plan.decode_rows, 0.85 * small.plan.decode_rows / growth,
                 "%s: %d rows, then %d", where, small.plan.decode_rows, large.plan.decode_rows);
}

static void a_slightly_larger_job_is_slightly_slower(enum size size, int32_t lora_rank) {
    struct job *job = gpu_job(qwen(size), lora_rank, 1);
    int planned = 0;
    for (int32_t prompts = 1; prompts <= 64; prompts *= 8) {
        struct outcome last = outcome_of(job, on_h100(rl_demand(prompts, 8, 256, 512)));
        for (int32_t tokens = 512; tokens < 32768 && isfinite(last.seconds); planned++) {
            tokens += tokens / 16;
            struct outcome next = outcome_of(job, on_h100(rl_demand(prompts, 8, 256, tokens)));
            assert_no_cliff(last, next, 17.0 / 16,
                            formatted("%d prompts, %d tokens", prompts, tokens));
            last = next;
        }
    }
    for (int32_t tokens = 1024; tokens <= 8192; tokens *= 8) {
        struct outcome last = outcome_of(job, on_h100(rl_demand(4, 8, 256, tokens)));
        for (int32_t prompts = 4; prompts < 256; planned++) {
            int32_t added = 1 + prompts / 8;
            prompts += added;
            struct outcome next = outcome_of(job, on_h100(rl_demand(prompts, 8, 256, tokens)));
            // Time is at most proportional to the batch.
            assert_no_cliff(last, next, cbrt((double)prompts / (prompts - added)),
                            formatted("%d prompts, %d tokens", prompts, tokens));
            last = next;
        }
    }
    cr_assert_gt(planned, 200);
    free(job);
}
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_1_5b, QWEN_1_5B, 0)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_1_5b_lora, QWEN_1_5B, 16)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_4b, QWEN_4B, 0)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_4b_lora, QWEN_4B, 16)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_8b, QWEN_8B, 0)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_8b_lora, QWEN_8B, 16)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_32b_lora, QWEN_32B, 16)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen_30b_a3b_lora, QWEN_30B_A3B, 16)
TEST_WITH(a_slightly_larger_job_is_slightly_slower, qwen3_5_4b_lora, QWEN3_5_4B, 16)

Test(planner, a_tiny_micro_batch_leaves_decoding_alone) {
    struct job *job = gpu_job(qwen(QWEN_1_5B), 0, 1);
    struct plan_request request = on_h100(rl_demand(32, 8, 12, 4));
    request.micro_batch_tokens = 16;
    cr_assert_eq(outcome_of(job, request).running, 32 * 8);
    cr_assert_not(plan_warning(job, &request.demand, &(struct error){0}));
    free(job);
}

static void assert_cache_hint(struct job *job, struct plan_request request, const char *hint) {
    struct error warning;
    outcome_of(job, request);
    cr_assert(plan_warning(job, &request.demand, &warning));
    cr_assert_str_eq(warning.hint, hint);
}

Test(planner, the_hint_for_a_small_cache_names_what_would_help) {
    struct job *job = gpu_job(qwen(QWEN_32B), 16, 8);
    struct plan_request request = on_h100(rl_demand(4, 8, 256, 16384));
    assert_cache_hint(job, request,
                      "raise generation.tensor_parallel, lower generation.max_new_tokens or "
                      "data.max_prompt_tokens, attach workers, or give the job more memory");
    job->ranks = job->node_ranks = request.tensor_parallel = 2;
    request.stage = 3;
    request.demand = rl_demand(4, 8, 256, 256);
    add_evaluation(&request.demand, 32, 1, 100000);
    assert_cache_hint(job, request,
                      "lower eval.generation.max_new_tokens or data.max_prompt_tokens, or give "
                      "the job more memory");
    job->ranks = job->node_ranks = 1;
    request = on_h100(rl_demand(256, 1, 16383, 1));
    request.demand.serves = true;
    assert_cache_hint(job, request,
                      "lower generation.max_total_tokens, attach workers, or give the job more "
                      "memory");
    free(job);
}

// With no generation to dilute it, the step to recomputation shows in full: one more forward pass
// for every three, or under LoRA for every two.
Test(planner, longer_supervised_rows_cost_at_most_a_recomputation_more) {
    for (enum size size = QWEN_1_5B; size <= QWEN_32B; size++) {
        for (int32_t lora_rank = 0; lora_rank <= 16; lora_rank += 16) {
            struct job *job = gpu_job(qwen(size), lora_rank, 1);
            double last = outcome_of(job, on_h100(sft_demand(32, 512))).seconds;
            for (int32_t tokens = 512; tokens < 32768;) {
                tokens += tokens / 8;
                double next = outcome_of(job, on_h100(sft_demand(32, tokens))).seconds;
                cr_assert(isinf(next) || (next > last && next < 1.5 * pow(9.0 / 8, 2) * last),
                          "size %d, %d tokens: %.1f s, then %.1f s", size, tokens, last, next);
                last = next;
            }
            free(job);
        }
    }
}

// The seconds are those of tools/bench on an H100, for commit 95df5d4, which offloaded nothing
// here.
Test(planner, estimates_are_near_measured_steps) {
    const struct {
        enum size size;
        struct demand demand;
        int32_t recompute;
        double seconds;
    } steps[] = {{QWEN_1_5B, rl_demand(32, 8, 256, 768), false, 6.48},
                 {QWEN_4B, rl_demand(8, 8, 256, 4096), true, 68.5},
                 {QWEN_1_5B, sft_demand(128, 1024), false, 2.29},
                 {QWEN_1_5B, sft_demand(8, 16384), false, 3.66}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        struct job *job = gpu_job(qwen(steps[i].size), 0, 1);
        struct plan_request request = on_h100(steps[i].demand);
        request.recompute = steps[i].recompute;
        request.offload_optimizer = request.offload_parameters = false;
        double seconds = outcome_of(job, request).seconds;
        cr_assert_float_eq(seconds / steps[i].seconds, 1, 0.1, "%zu: %.2f s", i, seconds);
        free(job);
    }
}

// Its floor is 22 s: every token reads nearly all experts, and is multiplied by a sixteenth of
// them.
Test(planner, qwen3_30b_a3b_trains_with_lora_on_one_h100) {
    struct job *job = gpu_job(qwen(QWEN_30B_A3B), 8, 1);
    struct outcome outcome = outcome_of(job, on_h100(rl_demand(8, 8, 256, 1024)));
    cr_assert(!outcome.plan.offload_parameters && !outcome.plan.offload_optimizer);
    cr_assert_eq(outcome.running, 64);
    cr_assert(outcome.seconds > 22 && outcome.seconds < 29, "%.1f s", outcome.seconds);
    free(job);
}

static struct model_shape llama_70b(void) {
    scratch_file("llama/config.json",
                 "{\"model_type\": \"llama\", \"hidden_size\": 8192, \"num_hidden_layers\": 80,"
                 " \"num_attention_heads\": 64, \"num_key_value_heads\": 8,"
                 " \"intermediate_size\": 28672, \"vocab_size\": 128256}");
    return shape_of(scratch_path("llama"));
}

// Returns the degree that the planner takes for eight H100s, or 0 if nothing fits.
static int32_t planned_degree(struct model_shape shape, int32_t lora_rank, int32_t asked) {
    struct job *job = gpu_job(shape, lora_rank, 8);
    struct plan_request request = on_h100(rl_demand(4, 8, 512, 4096));
    request.tensor_parallel = asked;
    int32_t degree = outcome_of(job, request).plan.tensor_parallel;
    struct layout whole = store_layout(job, &job->stores[0]);
    if (degree > 1) // a rank has its share of all but the embeddings
        cr_expect_lt(job_gather_bytes(job),
                     1.02 * (double)layout_bytes(&whole) / degree + (double)whole.embedding.bytes);
    free(job);
    return degree;
}

Test(planner, a_policy_larger_than_a_gpu_is_divided_and_a_small_one_is_not) {
    cr_expect_eq(planned_degree(llama_70b(), 16, 1), 0);
    cr_expect_geq(planned_degree(llama_70b(), 16, PLAN_FREE), 4);
    cr_expect_geq(planned_degree(qwen(QWEN_32B), 0, PLAN_FREE), 4);
    cr_expect_eq(planned_degree(qwen(QWEN_1_5B), 0, PLAN_FREE), 1);
}

Test(planner, qlora_fits_a_32b_model_in_40_gib_and_an_8b_one_in_12) {
    for (enum size size = QWEN_8B; size <= QWEN_32B; size++) {
        struct job *job = gpu_job(qwen(size), 16, 1);
        job->stores[job->models[0].base].quantized = true;
        int64_t bytes = (size == QWEN_8B ? 12 : 40) * GIB;
        struct outcome outcome = outcome_of(job, free_request(rl_demand(4, 8, 256, 768), bytes, 0));
        cr_expect_geq(outcome.running, 8);
        free(job);
    }
}

Test(planner, long_samples_get_the_optimizers_memory_for_their_cache) {
    struct job *job = gpu_job(qwen(QWEN_4B), 0, 1);
    struct outcome outcome = outcome_of(job, on_h100(rl_demand(64, 8, 256, 8192)));
    cr_assert(outcome.plan.offload_optimizer && !outcome.plan.recompute);
    cr_assert_gt(outcome.running, 55);
    free(job);
}

static int32_t rows_for_three_batches(enum size size) {
    struct job *job = gpu_job(qwen(size), 0, 1);
    struct plan_request request = on_h100(rl_demand(3 * 32, 8, 256, 8192));
    request.demand.staleness = 2;
    int32_t rows = outcome_of(job, request).plan.decode_rows;
    free(job);
    return rows;
}

Test(planner, a_step_and_its_lookahead_start_together_if_the_cache_is_ample) {
    cr_expect_eq(rows_for_three_batches(QWEN_1_5B), 3 * 32 * 8);
    cr_expect_eq(rows_for_three_batches(QWEN_4B), 512);
}
