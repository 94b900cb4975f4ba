// A checkpoint in the place of a model, and one that an earlier release has written.
#include "tests/recovery/trial.h"

static struct job *export_job(const char *name, const char *model) {
    return job_new(name, "{'task': 'export', 'model': %s}", model);
}

static json_t *exported(const char *job, const char *file) {
    return kept_json(json_load_file(scratch_path(formatted("%s/final/%s", job, file)), 0, NULL));
}

static void export_gives_the_final_model(const char *settings) {
    job_run(job_set(quick_job("job", 2), "ranks_per_node=2 %s", settings));
    job_run(job_set(export_job("copy", "'job/checkpoints/step-2'"), "ranks_per_node=3"));
    assert_same_weights("job/final", "copy/final");
    static const char *const files[] = {"config.json", "tokenizer.json", "tokenizer_config.json"};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        cr_assert(json_equal(exported("copy", files[i]), exported("job", files[i])), "%s",
                  files[i]);
}

#define REWARD "task=reward data.train=data/pairs.jsonl"

TEST_WITH(export_gives_the_final_model, policy, "model=models/bloom")
TEST_WITH(export_gives_the_final_model, lora, "model.lora={'rank':3,'targets':['v_proj']}")
TEST_WITH(export_gives_the_final_model, lora_on_random, "model.lora.rank=3 model.init=random")
TEST_WITH(export_gives_the_final_model, reward, REWARD " model=models/opt-350m")
TEST_WITH(export_gives_the_final_model, reward_with_lora, REWARD " model.lora.rank=3")

// As policy and reference, as a reward model, and under the critic's other kind of head.
Test(model, a_checkpoint_plays_every_part_as_its_export_does) {
    static const char *const forms[] = {"final", "checkpoints/step-1"};
    struct job *jobs[2];
    job_run(quick_job("sft", 1));
    job_run(job_set(quick_job("judge", 1), REWARD));
    for (int i = 0; i < 2; i++)
        jobs[i] = job_run(job_set(trial_job(i ? "saved" : "exported", 2),
                                  "model=sft/%s critic=sft/%s rewards=[{'model':'judge/%s'}]",
                                  forms[i], forms[i], forms[i]));
    assert_same_result(jobs[0], jobs[1]);
    job_fails(job_set(quick_job("wrong", 1), "model=judge/checkpoints/step-1"), EXIT_BAD_INPUT,
              "this is a reward model");
    job_fails(
        job_set(trial_job("wrong", 1), "model=models/llama rewards=[{'model':'sft/%s'}]", forms[1]),
        EXIT_BAD_INPUT, "has no score head");
}

Test(model, a_lora_checkpoint_trains_on_and_follows_a_base_that_has_moved) {
    struct error error;
    model_copy("models/llama", "base");
    job_run(job_set(quick_job("lora", 1), "model={'path':'base','lora':{'rank':2}}"));
    job_run(job_set(quick_job("saved", 1), "model=lora/checkpoints/step-1"));
    job_run(
        job_set(quick_job("exported", 1), "model={'path':'base','adapter':'lora/final-adapter'}"));
    assert_same_weights("exported/final", "saved/final");
    cr_assert_str_eq(file_text(scratch_path("saved/final-adapter/adapter_config.json")),
                     file_text(scratch_path("exported/final-adapter/adapter_config.json")));

    assert_ok(path_commit(scratch_path("base"), scratch_path("moved"), &error));
    job_fails(export_job("copy", "'lora/checkpoints/step-1'"), EXIT_BAD_INPUT, "is not there");
    job_run(export_job("copy", "{'path': 'moved', 'adapter': 'lora/checkpoints/step-1'}"));
    assert_same_weights("lora/final", "copy/final");
}

static struct job *scores_by(const char *name, const char *model) {
    return job_new(name,
                   "{'task': 'score', 'data': {'train': 'data/answers.jsonl'},"
                   " 'rewards': [{'model': %s}]}",
                   model);
}

// OpenRLHF 682. The head of `models/llama` is not a reward model's, so it can only be the saved
// one.
Test(model, a_lora_reward_model_from_stage_3_scores_alike_in_every_saved_form) {
    job_run(job_set(quick_job("judge", 2),
                    REWARD " model.lora.rank=3 ranks_per_node=2 sharding.stage=3"));
    json_t *merged = job_lines(job_run(scores_by("merged", "'judge/final'")), "samples");
    const char *forms[] = {"'judge/checkpoints/step-2'",
                           "{'path': 'models/llama', 'adapter': 'judge/final-adapter'}"};
    cr_assert_gt(json_array_size(merged), 1);
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        json_t *lines = job_lines(job_run(scores_by(formatted("form%zu", i), forms[i])), "samples");
        for (size_t row = 0; row < json_array_size(merged); row++)
            cr_assert_float_eq(number_at(json_array_get(lines, row), "reward"),
                               number_at(json_array_get(merged, row), "reward"), ROUNDING);
    }
    job_run(job_set(quick_job("headless", 1), "model.lora.rank=3"));
    job_fails(scores_by("wrong", "{'path': 'models/llama', 'adapter': 'headless/final-adapter'}"),
              EXIT_BAD_INPUT, "has no score head");
}

static void a_damaged_checkpoint_is_refused_before_any_work(const char *settings) {
    job_run(job_set(quick_job("job", 1), "%s", settings));
    const char *manifest = "job/checkpoints/step-1/checkpoint.json";
    scratch_file(manifest, formatted("%s\n", file_text(scratch_path(manifest))));
    struct job *job = export_job("copy", "'job/checkpoints/step-1'");
    job_fails(job, EXIT_BAD_INPUT, "policy.0.shard does not match its digest");
    assert_said(job, "error: model: ");
    cr_assert(!path_exists(job_path(job, "run.json")) && !path_exists(job_path(job, "logs")));
}

TEST_WITH(a_damaged_checkpoint_is_refused_before_any_work, of_a_model, "")
TEST_WITH(a_damaged_checkpoint_is_refused_before_any_work, of_adapters, "model.lora.rank=2")

// It is step 1 of the job below, on two ranks. A warm-up gives that step a learning rate of 0, so
// it has the starting weights, and real moments. Never write it anew.
Test(model, a_stored_checkpoint_of_format_1_exports_and_resumes) {
    struct error error;
    const char *settings = "model=models/gpt2 training.warmup_steps=1 training.eps=0.001 "
                           "training.ema=0.5";
    assert_ok(folder_make(scratch_path("old/checkpoints"), &error));
    cr_assert(symlink(source_path("tests/fixtures/checkpoints/format-1"),
                      scratch_path("old/checkpoints/step-1")) == 0);
    job_run(export_job("copy", "'old/checkpoints/step-1'"));
    assert_same_weights("models/gpt2", "copy/final");

    assert_said(job_run(job_set(quick_job("old", 3), "%s", settings)), "resuming");
    job_run(job_set(quick_job("new", 3), "%s", settings));
    assert_same_change("models/gpt2", "new/final", "old/final");
    assert_same_change("models/gpt2", "new/final-ema", "old/final-ema");
}
