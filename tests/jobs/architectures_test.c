// The newer architectures give PyTorch's numbers. Each job takes another placement, so that a few
// cover recomputation, sharding and offload too.
#include "tests/jobs/oracle.h"

static void assert_matches(const char *task, const char *model, const char *settings) {
    const char *stored = formatted("%s-%s", task, model);
    assert_matches_oracle(job_run(job_set(oracle_job(stored, task), "%s", settings)), stored);
}

static void scores_as_transformers(const char *model) {
    assert_matches("score", model, "sharding.stage=0");
}

static void computes_and_trains_as_pytorch(const char *architecture) {
    scores_as_transformers(architecture);
    assert_matches("greedy", architecture, "sharding.offload_parameters=true");
    assert_matches("sft", architecture, "training.recompute=false");
    assert_matches("reward", architecture, "training.recompute=true");
    assert_matches("lora", architecture, "training.recompute=true");
    assert_matches("ppo", architecture,
                   "ranks_per_node=2 sharding.stage=3 sharding.offload_optimizer=true");
}

// Samples cross the edges of pages, and of windows many times. The first prompt fills a page, which
// its samples share.
static struct job *long_job(const char *name, const char *model, const char *settings) {
    struct job *job = job_new(name,
                              "{'task': 'grpo', 'model': {'path': 'models/%s'},"
                              " 'rewards': [{'model': 'models/llama-reward'}],"
                              " 'data': {'train': 'data/prompts.jsonl', 'limit': 2,"
                              "          'shuffle': false, 'max_prompt_tokens': 96},"
                              " 'generation': {'max_new_tokens': 70, 'ignore_eos': true,"
                              "                'samples_per_prompt': 2},"
                              " 'training': {'steps': 2, 'batch_size': 2, 'learning_rate': 0.01,"
                              "              'loss_scale': {'initial': 16}},"
                              " 'checkpoint': {'every': 1}, 'log': {'samples': 'all'}}",
                              model);
    return job_set(job, "%s", settings);
}

static void samples_and_trains_with_the_same_bits(const char *model) {
    assert_on_policy(job_run(long_job("lora", model, "dtype=fp16 model.lora.rank=8")), 2);
    struct job *whole = job_run(long_job("whole", model, "dtype=bf16"));
    assert_on_policy(whole, 2);

    struct job *alone =
        job_run(long_job("alone", model, "dtype=bf16 training.batch_size=1 training.steps=1"));
    assert_same_sample(job_line(whole, "samples", 0), job_line(alone, "samples", 0));

    job_run(long_job("resumed", model, "dtype=bf16 training.steps=1"));
    job_run(long_job("resumed", model, "dtype=bf16"));
    assert_same_weights("whole/final", "resumed/final");
}

#define TEST_ARCHITECTURE(name)                            \
    TEST_WITH(computes_and_trains_as_pytorch, name, #name) \
    TEST_WITH(samples_and_trains_with_the_same_bits, name, #name)

TEST_ARCHITECTURE(gemma3_text)
TEST_ARCHITECTURE(granite)
TEST_ARCHITECTURE(ministral3)
TEST_ARCHITECTURE(olmo2)
TEST_ARCHITECTURE(olmo3)
TEST_ARCHITECTURE(phi3)
TEST_ARCHITECTURE(qwen3_moe)
TEST_ARCHITECTURE(qwen3_5_text)
TEST_ARCHITECTURE(qwen3_5_moe_text)
TEST_ARCHITECTURE(smollm3)

TEST_WITH(scores_as_transformers, gemma3, "gemma3")
TEST_WITH(scores_as_transformers, mistral3, "mistral3")
TEST_WITH(scores_as_transformers, qwen3_5, "qwen3_5")
TEST_WITH(scores_as_transformers, qwen3_5_moe, "qwen3_5_moe")
TEST_WITH(scores_as_transformers, qwen3_moe_unstacked, "qwen3_moe-unstacked")
TEST_WITH(scores_as_transformers, phi3_long, "phi3-long")
TEST_WITH(samples_and_trains_with_the_same_bits, phi3_long, "phi3-long")
