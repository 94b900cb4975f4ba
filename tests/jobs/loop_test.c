// What the RL loop does from step to step: it adapts its KL penalty, replaces flat groups, and
// evaluates.
#include <math.h>

#include "tests/jobs/oracle.h"

// Returns the first step's KL.
static double assert_kl_coef_adapts(const char *name, double target, double expected_error) {
    struct job *job =
        job_set(oracle_job("rloo", name), "training.steps=3 training.learning_rate=1");
    job_run(job_set(job, "algorithm.kl_coef=1 algorithm.kl_target=%.9g", target));
    double coefficient = 1;
    for (int step = 0; step < 3; step++) {
        const json_t *line = job_line(job, "metrics", step);
        double error = fmin(fmax(number_at(line, "kl") / target - 1, -0.2), 0.2);
        cr_assert_float_eq(number_at(line, "kl_coef"), coefficient, 1e-6);
        if (step == 0)
            cr_assert_float_eq(error, expected_error, 1e-5);
        coefficient *= 1 + error * 12 / 10000; // 4 prompts, 3 samples of each
    }
    return number_at(job_line(job, "metrics", 0), "kl");
}

Test(loop, the_kl_coefficient_moves_towards_its_target) {
    double kl = assert_kl_coef_adapts("above", 1e-3, 0.2);
    assert_kl_coef_adapts("below", 1e3, -0.2);
    assert_kl_coef_adapts("near", kl / 1.1, 0.1);
}

// The reward is 1 where the prompt has "Flat", and elsewhere differs with every completion.
static struct job *dapo_on(const char *const *prompts, size_t count) {
    struct buffer rows = {0};
    for (size_t i = 0; i < count; i++)
        buffer_printf(&rows, "{\"prompt\": \"%s:\"}\n", prompts[i]);
    scratch_file("rows.jsonl", kept(rows.data));
    scratch_file("judge.sh", "while read -r line; do echo >>calls; case $line in\n"
                             "*Flat*) echo 1 ;;\n"
                             "*) printf %s \"$line\" | cksum | cut -c1-4 ;;\n"
                             "esac; done\n");
    return job_new("dapo", "{'task': 'dapo', 'model': 'models/gpt2',"
                           " 'rewards': [{'command': ['sh', 'judge.sh']}],"
                           " 'data': {'train': 'rows.jsonl', 'shuffle': false},"
                           " 'generation': {'max_new_tokens': 4, 'samples_per_prompt': 2},"
                           " 'training': {'steps': 2, 'batch_size': 3, 'minibatches': 1},"
                           " 'algorithm': {'kl_coef': 0.1}, 'log': {'samples': 'all'}}");
}

Test(loop, flat_groups_are_replaced_by_the_next_prompts) {
    const char *prompts[] = {"A", "Flat", "B", "Flat", "Flat", "C", "D", "E", "F"};
    const int trained[] = {0, 2, 5, 6, 7, 8};
    struct job *job = job_run(dapo_on(prompts, COUNT_OF(prompts)));
    assert_on_policy(job, 2);
    cr_assert_eq(json_array_size(job_lines(job, "samples")), 2 * COUNT_OF(trained));
    for (int i = 0; i < 2 * (int)COUNT_OF(trained); i++) {
        const json_t *sample = job_line(job, "samples", i);
        cr_assert_eq((int)number_at(sample, "row"), trained[i / 2]);
        cr_assert_float_eq(fabs(number_at(sample, "advantage")), sqrt(0.5), 1e-3);
    }
    cr_assert_eq(number_at(job_line(job, "metrics", 0), "flat_fraction"), 0.5);
    cr_assert_eq(number_at(job_line(job, "metrics", 1), "flat_fraction"), 0);
}

Test(loop, a_row_that_comes_twice_in_a_step_is_sampled_afresh) {
    const char *prompts[] = {"A", "Flat"};
    struct job *job = job_run(job_set(dapo_on(prompts, 2), "training.steps=1"));
    const json_t *first = job_line(job, "samples", 0), *again = job_line(job, "samples", 2);
    cr_assert(number_at(first, "row") == 0 && number_at(again, "row") == 0);
    cr_assert(!json_equal(json_object_get(first, "completion_ids"),
                          json_object_get(again, "completion_ids")));
}

Test(loop, the_tenth_round_of_flat_groups_is_kept) {
    const char *prompts[] = {"Flat", "Flat", "Flat"};
    struct job *job = job_run(job_set(dapo_on(prompts, 3), "training.steps=1"));
    assert_on_policy(job, 1);
    cr_assert_eq(strlen(file_text(scratch_path("calls"))), 60);
    cr_assert_eq(number_at(job_line(job, "metrics", 0), "grad_norm"), 0);
}

static struct job *grpo_for_letters(const char *name) {
    return job_new(name, "{'task': 'grpo', 'model': 'models/gpt2',"
                         " 'rewards': [{'builtin': 'regex', 'pattern': '[a-z]'}],"
                         " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96},"
                         " 'generation': {'max_new_tokens': 3, 'samples_per_prompt': 4},"
                         " 'training': {'steps': 5, 'batch_size': 4, 'learning_rate': 0.01},"
                         " 'log': {'samples': 'all'}}");
}

Test(loop, evaluation_comes_when_due_and_changes_nothing) {
    const int steps[] = {0, 2, 4, 5};
    struct job *job = job_set(grpo_for_letters("evaluated"),
                              "data.eval=data/prompts.jsonl eval.every=2 eval.pass_at=[1,8] "
                              "eval.generation={'samples_per_prompt':8,'max_new_tokens':2}");
    cr_assert_eq(json_array_size(job_lines(job_run(job), "eval")), COUNT_OF(steps));
    for (int i = 0; i < (int)COUNT_OF(steps); i++) {
        const json_t *line = job_line(job, "eval", i), *passes = json_object_get(line, "pass_at");
        cr_assert_eq(number_at(line, "step"), steps[i]);
        cr_assert_leq(number_at(line, "completion_tokens"), 2);
        cr_assert_float_eq(number_at(passes, "1"), number_at(line, "reward"), 1e-6);
        cr_assert_gt(number_at(passes, "8"), number_at(passes, "1"));
    }
    assert_same_samples(job_run(grpo_for_letters("plain")), job);
}

Test(loop, pass_at_k_is_the_share_of_all_k_subsets_that_hold_a_right_sample) {
    enum { ROWS = 12, GROUP = 6 };
    struct job *job = job_run(
        job_new("evaluate", "{'task': 'generate', 'model': 'models/gpt2',"
                            " 'rewards': [{'builtin': 'regex', 'pattern': '[a-z]'}],"
                            " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96},"
                            " 'generation': {'max_new_tokens': 2, 'samples_per_prompt': 6},"
                            " 'eval': {'pass_at': [1, 2, 3, 4, 5, 6]}}"));
    const json_t *samples = job_lines(job, "samples");
    double passed[GROUP + 1] = {0}, subsets[GROUP + 1] = {0};
    for (size_t row = 0; row < ROWS; row++) {
        unsigned right = 0;
        for (size_t i = 0; i < GROUP; i++)
            right |= (number_at(json_array_get(samples, row * GROUP + i), "reward") > 0) << i;
        for (unsigned subset = 0; subset < 1U << GROUP; subset++) {
            subsets[__builtin_popcount(subset)]++;
            passed[__builtin_popcount(subset)] += (subset & right) != 0;
        }
    }
    const json_t *passes = json_object_get(job_line(job, "eval", 0), "pass_at");
    cr_assert(passed[3] > 0 && passed[3] < subsets[3]);
    for (int k = 1; k <= GROUP; k++)
        cr_assert_float_eq(number_at(passes, formatted("%d", k)), passed[k] / subsets[k], 1e-6);
}
