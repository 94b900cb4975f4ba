// Models with recurrent layers: what their states add to sampling, and their other shapes.
#include "tests/jobs/oracle.h"

static struct job *grouped_job(const char *name, const char *model) {
    return job_new(name,
                   "{'task': 'grpo', 'model': {'path': '%s'},"
                   " 'rewards': [{'builtin': 'regex', 'pattern': '[a-m]$'}],"
                   " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96,"
                   "          'shuffle': false},"
                   " 'generation': {'max_new_tokens': 140, 'samples_per_prompt': 5,"
                   "                'ignore_eos': true},"
                   " 'training': {'steps': 1, 'batch_size': 3}, 'log': {'samples': 'all'}}",
                   model);
}

static struct job *generation(const char *name) {
    return job_new(name, "{'task': 'generate', 'model': 'models/qwen3_5_text',"
                         " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96},"
                         " 'generation': {'max_new_tokens': 140, 'samples_per_prompt': 5,"
                         "                'ignore_eos': true}}");
}

Test(recurrent, too_few_states_for_the_batch_give_the_same_samples) {
    struct job *ample = generation("ample"), *small = generation("small");
    job_set(small, "memory_gb=%.9f", (number_after(job_plan(ample), "device total") - 7) / 1024);
    const char *plan = job_plan(small);
    cr_assert_lt(number_after(plan, "slots for recurrent states:"), 60, "%s", plan);
    assert_same_samples(job_run(ample), job_run(small));
}

// The smaller micro-batch holds one sample, and the larger all of them, with their prompts once.
Test(recurrent, a_shared_prefix_gives_the_gradient_of_separate_samples) {
    static const int tokens[] = {240, 4096};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        struct job *job = grouped_job(formatted("job%zu", i), "models/qwen3_5_text");
        job_set(job, "training.micro_batch_tokens=%d %s", tokens[i], EXPOSE_GRADIENT);
        assert_on_policy(job_run(job), 1);
    }
    assert_same_change("models/qwen3_5_text", "job0/final", "job1/final");
}

Test(recurrent, a_model_needs_no_layer_of_attention) {
    model_copy_with("models/qwen3_5_text", "linear", "{'layer_types': ['linear_attention']}");
    assert_on_policy(job_run(job_set(grouped_job("job", "linear"), "model.init=random")), 1);
}
