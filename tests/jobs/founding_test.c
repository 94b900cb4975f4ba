// The three DeepSpeed reports that Baton was made to rule out, on tiny models of the same kinds.
#include <math.h>

#include "tests/jobs/oracle.h"

// As reported, in DeepSpeed's issue 3594.
static const char stage_3_config[] =
    "{'train_micro_batch_size_per_gpu': 4, 'steps_per_print': 10,"
    " 'zero_optimization': {'stage': 3, 'offload_param': {'device': 'none'},"
    "   'offload_optimizer': {'device': 'none'}, 'stage3_param_persistence_threshold': 10000.0,"
    "   'stage3_max_live_parameters': 30000000.0, 'stage3_prefetch_bucket_size': 30000000.0,"
    "   'memory_efficient_linear': false},"
    " 'fp16': {'enabled': true, 'loss_scale_window': 100}, 'gradient_clipping': 1.0,"
    " 'prescale_gradients': false, 'wall_clock_breakdown': false,"
    " 'hybrid_engine': {'enabled': true, 'inference_tp_size': 1, 'release_inference_cache': false,"
    "   'pin_parameters': true, 'tp_gather_partition_size': 8}}";

static size_t length_of(const json_t *sample, const char *key) {
    return json_array_size(json_object_get(sample, key));
}

Test(founding, stage_3_generates_what_stage_0_does) {
    scratch_file("two.jsonl", "{\"prompt\": \"Human: List five action models\\n\\nAssistant: \"}\n"
                              "{\"prompt\": \"Human: hello\\n\\nAssistant: \"}\n");
    const char *task = "'task': 'generate', 'model': 'models/opt',"
                       "'data': {'train': 'two.jsonl', 'max_prompt_tokens': 42},"
                       "'generation': {'max_new_tokens': 470, 'ignore_eos': true}";
    struct job *whole =
        job_run(job_new("whole", "{%s, 'dtype': 'fp16', 'sharding': {'stage': 0}}", task));
    const json_t *longer = job_line(whole, "samples", 0);
    cr_assert_eq(length_of(longer, "prompt_ids") + length_of(longer, "completion_ids"), 512);
    for (int ranks = 1; ranks <= 3; ranks++) {
        struct job *job =
            job_new(formatted("ranks%d", ranks), "{%s, 'deepspeed': %s}", task, stage_3_config);
        assert_same_samples(whole, job_run(job_set(job, "ranks_per_node=%d", ranks)));
    }
}

// Each model's states alternate with `released`, so no gather is pending when a phase ends.
static void assert_no_gather_was_left_pending(const struct job *job, size_t steps) {
    static const char *const moves[] = {
        "released gathering", "gathering available", "available releasing",
        "releasing released", "released training",   "training updating",
        "updating released",  "training released",   "released released",
    };
    json_t *states = kept_json(json_object()), *events = job_lines(job, "events"), *event;
    size_t i, updates = 0;
    json_array_foreach(events, i, event) {
        if (strcmp(text_at(event, "event"), "state") != 0)
            continue;
        const char *model = text_at(event, "model"), *state = text_at(event, "state");
        const char *last = json_object_get(states, model) ? text_at(states, model) : "released";
        const char *move = formatted("%s %s", last, state);
        size_t found = 0;
        while (found < COUNT_OF(moves) && strcmp(moves[found], move) != 0)
            found++;
        cr_assert(found < COUNT_OF(moves), "%s went from %s to %s", model, last, state);
        json_object_set_new(states, model, json_string(state));
        updates += strcmp(model, "policy") == 0 && strcmp(state, "updating") == 0;
    }
    cr_assert_eq(updates, steps);
    cr_assert_str_eq(text_at(states, "policy"), "released");
    cr_assert_str_eq(text_at(states, "critic"), "released");
}

// DeepSpeed's issue 3870. With 43 prompts in batches of 10 and samples that end when they like,
// ranks get different numbers of rows, of every length up to the limit.
Test(founding, ppo_lasts_200_steps_on_8_ranks) {
    struct buffer rows = {0};
    for (int i = 0; i < 43; i++)
        buffer_printf(&rows, "{\"prompt\": \"%0*d\"}\n", i == 42 ? 72 : 1 + i * i % 23, i % 10);
    scratch_file("mixed.jsonl", kept(rows.data));
    struct job *job = job_run(
        job_new("ppo", "{'task': 'ppo', 'model': 'models/bloom', 'critic': 'models/bloom-reward',"
                       " 'rewards': [{'model': 'models/bloom-reward'}],"
                       " 'data': {'train': 'mixed.jsonl', 'max_prompt_tokens': 72},"
                       " 'generation': {'max_new_tokens': 12},"
                       " 'training': {'steps': 200, 'batch_size': 10, 'learning_rate': 1e-3},"
                       " 'ranks_per_node': 8, 'sharding': {'stage': 3}}"));
    assert_on_policy(job, 200);
    assert_no_gather_was_left_pending(job, 200);
}

// DeepSpeed's issue 4302. tests/peers/test_export.py loads such an actor in transformers.
Test(founding, lora_trains_a_post_norm_actor_through_all_three_steps) {
    struct job *job = job_run(job_new(
        "chat", "{'model': 'models/opt', 'sharding': {'stage': 3}, 'ranks_per_node': 2,"
                " 'data': {'train': 'data/pairs.jsonl', 'max_prompt_tokens': 96},"
                " 'training': {'steps': 3, 'batch_size': 4, 'learning_rate': 0.01},"
                " 'pipeline': ["
                "  {'name': 'sft', 'task': 'sft',"
                "   'model': {'path': 'models/opt-350m', 'lora': {'rank': 16}}},"
                "  {'name': 'reward', 'task': 'reward',"
                "   'model': {'path': 'models/opt', 'lora': {'rank': 16}}},"
                "  {'name': 'ppo', 'task': 'ppo', 'model': {'path': '@sft', 'lora': {'rank': 16}},"
                "   'critic': {'path': '@reward', 'lora': {'rank': 16}},"
                "   'rewards': [{'model': '@reward'}], 'generation': {'max_new_tokens': 8}}]}"));
    struct job ppo = *job;
    ppo.name = "chat/ppo";
    assert_on_policy(&ppo, 3);

    static const char *const phases[] = {"gather", "generate", "release",
                                         "reward", "score",    "train"};
    for (int step = 0; step < 3; step++) {
        const json_t *seconds = json_object_get(job_line(&ppo, "metrics", step), "seconds");
        for (size_t i = 0; i < COUNT_OF(phases); i++) {
            double spent = number_at(seconds, phases[i]);
            cr_assert(spent >= 0 && spent <= number_at(seconds, "total"), "%s", phases[i]);
        }
    }
    const char *name = "model.decoder.layers.0.fc1.weight";
    cr_assert(!tensors_same(tensor_named(tensors_read("chat/sft/final"), name),
                            tensor_named(tensors_read("chat/ppo/final"), name)));
}

static bool warns_of(const struct job *job, const char *word) {
    for (char *rest = kept(text_copy(job_stderr(job))), *line; (line = strsep(&rest, "\n"));)
        if (strcasestr(line, "warning") && strstr(line, word))
            return true;
    return false;
}

// Each held-out pair also appears the other way round, so any model gets exactly half right.
Test(founding, a_reward_model_at_chance_gets_a_warning) {
    struct buffer rows = {0};
    for (int i = 0; i < 64; i++)
        buffer_printf(&rows, "{\"prompt\": \"%d:\", \"chosen\": \"%c\", \"rejected\": \"%c\"}\n",
                      i / 2, "xy"[i % 2], "yx"[i % 2]);
    scratch_file("both.jsonl", kept(rows.data));
    struct job *job = job_run(job_set(oracle_job("reward-opt", "reward"),
                                      "data.eval=both.jsonl training.learning_rate=1e6"));
    cr_assert(fabs(number_at(job_line(job, "eval", -1), "accuracy") - 0.5) < 1e-6);
    cr_assert(warns_of(job, "chance"), "%s", job_stderr(job));
}

Test(founding, a_policy_that_repeats_one_token_gets_a_warning) {
    scratch_file("drone.jsonl",
                 formatted("{\"prompt\": \"Hi:\", \"completion\": \"%0100d\"}\n", 0));
    job_run(job_new("drone",
                    "{'task': 'sft', 'model': 'models/opt-350m',"
                    " 'data': {'train': 'drone.jsonl'},"
                    " 'training': {'steps': 40, 'batch_size': 1, 'learning_rate': 0.03}}"));
    struct job *job =
        job_run(job_new("ppo", "{'task': 'ppo', 'model': 'drone/final',"
                               " 'rewards': [{'model': 'models/opt-reward'}],"
                               " 'data': {'train': 'drone.jsonl', 'max_prompt_tokens': 8},"
                               " 'generation': {'max_new_tokens': 32, 'samples_per_prompt': 4,"
                               "                'temperature': 0.5},"
                               " 'training': {'steps': 25, 'batch_size': 1}}"));
    cr_assert(warns_of(job, "repeat"), "%s", job_stderr(job));
}
