// Models and rows that change, or only move, between one start of a job and the next.
#include "tests/recovery/trial.h"

static const char *const parts[][2] = {{"base", "models/llama"},
                                       {"anchor", "models/llama"},
                                       {"judge", "models/llama-reward"},
                                       {"tokens", "models/llama"},
                                       {"adapter", "fixtures/adapter-llama-reward"},
                                       {"rows", "rows"}};

static void copy_parts(const char *folder) {
    if (!path_exists(scratch_path("fixtures")))
        cr_assert(symlink(source_path("tests/fixtures/weights"), scratch_path("fixtures")) == 0);
    scratch_file("rows/prompts.jsonl", "{\"prompt\": \"A:\"}\n{\"prompt\": \"B:\"}\n");
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        model_copy(parts[i][1], formatted("%s/%s", folder, parts[i][0]));
}

static struct job *job_of_parts(const char *name, const char *folder, int steps) {
    return job_set(trial_job(name, steps),
                   "ranks_per_node=1 model={'path':'%1$s/base','lora':{'rank':2}} "
                   "model.tokenizer=%1$s/tokens reference=%1$s/anchor "
                   "rewards=[{'model':{'path':'%1$s/judge','adapter':'%1$s/adapter'}}] "
                   "data.train=%1$s/rows/prompts.jsonl",
                   folder);
}

static void change_one_weight(const char *folder) {
    struct tensors tensors = tensors_read(folder);
    struct tensor *last = &tensors.items[tensors.count - 1];
    last->values[last->count - 1] += 1;
    tensors_rewrite(folder, tensors);
}

Test(inputs, a_change_to_any_is_refused_by_its_key) {
    static const char *const changes[][2] = {{"base", "model.path"},
                                             {"anchor", "reference.path"},
                                             {"judge", "rewards.0.model.path"},
                                             {"adapter", "rewards.0.model.adapter"}};
    copy_parts("here");
    job_run(job_of_parts("job", "here", 1));
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        change_one_weight(formatted("here/%s", changes[i][0]));
        assert_refused_unharmed(job_of_parts("job", "here", 2),
                                formatted("%s has changed", changes[i][1]));
        copy_parts("here");
    }
    scratch_file("here/tokens/tokenizer_config.json", "{\"eos_token\": \"a\"}");
    assert_refused_unharmed(job_of_parts("job", "here", 2), "model.tokenizer has changed");

    // A checkpoint that is taken elsewhere still knows.
    copy_parts("there");
    change_one_weight("there/anchor");
    model_copy("job/checkpoints/step-1", "bare/checkpoints/step-1");
    assert_refused_unharmed(job_of_parts("bare", "there", 2), "reference.path has changed");
}

Test(inputs, a_move_of_them_all_changes_nothing) {
    struct error error;
    copy_parts("here");
    struct job *whole = job_run(job_of_parts("whole", "here", 2));
    job_run(job_of_parts("job", "here", 1));
    copy_parts("there");
    assert_ok(folder_remove(scratch_path("here"), &error));
    struct job *job = job_run(job_of_parts("job", "there", 2));
    assert_said(job, "resuming");
    assert_same_result(whole, job);
}

// The two checkpoints have the same manifest.
Test(inputs, a_checkpoint_that_serves_as_a_model_is_known_by_its_weights) {
    job_run(quick_job("one", 1));
    job_run(job_set(quick_job("other", 1), "training.learning_rate=0.002"));
    job_run(job_set(quick_job("job", 1), "model=one/checkpoints/step-1"));
    assert_refused_unharmed(job_set(quick_job("job", 2), "model=other/checkpoints/step-1"),
                            "model.path has changed");
    model_copy("one/checkpoints/step-1", "copy");
    assert_said(job_run(job_set(quick_job("job", 2), "model=copy")), "resuming");
}

static struct job *fitted_job(const char *settings) {
    return job_set(job_new("job",
                           "{'task': 'grpo', 'model': 'base', 'data': {'train': 'rows.jsonl'},"
                           " 'rewards': [{'builtin': 'length'}],"
                           " 'generation': {'max_new_tokens': 2, 'samples_per_prompt': 2},"
                           " 'training': {'batch_size': 1}}"),
                   "%s", settings);
}

// The limit on prompts follows from the model and the completions, and the steps from the rows.
Test(inputs, a_refusal_names_the_cause_and_not_what_follows_from_it) {
    static const char *const changes[][2] = {
        {"generation.max_new_tokens=3", "with generation.max_new_tokens 2, and it is now 3\n"},
        {"generation.max_new_tokens=null", "with generation.max_new_tokens 2, and"},
        {"training.batch_size=2", "with training.batch_size 1, and"},
        {"data.limit=1", "with data.limit \"all\", and"},
        {"training.epochs=0.5", "after a change to training.epochs\n"},
        {"eval.generation.max_new_tokens=9", "after a change to eval.generation.max_new_tokens\n"},
        {"model=models/bloom", "model.path has changed"},
        {"data.train=fewer.jsonl", "data.train has changed"},
    };
    model_copy("models/gpt2", "base");
    scratch_file("rows.jsonl", "{\"prompt\": \"A:\"}\n{\"prompt\": \"B:\"}\n");
    scratch_file("fewer.jsonl", "{\"prompt\": \"A:\"}\n");
    job_run(fitted_job(""));
    for (size_t i = 0; i < COUNT_OF(changes); i++)
        assert_refused_unharmed(fitted_job(changes[i][0]), changes[i][1]);
}

// If these changed, no job that an earlier release began could be resumed.
Test(inputs, have_the_digests_that_stored_checkpoints_hold) {
    struct job *job = job_run(trial_job("job", 1));
    const char *manifest = job_path(job, "checkpoints/step-1/checkpoint.json");
    const json_t *inputs = json_object_get(kept_json(json_load_file(manifest, 0, NULL)), "inputs");
    cr_assert_str_eq(text_at(inputs, "model.path"), "42c086959708903a");
    cr_assert_str_eq(text_at(inputs, "rewards.0.model.path"), "e076ac2fc3754739");
    cr_assert_str_eq(text_at(inputs, "data.train"), "e644fec638f33244");
    cr_assert_str_eq(text_at(inputs, "data.pretrain"), "9681de2f8176d764");
}
