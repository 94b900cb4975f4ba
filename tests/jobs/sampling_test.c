// Samples come from the right weights, end where they should, and ignore their neighbours.
#include "tests/jobs/oracle.h"

static size_t completion_tokens(const json_t *sample) {
    return json_array_size(json_object_get(sample, "completion_ids"));
}

// Greedy PPO on all `rows` of a file in every step.
static struct job *greedy_ppo(const char *name, const char *model, const char *file, int rows) {
    return job_new(name,
                   "{'task': 'ppo', 'model': '%s', 'rewards': [{'model': 'models/gpt2-reward'}],"
                   " 'data': {'train': '%s', 'limit': %d, 'shuffle': false,"
                   "          'max_prompt_tokens': 96},"
                   " 'generation': {'max_new_tokens': 8, 'temperature': 0},"
                   " 'training': {'steps': 1, 'batch_size': %d}, 'log': {'samples': 'all'}}",
                   model, file, rows, rows);
}

Test(sampling, samples_come_from_the_newest_weights) {
    const char *leap = "training.learning_rate=0.1 sharding.stage=3 ranks_per_node=2";
    job_run(job_set(greedy_ppo("one", "models/gpt2", "data/prompts.jsonl", 2), "%s", leap));
    struct job *fresh = job_run(greedy_ppo("fresh", "one/final", "data/prompts.jsonl", 2));
    struct job *two = greedy_ppo("two", "models/gpt2", "data/prompts.jsonl", 2);
    job_run(job_set(two, "%s training.steps=2", leap));
    for (int row = 0; row < 2; row++) {
        json_t *before = job_line(two, "samples", row), *after = job_line(two, "samples", 2 + row);
        cr_assert(number_at(before, "version") == 0 && number_at(after, "version") == 1);
        cr_assert(
            !json_equal(json_object_get(before, "logprobs"), json_object_get(after, "logprobs")));
        assert_same_sample(job_line(fresh, "samples", row), after);
    }
}

// Without whitening, an advantage is the reward less the critic's value.
Test(sampling, a_longer_neighbour_changes_no_logprob_value_or_reward) {
    scratch_file("two.jsonl", formatted("{\"prompt\": \"Hi:\"}\n{\"prompt\": \"Hi:%050d\"}\n", 0));
    const json_t *samples[2];
    for (int rows = 1; rows <= 2; rows++) {
        struct job *job = greedy_ppo(formatted("rows%d", rows), "models/gpt2", "two.jsonl", rows);
        samples[rows - 1] = job_line(job_run(job_set(job, "algorithm.whiten=false")), "samples", 0);
    }
    assert_same_sample(samples[0], samples[1]);
    cr_assert(json_equal(json_object_get(samples[0], "advantage"),
                         json_object_get(samples[1], "advantage")));
}

Test(sampling, at_any_temperature_kl_is_0_and_the_ratio_1_before_an_update) {
    struct job *job =
        job_run(job_set(oracle_job("ppo-llama", "ppo"), "generation.temperature=0.6"));
    assert_on_policy(job, 1);
    cr_assert(number_at(job_line(job, "metrics", 0), "kl") == 0);
    cr_assert(number_at(job_line(job, "metrics", 0), "clip_fraction") == 0);
}

static void the_reference_is_the_starting_policy(const char *model) {
    struct job *job = job_set(oracle_job("ppo-llama", "ppo"), "model=%s", model);
    assert_on_policy(job_run(job_set(job, "ranks_per_node=2 sharding.stage=3")), 1);
    cr_assert(number_at(job_line(job, "metrics", 0), "kl") == 0);
}
TEST_WITH(the_reference_is_the_starting_policy, with_random_weights,
          "{'path':'models/llama','init':'random'}")
TEST_WITH(the_reference_is_the_starting_policy, with_a_trained_adapter,
          "{'path':'models/llama','adapter':'data/adapters/llama'}")

// Overfits two answers of 2 and 5 tokens, the end token included, into "taught/final". The end
// token is also the model's pad token, which must not keep it from being trained.
static void teach_two_answers(void) {
    model_copy("models/gpt2", "padded");
    const char *path = scratch_path("padded/config.json");
    json_t *config = kept_json(json_load_file(path, 0, NULL));
    json_object_set(config, "pad_token_id", json_object_get(config, "eos_token_id"));
    cr_assert(json_dump_file(config, path, 0) == 0);
    scratch_file("two.jsonl", "{\"prompt\": \"Two:\", \"completion\": \"1\"}\n"
                              "{\"prompt\": \"Five?\", \"completion\": \"2345\"}\n");
    job_run(job_new("taught", "{'task': 'sft', 'model': 'padded', 'data': {'train': 'two.jsonl'},"
                              " 'training': {'steps': 60, 'batch_size': 2,"
                              "              'learning_rate': 0.01}}"));
}

Test(sampling, a_model_learns_to_stop_and_ranks_that_stop_apart_both_finish) {
    teach_two_answers();
    struct job *job = greedy_ppo("ppo", "taught/final", "two.jsonl", 2);
    assert_on_policy(job_run(job_set(job, "ranks_per_node=2 sharding.stage=3")), 1);
    static const char *const answers[] = {"1", "2345"};
    for (int row = 0; row < 2; row++) {
        const json_t *sample = job_line(job, "samples", row);
        cr_assert_str_eq(text_at(sample, "completion"), answers[row]);
        cr_assert_str_eq(text_at(sample, "finish"), "stop");
        cr_assert_eq(completion_tokens(sample), strlen(answers[row]) + 1);
    }
}

// With "1" as its end token, the taught model ends at once on the first row only.
static void ending_at_once_makes_a_finite_step(int rows, int ranks) {
    teach_two_answers();
    struct job *job = greedy_ppo("ppo", "taught/final", "two.jsonl", rows);
    job_set(job, "model={'path':'taught/final','eos_token':'1'} generation.samples_per_prompt=%d",
            ranks / rows);
    assert_on_policy(job_run(job_set(job, "ranks_per_node=%d sharding.stage=3", ranks)), 1);
    cr_assert_eq(completion_tokens(job_line(job, "samples", 0)), 1);
    cr_assert_eq(completion_tokens(job_line(job, "samples", -1)) == 1, rows == 1);
    cr_assert(number_at(job_line(job, "metrics", 0), "grad_norm") >= 0);
}
TEST_WITH(ending_at_once_makes_a_finite_step, with_one_token_in_all, 1, 1)
TEST_WITH(ending_at_once_makes_a_finite_step, on_one_rank_of_two, 2, 2)
TEST_WITH(ending_at_once_makes_a_finite_step, on_every_rank, 1, 2)

// The tokens are " the", and then single bytes.
Test(sampling, a_sample_ends_at_the_token_that_completes_a_stop_string) {
    static const char *const cases[][2] = {
        {"'th'", " the"},
        {"'e c'", " the c"},
        {"'é'", " the café"},
        {"'é → 東'", " the café → 東"},
        {"'京', '→'", " the café →"},
        {"'è', 'Q:', ': t', '京!?'", " the café → 東京!"}, // none is within the completion
    };
    scratch_file("one.jsonl", "{\"prompt\": \"Q:\", \"completion\": \" the café → 東京!\"}\n");
    job_run(job_new("taught", "{'task': 'sft', 'model': 'models/gpt2',"
                              " 'data': {'train': 'one.jsonl'},"
                              " 'training': {'steps': 80, 'learning_rate': 0.01}}"));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct job *job = job_run(job_new(formatted("stop%zu", i),
                                          "{'task': 'generate', 'model': 'taught/final',"
                                          " 'data': {'train': 'one.jsonl'},"
                                          " 'generation': {'temperature': 0, 'stop': [%s]}}",
                                          cases[i][0]));
        const json_t *sample = job_line(job, "samples", 0);
        cr_expect_str_eq(text_at(sample, "completion"), cases[i][1]);
        cr_expect_str_eq(text_at(sample, "finish"), "stop");
        cr_expect_eq(json_array_size(json_object_get(sample, "logprobs")),
                     completion_tokens(sample));
    }
}

static struct job *long_generation(const char *name) {
    return job_new(name, "{'task': 'generate', 'model': 'models/gpt2',"
                         " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96},"
                         " 'generation': {'max_new_tokens': 140, 'samples_per_prompt': 5,"
                         "                'ignore_eos': true}}");
}

Test(sampling, a_cache_too_small_for_the_batch_gives_the_same_samples) {
    struct job *ample = long_generation("ample"), *small = long_generation("small");
    job_set(small, "memory_gb=%.9f", (number_after(job_plan(ample), "device total") - 5) / 1024);
    const char *plan = job_plan(small);
    cr_assert(strstr(plan, " 40 sequences decoded at once"), "%s", plan);
    cr_assert_lt(number_after(plan, "in a cache of"), 40 * 140, "%s", plan);
    assert_same_samples(job_run(ample), job_run(small));
}

Test(sampling, the_last_position_is_usable_and_one_more_is_refused) {
    scratch_file("long.jsonl", formatted("{\"prompt\": \"%0250d\"}\n", 0));
    const char *limits = "data.max_prompt_tokens=250 generation.ignore_eos=true "
                         "rewards=[{'builtin':'length','target':3}] generation.max_new_tokens";
    struct job *fits = job_set(greedy_ppo("fits", "models/gpt2", "long.jsonl", 1), "%s=6", limits);
    assert_on_policy(job_run(fits), 1);
    cr_assert_eq(completion_tokens(job_line(fits, "samples", 0)), 6);
    job_fails(job_set(greedy_ppo("over", "models/gpt2", "long.jsonl", 1), "%s=7", limits), 2,
              "256");
}

// Rewards every sample by its length, but answers `nothing` to the prompt of the fourth row.
static void a_sample_without_a_reward_is_left_out(const char *nothing) {
    scratch_file("judge.sh", formatted("while read -r line; do case $line in\n"
                                       "*Skip*) echo %s ;;\n"
                                       "*) echo $((${#line} %% 7)) ;;\n"
                                       "esac; done\n",
                                       nothing));
    scratch_file("rows.jsonl", "{\"prompt\": \"A:\"}\n{\"prompt\": \"Bb:\"}\n"
                               "{\"prompt\": \"Ccc:\"}\n{\"prompt\": \"Skip:\"}\n");
    struct job *job;
    for (int rows = 3; rows <= 4; rows++) {
        job = greedy_ppo(formatted("rows%d", rows), "models/gpt2", "rows.jsonl", rows);
        job_run(job_set(job, "task=reinforce++ rewards=[{'command':['sh','judge.sh']}] %s",
                        EXPOSE_GRADIENT));
    }
    assert_same_change("models/gpt2", "rows3/final", "rows4/final");
    cr_assert(json_is_null(json_object_get(job_line(job, "samples", 3), "reward")));
    cr_assert(number_at(job_line(job, "metrics", 0), "unrewarded") == 1);
}
TEST_WITH(a_sample_without_a_reward_is_left_out, when_it_is_null, "null")
TEST_WITH(a_sample_without_a_reward_is_left_out, when_it_is_nan, "NaN")
