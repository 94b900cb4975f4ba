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

// Samples cross the edges of pages, and of windows many times.
static void samples_and_trains_with_the_same_bits(const char *model) {
    static const char *const variants[] = {"dtype=bf16", "dtype=fp16 model.lora.rank=8"};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        struct job *job = job_new(formatted("variant%zu", i),
                                  "{'task': 'grpo', 'model': {'path': 'models/%s'},"
                                  " 'rewards': [{'model': 'models/llama-reward'}],"
                                  " 'data': {'train': 'data/prompts.jsonl', 'limit': 2,"
                                  "          'max_prompt_tokens': 96},"
                                  " 'generation': {'max_new_tokens': 70, 'ignore_eos': true,"
                                  "                'samples_per_prompt': 2},"
                                  " 'training': {'steps': 2, 'batch_size': 2,"
                                  "              'learning_rate': 0.01,"
                                  "              'loss_scale': {'initial': 16}}}",
                                  model);
        assert_on_policy(job_run(job_set(job, "%s", variants[i])), 2);
    }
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
TEST_ARCHITECTURE(smollm3)

TEST_WITH(scores_as_transformers, gemma3, "gemma3")
TEST_WITH(scores_as_transformers, mistral3, "mistral3")
TEST_WITH(scores_as_transformers, phi3_long, "phi3-long")
TEST_WITH(samples_and_trains_with_the_same_bits, phi3_long, "phi3-long")
