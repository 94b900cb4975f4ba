// What a valid file loads as: defaults, presets, paths, settings and pipelines.
#include <unistd.h>

#include "common/base/file.h"
#include "tests/config/loading.h"

Test(values, defaults) {
    const struct config *config = load("{" SFT "}", NULL);
    cr_assert(config->device == CONFIG_DEVICE_AUTO && config->dtype == DTYPE_AUTO);
    cr_assert(config->sharding.stage == CONFIG_AUTO && config->memory_gb == CONFIG_AUTO);
    cr_assert(config->data.chat == SWITCH_AUTO && config->data.too_long == CONFIG_TOO_LONG_AUTO);
    cr_assert(config->data.limit == CONFIG_ALL && config->data.slice[1] == 1 &&
              config->data.shuffle);
    cr_assert(config->training.steps == CONFIG_AUTO && config->training.epochs == 1);
    cr_assert(config->training.batch_size == 32 && config->training.learning_rate == 2e-5);
    cr_assert(config->training.betas[1] == 0.95 && config->training.loss_scale.initial == 65536);
    cr_assert(config->checkpoint.every == CONFIG_AUTO && config->checkpoint.keep == 2);
    cr_assert(!config->name && !config->reference.path && !config->model.lora.rank);
}

Test(values, choices_match_their_enums) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        cr_assert_eq(load("{" SFT "}", SETTINGS(formatted("dtype=%s", dtype_name(dtype))))->dtype,
                     dtype);
    cr_assert_str_eq(task_name(TASK_EXPORT), "export");
    const struct config *config =
        load("{" GRPO "}", SETTINGS("device=cuda", "model.init=random", "data.too_long=truncate",
                                    "rewards.0={\"python\": \"m:f\", \"style\": \"verl\"}",
                                    "rewards.1.builtin=length"));
    cr_assert(config->device == CONFIG_DEVICE_CUDA && config->model.init == INIT_RANDOM);
    cr_assert_eq(config->data.too_long, CONFIG_TOO_LONG_TRUNCATE);
    cr_assert(config->rewards.items[0].style == STYLE_VERL &&
              config->rewards.items[1].builtin == BUILTIN_LENGTH);
}

Test(values, a_loss_has_defaults_between_the_tasks_and_the_users) {
    cr_assert_eq(load("{" GRPO "}", NULL)->algorithm.loss, CONFIG_LOSS_CLIP);
    cr_assert_eq(load("{" SFT "}", SETTINGS("task=dpo"))->algorithm.loss, CONFIG_LOSS_SIGMOID);
    const struct config_algorithm *algorithm =
        &load("{" GRPO "}", SETTINGS("task=dapo", "algorithm.loss=cispo"))->algorithm;
    cr_assert(algorithm->clip_low == 1 && algorithm->clip_high == 4 && !algorithm->dual_clip);
    algorithm =
        &load("{" GRPO ", 'algorithm': {'clip_low': 0.3, 'loss': 'dppo'}}", NULL)->algorithm;
    cr_assert(algorithm->clip_low == 0.3 && algorithm->clip_high == 0.15);
    cr_assert_eq(algorithm->dual_clip, 20);
}

Test(values, distillation_samples_in_groups_only_with_rewards) {
    const struct config *config = load("{" SFT "}", SETTINGS("task=distill", "teacher=a/b"));
    cr_assert(config->generation.samples_per_prompt == 1 && config->algorithm.teacher_coef == 1);
    config = load("{" GRPO "}", SETTINGS("task=distill", "teacher=a/b"));
    cr_assert_eq(config->generation.samples_per_prompt, 8);
}

Test(values, presets) {
    static const struct {
        const char *task;
        enum config_advantage advantage;
        enum config_average average;
        double clip_high, kl_coef;
        enum config_kl_in kl_in;
        int64_t samples, minibatches;
    } presets[] = {
        {"ppo", ADVANTAGE_GAE, AVERAGE_TOKEN, 0.2, 0.01, KL_IN_REWARD, 1, 1},
        {"grpo", ADVANTAGE_GROUP, AVERAGE_TOKEN, 0.2, 0, KL_IN_LOSS, 8, 1},
        {"dapo", ADVANTAGE_GROUP, AVERAGE_TOKEN, 0.28, 0, KL_IN_LOSS, 8, 4},
        {"dr_grpo", ADVANTAGE_GROUP_MEAN, AVERAGE_CONSTANT, 0.2, 0, KL_IN_LOSS, 8, 1},
        {"gspo", ADVANTAGE_GROUP, AVERAGE_SEQUENCE, 4e-4, 0, KL_IN_LOSS, 8, 4},
        {"rloo", ADVANTAGE_LEAVE_ONE_OUT, AVERAGE_SEQUENCE_SUM, 0.2, 0.05, KL_IN_REWARD, 8, 1},
        {"reinforce++", ADVANTAGE_RETURN, AVERAGE_TOKEN, 0.2, 0.01, KL_IN_REWARD, 1, 1},
    };
    for (size_t i = 0; i < COUNT_OF(presets); i++) {
        const struct config *config =
            load("{" GRPO "}", SETTINGS(formatted("task=%s", presets[i].task)));
        const struct config_algorithm *algorithm = &config->algorithm;
        cr_assert_eq(config->task, TASK_PPO + i);
        cr_assert(algorithm->advantage == presets[i].advantage &&
                  algorithm->average == presets[i].average);
        cr_assert(algorithm->clip_high == presets[i].clip_high &&
                  algorithm->kl_coef == presets[i].kl_coef);
        cr_assert_eq(algorithm->kl_in, presets[i].kl_in);
        cr_assert_eq(algorithm->ratio == RATIO_SEQUENCE, config->task == TASK_GSPO);
        cr_assert_eq(algorithm->drop_flat_groups, config->task == TASK_DAPO);
        cr_assert_eq(algorithm->reward_clip, config->task == TASK_PPO ? 10 : 0);
        cr_assert_eq(config->generation.samples_per_prompt, presets[i].samples);
        cr_assert_eq(config->training.minibatches, presets[i].minibatches);
    }
    cr_assert_eq(load("{" GRPO ", 'algorithm': {'clip_high': 0.5}}", NULL)->algorithm.clip_high,
                 0.5);
}

Test(values, defaults_that_follow_other_keys) {
    const struct config *config =
        load("{" GRPO ", 'generation': {'temperature': 0.7, 'top_k': 5, 'samples_per_prompt': 6},"
             " 'eval': {'generation': {'top_k': 9}, 'pass_at': [1, 4]}}",
             SETTINGS("model.lora.rank=16"));
    cr_assert(config->model.lora.alpha == 16 && config->training.learning_rate == 10 * 1e-6);
    cr_assert_str_eq(config->model.path, "owner/name");
    cr_assert_eq(config->critic.learning_rate, 1e-5);
    const struct config_generation *eval = &config->eval.generation;
    cr_assert(eval->temperature == 0.7 && eval->top_k == 9 && eval->samples_per_prompt == 4);
}

Test(values, as_people_type_them) {
    const struct config *config =
        load("\xef\xbb\xbf{\r\n'task': 'SFT', 'dtype': 'BF16', 'seed': null, " BASE ",\r\n"
             "'training': {'steps': 1e4, 'batch_size': 8.0, 'max_grad_norm': 2}, 'log': "
             "{'samples': 'all'}}\r\n",
             NULL);
    cr_assert(config->task == TASK_SFT && config->dtype == DTYPE_BF16 && config->seed == 0);
    cr_assert(config->training.steps == 10000 && config->training.batch_size == 8);
    cr_assert(config->training.max_grad_norm == 2 && config->log.samples == CONFIG_ALL);
}

Test(values, a_key_that_the_task_does_not_use_is_dropped_with_a_notice) {
    const struct config_jobs *jobs =
        load_jobs("{" SFT ", " RULE ", 'training': {'passes': 3}}", NULL);
    cr_assert(jobs->items->rewards.count == 0 && jobs->items->training.passes == 1);
    cr_assert(strstr(jobs->notices.data, "training.passes has no effect in the task sft\n"));
    cr_assert_null(load_jobs("{" SFT "}", NULL)->notices.data);
}

Test(values, paths) {
    struct error error;
    scratch_file("jobs/owner/name/config.json", "{}");
    scratch_file("jobs/chat.jinja", "\xef\xbb\xbf{{ messages }}");
    scratch_file("elsewhere/file", "");
    cr_assert_eq(setenv("HOME", "/home/user", 1), 0);
    cr_assert_eq(chdir(scratch_path("elsewhere")), 0);
    json_file("jobs/run.json",
              "{'task': 'dpo', 'output_dir': './../out/', 'reference': 'owner/other@v1',"
              " 'model': {'path': 'owner/name', 'chat_template': 'chat.jinja'},"
              " 'data': {'train': ['a/*.jsonl', '/b//c', '~/d', 'hf://datasets/o/n/f.csv']}}");
    const struct config_jobs *jobs =
        try_load_file("../jobs/run.json", SETTINGS("data.eval=held.jsonl"), &error);
    assert_ok(jobs);
    const struct config *config = jobs->items;
    cr_assert_str_eq(config->output_dir, resolved_path("out"));
    cr_assert_str_eq(config->model.path, resolved_path("jobs/owner/name"));
    cr_assert_str_eq(config->reference.path, "owner/other@v1");
    cr_assert_str_eq(config->model.chat_template, "{{ messages }}");
    cr_assert_str_eq(config->data.train.items[0], resolved_path("jobs/a/*.jsonl"));
    cr_assert_str_eq(config->data.train.items[1], "/b/c");
    cr_assert_str_eq(config->data.train.items[2], "/home/user/d");
    cr_assert_str_eq(config->data.train.items[3], "hf://datasets/o/n/f.csv");
    cr_assert_str_eq(config->data.eval.items[0], resolved_path("elsewhere/held.jsonl"));
}

Test(values, rewards) {
    const struct config *config = load(
        "{'task': 'ppo', " BASE ", 'rewards': [{'model': 'owner/judge', 'weight': -0.5},"
        " {'python': 'r.py:score'}, {'python': 'package.r:score'}, {'command': ['./judge', '']},"
        " {'url': 'http://localhost/r'}, {'builtin': 'regex', 'pattern': 'a+', 'name': "
        "'score_2'}]}",
        NULL);
    const struct config_reward *rewards = config->rewards.items;
    static const char *const names[] = {"model", "score", "score_3", "command", "url", "score_2"};
    cr_assert_eq(config->rewards.count, COUNT_OF(names));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        cr_assert_str_eq(rewards[i].name, names[i]);
    cr_assert(rewards[0].form == FORM_MODEL && rewards[0].weight == -0.5 && rewards[1].weight == 1);
    cr_assert_str_eq(rewards[1].python, resolved_path("r.py:score"));
    cr_assert_str_eq(rewards[2].python, "package.r:score");
    cr_assert_str_eq(rewards[3].directory, resolved_path(""));
    cr_assert(rewards[3].command.count == 2 && !rewards[3].command.items[2]);
    cr_assert(rewards[4].form == FORM_URL && rewards[4].concurrency == 8);
}

Test(values, settings) {
    const struct config *config =
        load("{" GRPO ", 'training': {'epochs': 3}, 'seed': 5}",
             SETTINGS("training.steps=7", "seed=null", "data.system=a=b c", "rewards.0.weight=2",
                      "rewards.1={\"builtin\": \"exact\"}", "generation.stop.0=END"));
    cr_assert(config->training.steps == 7 && config->training.epochs == CONFIG_AUTO &&
              config->seed == 0);
    cr_assert_str_eq(config->data.system, "a=b c");
    cr_assert_str_eq(config->generation.stop.items[0], "END");
    cr_assert(config->rewards.count == 2 && config->rewards.items[0].weight == 2);
}

Test(values, pipeline) {
    const struct config_jobs *jobs = load_jobs(
        "{'output_dir': 'out', 'model': {'path': 'owner/name', 'lora': {'rank': 4}},"
        " 'data': {'train': ['a', 'b'], 'limit': 9}, 'training': {'epochs': 2, 'batch_size': 4},"
        " 'rewards': [{'model': '@reward'}], 'pipeline': ["
        " {'name': 'sft', 'task': 'sft'},"
        " {'name': 'reward', 'task': 'reward', 'model': {'path': '@sft'}, 'data': {'train': "
        "['c']}},"
        " {'name': 'ppo', 'task': 'ppo', 'model': '@sft', 'training': {'steps': 5}},"
        " {'name': 'export', 'task': 'export', 'model': '@ppo/checkpoints/step-5'}]}",
        SETTINGS("pipeline.ppo.seed=3", "pipeline.0.seed=1", "training.batch_size=8",
                 "data.train=[\"d\", \"e\"]"));
    const struct config *sft = &jobs->items[0], *reward = &jobs->items[1], *ppo = &jobs->items[2];
    cr_assert_eq(jobs->count, 4);
    cr_assert_str_eq(jobs->output_dir, resolved_path("out"));
    cr_assert_str_eq(reward->output_dir, resolved_path("out/reward"));
    cr_assert_str_eq(ppo->rewards.items[0].model.path, resolved_path("out/reward/final"));
    cr_assert_str_eq(jobs->items[3].model.path, resolved_path("out/ppo/checkpoints/step-5"));
    cr_assert(sft->model.lora.rank == 4 && reward->model.lora.rank == 0);
    cr_assert(reward->data.train.count == 1 && reward->data.limit == 9 &&
              ppo->data.train.count == 2);
    cr_assert(ppo->training.steps == 5 && ppo->training.epochs == CONFIG_AUTO &&
              sft->training.epochs == 2);
    cr_assert(sft->seed == 1 && reward->seed == 0 && ppo->seed == 3 &&
              ppo->training.batch_size == 8);
    cr_assert_str_eq(
        jobs->notices.data,
        formatted("%s: --set data.train does not reach pipeline.1, which sets that key itself\n",
                  scratch_path("run.json")));
}

Test(values, schedules_are_those_of_transformers) {
    struct error error;
    json_t *stored =
        file_read_json(source_path("tests/fixtures/config/schedules.json"), 1 << 16, 0, &error);
    assert_ok(stored);
    cr_assert_eq(json_object_size(stored), 3);
    const char *name;
    json_t *factors;
    json_object_foreach(stored, name, factors) {
        const struct config *config =
            load("{" SFT ", 'training': {'steps': 12, 'warmup_steps': 4}}",
                 SETTINGS(formatted("training.schedule=%s", name)));
        for (int step = 0; step < 12; step++)
            cr_assert_float_eq(config_rate_factor(&config->training, step),
                               json_number_value(json_array_get(factors, step)), 1e-15,
                               "%s, step %d", name, step);
    }
    json_decref(stored);
}

// transformers takes math.ceil(steps * ratio), in which 100 * 0.07 is just over 7.
Test(values, a_warmup_ratio_is_rounded_up_to_steps) {
    static const struct {
        int steps;
        const char *ratio;
        int warmup_steps;
    } cases[] = {{12, "0.25", 3}, {12, "0.26", 4}, {100, "0.07", 8}, {5, "0.001", 1}, {5, "1", 5}};
    const char *job = "{" SFT ", 'training': {'schedule': 'cosine', 'warmup_steps': 2}}";
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct config_training by_ratio =
            load(job, SETTINGS(formatted("training.steps=%d", cases[i].steps),
                               formatted("training.warmup_ratio=%s", cases[i].ratio)))
                ->training;
        struct config_training by_steps = by_ratio;
        by_steps.warmup_ratio = 0;
        by_steps.warmup_steps = cases[i].warmup_steps;
        for (int step = 0; step < cases[i].steps; step++)
            cr_assert_eq(config_rate_factor(&by_ratio, step), config_rate_factor(&by_steps, step));
    }
    struct error error;
    assert_refused(
        try_load("{" SFT ", 'training': {'warmup_steps': 2, 'warmup_ratio': 0.1}}", NULL, &error),
        "are both set");
}

Test(values, a_split_or_weight_that_has_no_effect_is_noticed) {
    cr_assert(strstr(load_jobs("{" SFT "}", SETTINGS("data.split=test"))->notices.data,
                     "data.split has no effect"));
    cr_assert_null(load_jobs("{" SFT "}", SETTINGS("data.split=train"))->notices.data);
    cr_assert_null(
        load_jobs("{" SFT "}", SETTINGS("data.split=test", "data.train=hf://datasets/a/b"))
            ->notices.data);
    const char *mixture = "data.train=[{\"path\": \"a\", \"weight\": 1}]";
    cr_assert(strstr(load_jobs("{" SFT "}", SETTINGS(mixture, "task=score"))->notices.data,
                     "the weights in data.train have no effect"));
}

Test(values, an_evaluation_on_the_training_rows_is_noticed) {
    cr_assert(strstr(load_jobs("{" SFT "}", SETTINGS("data.train=a", "data.eval=a"))->notices.data,
                     "data.eval is not held out"));
    cr_assert_null(load_jobs("{" SFT "}", SETTINGS("data.train=hf://datasets/a/b",
                                                   "data.eval=hf://datasets/a/b"))
                       ->notices.data);
}

Test(values, a_latex_command_that_became_a_control_character_is_noticed) {
    const char *job = "{'task': 'generate', " BASE ", 'generation': {'stop': ['\\boxed{']}}";
    cr_assert(strstr(load_jobs(job, NULL)->notices.data, "stop has the control character \\b"));
}

Test(values, pass_at_over_several_rewards_says_what_decides) {
    const char *job = "{'task': 'generate', " BASE ", 'eval': {'pass_at': [2]}, 'rewards':"
                      " [{'builtin': 'number'}, {'python': 'r.py:format', 'weight': 0.1}]}";
    cr_assert(strstr(load_jobs(job, NULL)->notices.data,
                     "sum of all the rewards (number, format) is above 0; set eval.pass_by"));
    cr_assert_null(load_jobs(job, SETTINGS("eval.pass_by=number"))->notices.data);
}

Test(values, a_reward_model_is_read_where_it_records_unless_told) {
    const struct config *config = load("{'task': 'ppo', " BASE ", 'rewards': [{'model': 'a/b'},"
                                       " {'model': {'path': 'a/c', 'score_at': 'last_token'}}]}",
                                       NULL);
    cr_assert_eq(config->rewards.items[0].model.score_at, SCORE_AT_AUTO);
    cr_assert_eq(config->rewards.items[1].model.score_at, SCORE_AT_LAST_TOKEN);
}
