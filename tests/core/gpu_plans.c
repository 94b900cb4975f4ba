// What the tests of the planner share.
#include "tests/core/gpu_plans.h"

#include <math.h>

#include "coordinator/plan/cache.h"
#include "coordinator/plan/estimate.h"
#include "tests/support/support.h"

static const int64_t H100_BYTES = 776 * GIB / 10, HOST_BYTES = 128 * GIB / 10 * 9;

static struct model_shape qwen3_5_4b(void) {
    scratch_file("qwen/config.json",
                 "{\"model_type\": \"qwen3_5_text\", \"hidden_size\": 2560,"
                 " \"intermediate_size\": 9216, \"tie_word_embeddings\": true}");
    return shape_of(scratch_path("qwen"));
}

static struct model_shape qwen3_30b_a3b(void) {
    scratch_file("moe/config.json",
                 "{\"model_type\": \"qwen3_moe\", \"num_hidden_layers\": 48, \"head_dim\": 128}");
    return shape_of(scratch_path("moe"));
}

struct model_shape qwen(enum size size) {
    if (size > QWEN_32B)
        return size == QWEN_30B_A3B ? qwen3_30b_a3b() : qwen3_5_4b();
    static const struct {
        const char *type;
        int hidden, layers, heads, kv_heads, feed_forward;
        const char *tied;
    } sizes[] = {[QWEN_1_5B] = {"qwen2", 1536, 28, 12, 2, 8960, "true"},
                 [QWEN_4B] = {"qwen3", 2560, 36, 32, 8, 9728, "true"},
                 [QWEN_8B] = {"qwen3", 4096, 36, 32, 8, 12288, "false"},
                 [QWEN_32B] = {"qwen3", 5120, 64, 64, 8, 25600, "false"}};
    scratch_file(
        "qwen/config.json",
        formatted("{\"model_type\": \"%s\", \"hidden_size\": %d, \"num_hidden_layers\": %d,"
                  " \"num_attention_heads\": %d, \"num_key_value_heads\": %d,"
                  " \"intermediate_size\": %d, \"tie_word_embeddings\": %s,"
                  " \"head_dim\": 128, \"vocab_size\": 151936, \"hidden_act\": \"silu\"}",
                  sizes[size].type, sizes[size].hidden, sizes[size].layers, sizes[size].heads,
                  sizes[size].kv_heads, sizes[size].feed_forward, sizes[size].tied));
    return shape_of(scratch_path("qwen"));
}

struct job *gpu_job(struct model_shape shape, int32_t lora_rank, int32_t ranks) {
    struct job *job = job_of(shape, lora_rank);
    job->device = DEVICE_CUDA;
    job->dtype = DTYPE_BF16;
    job->ranks = job->node_ranks = ranks;
    job->generator = 0;
    return job;
}

struct demand rl_demand(int32_t prompts, int32_t group, int32_t prompt, int32_t fresh) {
    int64_t sequences = (int64_t)prompts * group, tokens = prompt + fresh;
    return (struct demand){.max_positions = (int32_t)tokens,
                           .passes = true,
                           .unit_tokens = tokens,
                           .update_tokens = sequences * tokens,
                           .sequences = sequences,
                           .group = group,
                           .prompt_tokens = prompt,
                           .new_tokens = fresh,
                           .minibatches = 1,
                           .updates = 1};
}

struct demand sft_demand(int32_t rows, int32_t tokens) {
    return (struct demand){.max_positions = tokens,
                           .passes = true,
                           .unit_tokens = tokens,
                           .update_tokens = (int64_t)rows * tokens,
                           .minibatches = 1,
                           .updates = 1};
}

void add_evaluation(struct demand *demand, int32_t rows, int32_t group, int32_t fresh) {
    demand->evaluation = (struct evaluation_demand){.max_positions = demand->prompt_tokens + fresh,
                                                    .sequences = (int64_t)rows * group,
                                                    .group = group,
                                                    .prompt_tokens = demand->prompt_tokens,
                                                    .new_tokens = fresh};
}

struct plan_request on_h100(struct demand demand) {
    return free_request(demand, H100_BYTES, HOST_BYTES);
}

struct outcome outcome_of(struct job *job, struct plan_request request) {
    const struct demand *demand = &request.demand;
    job->generator = demand->sequences ? 0 : NONE;
    if (!plan_job(job, &request, &(struct error){0}))
        return (struct outcome){.seconds = INFINITY};
    double held = demand->sequences ? cache_samples_in(demand, job->plan.cache_pages) : 0;
    return (struct outcome){job->plan, estimate_step_seconds(job, demand),
                            fmin(held, job->plan.decode_rows)};
}
