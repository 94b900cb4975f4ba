// Tensor parallelism changes no bit of a job.
#include "tests/jobs/oracle.h"

// Sizes that four ranks can divide, and that NF4 takes. A model ignores the keys that it lacks.
#define WIDE "'hidden_size': 64, 'intermediate_size': 128, 'num_attention_heads': 4"
#define DELTA "'linear_num_key_heads': 2, 'linear_num_value_heads': 4"
#define EXPERTS "'moe_intermediate_size': 64"

// The weights are random, and the first update makes biases and norms matter in the second step.
static struct job *job_on_four_ranks(const char *name, const char *settings) {
    struct job *job = job_new(name, "{'task': 'grpo', 'model': {'path': 'wide', 'init': 'random'},"
                                    " 'ranks_per_node': 4, 'rewards': [{'builtin': 'length'}],"
                                    " 'algorithm': {'entropy_coef': 0.1},"
                                    " 'data': {'train': 'data/prompts.jsonl', 'shuffle': false,"
                                    "          'max_prompt_tokens': 96},"
                                    " 'generation': {'max_new_tokens': 5, 'samples_per_prompt': 2},"
                                    " 'training': {'steps': 2, 'batch_size': 4,"
                                    "              'learning_rate': 0.02},"
                                    " 'checkpoint': {'every': 0},"
                                    " 'log': {'samples': 'all', 'report': false}}");
    return job_set(job, "%s", settings);
}

static void assert_same_at_degree(const struct job *whole, int degree, const char *settings) {
    const char *name = formatted("degree%d", degree);
    struct job *job = job_on_four_ranks(name, settings);
    job_run(job_set(job, "generation.tensor_parallel=%d", degree));
    cr_assert(strstr(job_stderr(job), formatted("tensor parallel %d", degree)));
    assert_on_policy(job, 2);
    assert_same_samples(whole, job);
    assert_same_weights("whole/final", formatted("%s/final", name));
}

static void every_degree_gives_the_same_bits(const char *settings) {
    model_copy_with("models/qwen2", "wide", "{" WIDE "}");
    struct job *whole = job_run(job_on_four_ranks("whole", settings));
    assert_same_at_degree(whole, 2, settings);
    assert_same_at_degree(whole, 4, settings);
}
TEST_WITH(every_degree_gives_the_same_bits, at_stage_0, "sharding.stage=0")
TEST_WITH(every_degree_gives_the_same_bits, at_stage_3, "sharding.stage=3 dtype=bf16")

static void four_ranks_are_as_one(const char *architecture, const char *sizes,
                                  const char *settings) {
    model_copy_with(formatted("models/%s", architecture), "wide", formatted("{%s}", sizes));
    assert_same_at_degree(job_run(job_on_four_ranks("whole", settings)), 4, settings);
}

#define LORA "model.lora.rank=4 sharding.stage=3"
#define QLORA "model.lora.rank=4 model.quantize=nf4 sharding.offload_parameters=true"
#define TEST_DIVIDED(name, architecture, sizes, settings) \
    TEST_WITH(four_ranks_are_as_one, name, architecture, sizes, settings)

TEST_DIVIDED(opt, "opt-350m", "'ffn_dim': 64", "")
TEST_DIVIDED(bloom, "bloom", "'hidden_size': 96, 'n_head': 12", "")
TEST_DIVIDED(gpt2, "gpt2", "'n_embd': 48, 'n_head': 6", LORA) // its heads go only two ways
TEST_DIVIDED(llama, "llama", WIDE ", 'head_dim': 16", QLORA)
TEST_DIVIDED(mistral, "mistral", "", LORA) // one key head, and a feed-forward that stays whole
TEST_DIVIDED(gemma3, "gemma3_text", WIDE, "")
TEST_DIVIDED(granite, "granite", WIDE, "")
TEST_DIVIDED(olmo3, "olmo3", WIDE, "")
TEST_DIVIDED(phi3, "phi3", "'intermediate_size': 64", LORA)
TEST_DIVIDED(qwen3_moe, "qwen3_moe", WIDE ", " EXPERTS, QLORA)
TEST_DIVIDED(qwen3_5, "qwen3_5_text", WIDE ", " DELTA, QLORA)
TEST_DIVIDED(qwen3_5_moe, "qwen3_5_moe_text",
             WIDE ", " DELTA ", " EXPERTS ", 'shared_expert_intermediate_size': 32", "")

Test(parallel, deepspeeds_size_holds_as_far_as_the_ranks_allow) {
    model_copy("models/qwen2", "wide");
    const char *deepspeed = "deepspeed={'hybrid_engine':{'inference_tp_size':8}}";
    cr_assert(strstr(job_plan(job_on_four_ranks("four", deepspeed)), "tensor parallel 4"));
    const char *plan = job_plan(job_set(job_on_four_ranks("one", deepspeed), "ranks_per_node=1"));
    cr_assert(!strstr(plan, "tensor parallel"), "%s", plan);
    deepspeed = "deepspeed={'hybrid_engine':{'enabled':false,'inference_tp_size':8}}";
    cr_assert(!strstr(job_plan(job_on_four_ranks("off", deepspeed)), "tensor parallel"));
    job_fails(job_on_four_ranks("three", "generation.tensor_parallel=3"), 2,
              "generation.tensor_parallel is 3, which does not divide the 4 ranks");
}
