// Bases in NF4. tests/peers/test_nf4.py compares their values with bitsandbytes'.
#include "tests/jobs/oracle.h"

static struct job *qlora_job(const char *name, const char *settings) {
    struct job *job = job_new(
        name,
        "{'task': 'ppo', 'dtype': 'bf16', 'rewards': [{'builtin': 'length'}],"
        " 'model': {'path': 'wide', 'init': 'random', 'quantize': 'nf4', 'lora': {'rank': 4}},"
        " 'critic': {'lora': {'rank': 4}}, 'algorithm': {'entropy_coef': 0.1},"
        " 'data': {'train': 'data/prompts.jsonl', 'shuffle': false, 'max_prompt_tokens': 96},"
        " 'generation': {'max_new_tokens': 5},"
        " 'training': {'steps': 2, 'batch_size': 4, 'learning_rate': 0.02},"
        " 'checkpoint': {'every': 1, 'keep': 'all'}, 'log': {'samples': 'all'}}");
    return job_set(job, "%s", settings);
}

static void make_model(void) {
    model_copy_with("models/qwen2", "wide", "{'hidden_size': 256, 'intermediate_size': 2048}");
}

TestSuite(quantized, .init = make_model);

Test(quantized, one_base_serves_policy_reference_and_critic_in_under_a_third_of_the_memory) {
    double plain = number_after(job_plan(qlora_job("plain", "model.quantize=none")), "\n  weights");
    double quantized = number_after(job_plan(qlora_job("quantized", "")), "\n  weights");
    cr_assert_leq(quantized, plain / 3 + 2, "%g and %g MiB, each rounded up to 2", quantized,
                  plain);
    cr_assert_lt(quantized, plain);
}

Test(quantized, is_on_policy_and_the_same_when_resumed_or_sharded) {
    struct job *whole = job_run(qlora_job("whole", ""));
    assert_on_policy(whole, 2);
    cr_assert_eq(number_at(job_line(whole, "metrics", 0), "kl"), 0);
    job_run(qlora_job("resumed", "training.steps=1"));
    job_run(qlora_job("resumed", ""));
    assert_same_weights("whole/final", "resumed/final");

    struct job *sharded = job_run(
        qlora_job("sharded", "ranks_per_node=3 sharding.stage=3 sharding.offload_parameters=true"));
    assert_on_policy(sharded, 2);
    assert_same_sample(job_line(whole, "samples", 0), job_line(sharded, "samples", 0));

    job_fails(qlora_job("fork", "resume_from=whole/checkpoints/step-1 model.quantize=none"), 2,
              "model.quantize was nf4");
}

Test(quantized, what_cannot_be_is_refused_by_name) {
    job_fails(qlora_job("trained", "model.lora.rank=0"), 2, "weights in NF4 are frozen");
    job_fails(qlora_job("narrow", "model.path=models/qwen2"), 2,
              "has 32 inputs, and NF4 needs a multiple of 64");
}
