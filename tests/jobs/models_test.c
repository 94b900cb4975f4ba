// Models keep their meaning through LoRA, half precision, saving and foreign vocabularies.
#include <math.h>
#include <stdio.h>

#include "common/base/file.h"
#include "tests/jobs/oracle.h"

static json_t *read_json(const char *relative) {
    struct error error;
    json_t *value = kept_json(file_read_json(scratch_path(relative), SIZE_MAX, 0, &error));
    assert_ok(value);
    return value;
}

static struct job *score_job(const char *name, const char *model) {
    return job_run(job_new(name,
                           "{'task': 'score', 'model': %s,"
                           " 'data': {'train': 'data/answers.jsonl', 'limit': 1}}",
                           model));
}

static double largest_logprob_gap(const struct job *one, const struct job *other) {
    const json_t *ours = json_object_get(job_line(one, "samples", 0), "logprobs");
    const json_t *theirs = json_object_get(job_line(other, "samples", 0), "logprobs");
    cr_assert(json_array_size(ours) > 0 && json_array_size(ours) == json_array_size(theirs));
    double gap = 0;
    for (size_t i = 0; i < json_array_size(ours); i++)
        gap = fmax(gap, fabs(json_number_value(json_array_get(ours, i)) -
                             json_number_value(json_array_get(theirs, i))));
    return gap;
}

static void merged_and_unmerged_lora_agree(const char *lora) {
    job_run(job_new("sft",
                    "{'task': 'sft', 'model': {'path': 'models/llama', 'lora': %s},"
                    " 'data': {'train': 'data/answers.jsonl'},"
                    " 'training': {'steps': 3, 'batch_size': 4, 'learning_rate': 0.01}}",
                    lora));
    struct job *merged = score_job("merged", "'sft/final'");
    struct job *apart =
        score_job("apart", "{'path': 'models/llama', 'adapter': 'sft/final-adapter'}");
    cr_assert_leq(largest_logprob_gap(merged, apart), ROUNDING);
    cr_assert_gt(largest_logprob_gap(merged, score_job("base", "'models/llama'")), 0.05);
}
TEST_WITH(merged_and_unmerged_lora_agree, on_all_linears, "{'rank': 8, 'alpha': 16}")
TEST_WITH(merged_and_unmerged_lora_agree, on_grouped_values, "{'rank': 8, 'targets': ['v_proj']}")

// Merging the trained adapter into the original base must give the very same weights.
Test(lora, a_thousand_cycles_in_bf16_leave_the_base_as_it_was) {
    struct job *job = job_run(job_new(
        "rl", "{'task': 'grpo', 'dtype': 'bf16', 'sharding': {'stage': 3},"
              " 'model': {'path': 'models/qwen2', 'lora': {'rank': 8, 'targets': ['v_proj']}},"
              " 'rewards': [{'builtin': 'regex', 'pattern': '[a-z]'}],"
              " 'data': {'train': 'data/pretrain.jsonl', 'columns': {'prompt': 'text'}},"
              " 'generation': {'max_new_tokens': 2, 'samples_per_prompt': 2},"
              " 'training': {'steps': 1000, 'batch_size': 1, 'learning_rate': 1e-3}}"));
    assert_on_policy(job, 1000);
    job_run(job_new("merged",
                    "{'task': 'export', 'dtype': 'bf16',"
                    " 'model': {'path': 'models/qwen2', 'adapter': 'rl/final-adapter'}}"));
    assert_same_weights("merged/final", "rl/final");
    struct tensors start = tensors_read("models/qwen2"), end = tensors_read("rl/final");
    for (const struct tensor *each = start.items; each < start.items + start.count; each++) {
        bool adapted = strstr(each->name, "v_proj.weight");
        cr_assert(tensors_same(each, tensor_named(end, each->name)) != adapted, "%s", each->name);
    }
}

static struct job *reward_job(const char *name, const char *model) {
    return job_new(name,
                   "{'task': 'reward', 'model': %s,"
                   " 'data': {'train': 'data/pairs.jsonl', 'eval': 'data/pairs.jsonl'},"
                   " 'training': {'steps': 4, 'batch_size': 4, 'learning_rate': 0.01}}",
                   model);
}

Test(lora, a_reward_model_trained_at_stage_3_scores_the_same_when_loaded) {
    struct job *first = reward_job("first", "{'path': 'models/llama', 'lora': {'rank': 8}}");
    job_run(job_set(first, "ranks_per_node=2 sharding.stage=3"));
    struct job *second = job_run(reward_job("second", "'first/final'"));
    double untrained = number_at(job_line(first, "eval", 0), "loss");
    double trained = number_at(job_line(first, "eval", -1), "loss");
    cr_assert_lt(trained, untrained - 0.01);
    cr_assert_float_eq(number_at(job_line(second, "eval", 0), "loss"), trained, ROUNDING);
}

Test(models, a_reward_model_without_a_head_is_refused) {
    struct job *job = oracle_job("score-llama", "score");
    job_fails(job_set(job, "rewards=[{'model':'models/llama'}]"), 2, "head");
}

Test(models, the_saved_config_counts_embedding_rows_and_not_tokens) {
    job_run(oracle_job("sft-opt", "sft"));
    const json_t *vocabulary =
        json_object_get(json_object_get(read_json("sft/final/tokenizer.json"), "model"), "vocab");
    int64_t rows =
        tensor_named(tensors_read("sft/final"), "model.decoder.embed_tokens.weight")->rows;
    cr_assert_gt(rows, (int64_t)json_object_size(vocabulary) + 1);
    cr_assert_eq(number_at(read_json("sft/final/config.json"), "vocab_size"), rows);
    cr_assert_eq(number_at(read_json("models/opt/config.json"), "vocab_size"), rows);
}

// Copies a model, with the ids of "a" and "e" exchanged in its tokenizer.
static void copy_with_other_vocabulary(const char *from, const char *to) {
    model_copy(from, to);
    const char *relative = formatted("%s/tokenizer.json", to);
    json_t *tokenizer = read_json(relative);
    json_t *ids = json_object_get(json_object_get(tokenizer, "model"), "vocab");
    json_t *first = json_incref(json_object_get(ids, "a"));
    json_object_set(ids, "a", json_object_get(ids, "e"));
    json_object_set_new(ids, "e", first);
    cr_assert(json_dump_file(tokenizer, scratch_path(relative), 0) == 0);
}

Test(models, a_reward_model_with_another_vocabulary_encodes_the_text_anew) {
    copy_with_other_vocabulary("models/gpt2-reward", "foreign");
    copy_with_other_vocabulary("models/gpt2", "its-own-policy");
    const char *foreign = "rewards=[{'model':'foreign'}]";
    struct job *native = job_run(oracle_job("score-gpt2", "native"));
    struct job *mixed = job_run(job_set(oracle_job("score-gpt2", "mixed"), "%s", foreign));
    struct job *matched = oracle_job("score-gpt2", "matched");
    job_run(job_set(matched, "%s model.path=its-own-policy", foreign));
    double reward = number_at(job_line(mixed, "samples", 0), "reward");
    cr_assert(reward == number_at(job_line(matched, "samples", 0), "reward"));
    cr_assert(reward != number_at(job_line(native, "samples", 0), "reward"));
}

Test(models, a_critic_with_another_vocabulary_is_refused) {
    copy_with_other_vocabulary("models/gpt2-reward", "foreign");
    job_fails(job_set(oracle_job("ppo-gpt2", "ppo"), "critic.path=foreign"), 2, "critic");
}

Test(models, another_end_token_does_not_make_another_vocabulary) {
    job_run(job_set(oracle_job("sft-gpt2", "sft"), "model.eos_token='.' training.learning_rate=1"));
    struct job *job = oracle_job("ppo-gpt2", "ppo");
    assert_on_policy(job_run(job_set(job, "model.path=sft/final reference=models/gpt2")), 1);
}

// Copies a model, with the files of a folder of tests/fixtures/weights in place of its weights.
static void copy_with_pickles(const char *from, const char *to, const char *pickles) {
    model_copy(from, to);
    cr_assert(unlink(scratch_path(formatted("%s/model.safetensors", to))) == 0);
    cr_assert(symlink(source_path("tests/fixtures/weights"), scratch_path("weights")) == 0);
    model_copy(formatted("weights/%s", pickles), to);
}

static void a_pickled_model_trains_alike(const char *architecture, const char *pickles) {
    const char *stored = formatted("sft-%s", architecture);
    copy_with_pickles(formatted("models/%s", architecture), "pickled", pickles);
    struct job *job = oracle_job(stored, "sft");
    job_run(job_set(job, "model.path=pickled ranks_per_node=2 sharding.stage=3"));
    assert_matches_oracle(job, stored);
}
TEST_WITH(a_pickled_model_trains_alike, from_an_archive, "opt-350m", "zip")
TEST_WITH(a_pickled_model_trains_alike, from_the_legacy_format, "gpt2", "legacy")
TEST_WITH(a_pickled_model_trains_alike, from_shards, "bloom", "zip-shards")

// Such a checkpoint keeps the config.json of the language model that it was made from.
Test(models, a_deepspeed_chat_checkpoint_serves_as_reward_model_and_critic) {
    copy_with_pickles("models/opt-350m", "step2", "deepspeed-chat");
    struct job *job = oracle_job("ppo-opt-350m", "ppo");
    job_run(job_set(job, "rewards=[{'model':'step2'}] critic.path=step2"));
    assert_matches_oracle(job, "ppo-opt-350m");
}

static void copy_scaled(const char *from, const char *to, const char *name, float factor) {
    model_copy(from, to);
    struct tensors tensors = tensors_read(to);
    struct tensor *tensor = tensor_named(tensors, name);
    for (int64_t i = 0; i < tensor->count; i++)
        tensor->values[i] *= factor;
    tensors_rewrite(to, tensors);
}

static struct job *overflowing_job(const char *name, const char *dtype, int steps) {
    return job_new(name,
                   "{'task': 'sft', 'model': 'huge', 'dtype': '%s', 'ranks_per_node': 2,"
                   " 'data': {'train': 'data/answers.jsonl'},"
                   " 'training': {'steps': %d, 'batch_size': 2, 'learning_rate': 0.01,"
                   "              'weight_decay': 0.1}}",
                   dtype, steps);
}

Test(fp16, overflowing_steps_change_nothing_and_the_last_suggests_bf16) {
    copy_scaled("models/opt", "huge", "model.decoder.layers.0.fc2.weight", 0x1p16F);
    job_run(job_new("start", "{'task': 'export', 'model': 'huge', 'dtype': 'fp16'}"));
    job_run(overflowing_job("skipped", "fp16", 3));
    assert_same_weights("start/final", "skipped/final");
    job_fails(overflowing_job("hopeless", "fp16", 100), 1, "bf16");
    struct job *wide = job_run(overflowing_job("wide", "bf16", 1));
    cr_assert_gt(number_at(job_line(wide, "metrics", 0), "grad_norm"), 0);
}

// One of the two signs of the head puts the pair the wrong way round, by far more than 100.
Test(fp16, a_hugely_negative_reward_margin_has_a_finite_loss) {
    double worst = 0;
    for (int sign = -1; sign <= 1; sign += 2) {
        const char *model = formatted("model%d", sign);
        copy_scaled("models/opt-reward", model, "score.weight", 1024.0F * (float)sign);
        struct job *job = job_set(oracle_job("reward-opt", formatted("reward%d", sign)),
                                  "model.path=%s dtype=fp16 training.batch_size=1", model);
        job_run(job_set(job, "training.learning_rate=1"));
        worst = fmax(worst, number_at(job_line(job, "metrics", 0), "loss"));
    }
    cr_assert(worst > 100 && isfinite(worst), "the loss is %g", worst);
}

Test(memory, the_longest_row_may_come_last_with_a_huge_vocabulary) {
    model_copy("models/qwen3", "wide");
    json_t *config = read_json("wide/config.json");
    json_object_set_new(config, "vocab_size", json_integer(250000));
    cr_assert(json_dump_file(config, scratch_path("wide/config.json"), 0) == 0);
    scratch_file("rows.jsonl", formatted("{\"text\": \"short\"}\n{\"text\": \"%0255d\"}\n", 0));
    struct job *job = job_run(
        job_new("sft", "{'task': 'sft', 'model': {'path': 'wide', 'init': 'random'},"
                       " 'data': {'train': 'rows.jsonl', 'shuffle': false}, 'memory_gb': 0.5,"
                       " 'training': {'batch_size': 1}, 'checkpoint': {'every': 0}}"));
    cr_assert_eq(json_array_size(job_lines(job, "metrics")), 2);
    cr_assert_geq(number_at(job_line(job, "metrics", 1), "tokens"), 255);
    cr_assert_float_eq(number_at(job_line(job, "metrics", 1), "loss"), log(250000), 0.5);
}

Test(models, weights_with_nan_end_the_job) {
    copy_scaled("models/opt", "broken", "model.decoder.layers.0.fc2.weight", NAN);
    const char *tasks[] = {"sft", "generate", "score"};
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        struct job *job =
            job_new(tasks[i],
                    "{'task': '%s', 'model': 'broken',"
                    " 'data': {'train': 'data/answers.jsonl'}, 'generation': {'max_new_tokens': 2},"
                    " 'training': {'steps': 20, 'batch_size': 1}}",
                    tasks[i]);
        job_fails(job, 1, "NaN");
        cr_assert(access(job_path(job, "final"), F_OK) != 0);
    }
}

Test(lora, a_reward_model_keeps_its_head_when_exported) {
    job_run(job_new("judge",
                    "{'task': 'reward', 'model': {'path': 'models/gpt2', 'lora': {'rank': 2}},"
                    " 'data': {'train': 'data/pairs.jsonl'}, 'training': {'learning_rate': 0.1}}"));
    job_run(job_new(
        "merged",
        "{'task': 'export', 'model': {'path': 'models/gpt2', 'adapter': 'judge/final-adapter'}}"));
    job_run(job_new("copy", "{'task': 'export', 'model': 'judge/final'}"));
    assert_same_weights("judge/final", "merged/final");
    assert_same_weights("judge/final", "copy/final");
}

Test(lora, a_loaded_adapter_trains_at_the_rate_of_a_new_one) {
    const char *format = "{'task': 'sft', 'data': {'train': 'data/texts.jsonl'}}";
    struct job *first = job_run(
        job_set(job_new("first", "%s", format), "model={'path':'models/gpt2','lora':{'rank':2}}"));
    struct job *second =
        job_run(job_set(job_new("second", "%s", format),
                        "model={'path':'models/gpt2','adapter':'first/final-adapter'}"));
    cr_assert_eq(number_at(job_line(second, "metrics", 0), "learning_rate"),
                 number_at(job_line(first, "metrics", 0), "learning_rate"));
}

Test(models, a_critic_without_a_path_can_start_from_random_weights) {
    const char *inits[] = {"pretrained", "random"};
    double losses[2];
    for (size_t i = 0; i < COUNT_OF(inits); i++) {
        struct job *job =
            job_run(job_new(inits[i],
                            "{'task': 'ppo', 'model': 'models/gpt2', 'critic': {'init': '%s'},"
                            " 'rewards': [{'model': 'models/gpt2-reward'}], 'data': {'train': "
                            "'data/prompts.jsonl'},"
                            " 'generation': {'max_new_tokens': 2}}",
                            inits[i]));
        losses[i] = number_at(job_line(job, "metrics", 0), "value_loss");
    }
    cr_assert_neq(losses[0], losses[1]);
}

Test(models, an_output_folder_given_as_a_model_points_to_its_final) {
    job_run(job_new("first", "{'task': 'export', 'model': 'models/gpt2'}"));
    job_fails(job_new("second", "{'task': 'export', 'model': 'first'}"), 2,
              "the folder final in it");
}

static struct job *lora_job(const char *name, const char *model) {
    scratch_file("chats.jsonl", "{\"messages\": [{\"role\": \"user\", \"content\": \"Q\"},"
                                " {\"role\": \"assistant\", \"content\": \"A\"}]}\n");
    scratch_file("own.jinja", "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}"
                              "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}");
    return job_new(name,
                   "{'task': 'sft', 'model': %s, 'data': {'train': 'chats.jsonl'},"
                   " 'training': {'steps': 1, 'learning_rate': 0.1}}",
                   model);
}

#define WITH_OWN_TEMPLATE \
    "{'path': 'models/llama', 'lora': {'rank': 2}, 'chat_template': 'own.jinja'}"

Test(lora, a_preview_has_the_adapters_own_template) {
    job_run(lora_job("sft", WITH_OWN_TEMPLATE));
    struct job *job = lora_job("next", "{'path': 'models/llama', 'adapter': 'sft/final-adapter'}");
    const char *text = job_stdout(job_run(job_argument(job, "--preview")));
    cr_assert(strstr(text, "[user]Q<|end|>[assistant]⟦A<|end|>⟧"), "%s", text);
}

Test(lora, an_adapter_in_the_models_folder_is_applied_or_named) {
    job_run(lora_job("sft", WITH_OWN_TEMPLATE));
    model_copy("models/llama", "both");
    static const char *const files[] = {"adapter_config.json", "adapter_model.safetensors"};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        cr_assert(rename(scratch_path(formatted("sft/final-adapter/%s", files[i])),
                         scratch_path(formatted("both/%s", files[i]))) == 0);
    const char *warning = "warning: model: the folder also holds an adapter";
    struct job *base = score_job("base", "'models/llama'"), *left_out = score_job("left", "'both'");
    cr_assert(strstr(job_stderr(left_out), warning), "%s", job_stderr(left_out));
    cr_assert_eq(largest_logprob_gap(left_out, base), 0);
    struct job *applied = score_job("applied", "{'path': 'both', 'adapter': 'both'}");
    cr_assert(!strstr(job_stderr(applied), "warning"), "%s", job_stderr(applied));
    cr_assert_gt(largest_logprob_gap(applied, base), 0.05);
}
