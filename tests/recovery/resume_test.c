// The same command again: what it goes on from, and what it refuses.
#include <stdio.h>

#include "tests/recovery/trial.h"

// verl 7953.
static void three_and_three_steps_are_six(const char *settings) {
    struct job *whole = job_run(job_set(trial_job("whole", 6), "%s", settings));
    assert_checkpoints(job_run(job_set(trial_job("halves", 3), "%s", settings)), "step-3");
    struct job *halves = job_run(job_set(trial_job("halves", 6), "%s", settings));
    assert_said(halves, "resuming from");
    assert_checkpoints(halves, "step-3 step-6");
    assert_same_result(whole, halves);
}

TEST_WITH(three_and_three_steps_are_six, fp32, "")
TEST_WITH(three_and_three_steps_are_six, bf16_offloaded,
          "dtype=bf16 sharding.stage=1 sharding.offload_optimizer=true")
TEST_WITH(three_and_three_steps_are_six, fp16_with_a_moving_loss_scale,
          "dtype=fp16 ranks_per_node=1 training.loss_scale.window=4")
TEST_WITH(three_and_three_steps_are_six, lora, "model.lora.rank=4 critic.lora.rank=2")

// A large eps keeps Adam from magnifying the rounding in gradients that are nearly zero.
Test(resume, on_other_ranks_stages_and_offloads) {
    static const char *const placements[] = {
        "ranks_per_node=3 sharding.stage=3", "ranks_per_node=1 sharding.offload_optimizer=true",
        "ranks_per_node=2 sharding.stage=0", "ranks_per_node=2 sharding.offload_parameters=true"};
    const char *common = "training.eps=0.001 training.ema=0.5";
    job_run(job_set(quick_job("still", COUNT_OF(placements)), "%s", common));
    for (int i = 0; i < (int)COUNT_OF(placements); i++)
        job_run(job_set(quick_job("moved", i + 1), "%s %s", common, placements[i]));
    assert_same_change("models/llama", "still/final", "moved/final");
    assert_same_change("models/llama", "still/final-ema", "moved/final-ema");
}

// Each layer of this model spans several blocks of a shard.
Test(resume, with_shards_of_many_blocks) {
    struct error error;
    model_copy("models/llama", "wide");
    json_t *config = kept_json(json_load_file(scratch_path("wide/config.json"), 0, NULL));
    json_object_set_new(config, "intermediate_size", json_integer(7000));
    assert_ok(file_write_json(scratch_path("wide/config.json"), config, &error));
    const char *wide = "model={'path':'wide','init':'random'}";
    job_run(job_set(quick_job("two", 1), "%s ranks_per_node=2", wide));
    job_run(job_new("copy", "{'task': 'export', 'model': 'two/checkpoints/step-1'}"));
    assert_same_weights("two/final", "copy/final");
    job_run(job_set(quick_job("two", 2), "%s ranks_per_node=2", wide));
    job_run(job_set(quick_job("whole", 2), "%s ranks_per_node=2", wide));
    assert_same_weights("whole/final", "two/final");
}

static double resolved_tokens(const struct job *job) {
    json_t *resolved = kept_json(json_load_file(job_path(job, "run.json"), 0, NULL));
    return number_at(json_object_get(resolved, "training"), "micro_batch_tokens");
}

Test(resume, keeps_the_stored_plan_unless_asked_for_another) {
    double planned = resolved_tokens(job_run(quick_job("fresh", 1)));
    cr_assert(planned != 999);
    job_run(job_set(quick_job("job", 1), "training.micro_batch_tokens=999"));
    cr_assert(resolved_tokens(job_run(quick_job("job", 2))) == 999);
    cr_assert(resolved_tokens(job_run(job_set(quick_job("job", 3), "training.recompute=true"))) ==
              planned);
}

static struct job *evaluated_job(const char *name, int steps, const char *settings) {
    struct job *job = job_new(
        name,
        "{'task': 'grpo', 'model': 'models/qwen2', 'rewards': [{'builtin': 'length'}],"
        " 'data': {'train': 'data/prompts.jsonl', 'eval_fraction': 0.2, 'max_prompt_tokens': 96},"
        " 'generation': {'max_new_tokens': 8, 'samples_per_prompt': 3},"
        " 'eval': {'generation': {'ignore_eos': true}}, 'log': {'report': false},"
        " 'training': {'steps': %d, 'batch_size': 4, 'learning_rate': 0.001,"
        "              'schedule': 'constant', 'micro_batch_tokens': 16}}",
        steps);
    return job_set(job, "%s", settings);
}

#define LONGER "eval.generation.max_new_tokens=150"
#define JUDGED "rewards=[{'model':'models/qwen2-reward'}]"

static void longer_evaluations_change_no_weight(const char *settings, const char *longer) {
    struct job *whole = job_run(evaluated_job("whole", 3, settings));
    job_run(evaluated_job("job", 1, settings));
    struct job *job = job_run(job_set(evaluated_job("job", 3, settings), "%s", longer));
    assert_said(job, "resuming");
    cr_assert_eq(resolved_tokens(job), resolved_tokens(whole));
    assert_same_weights("whole/final", "job/final");
}

TEST_WITH(longer_evaluations_change_no_weight, under_a_rule, "", LONGER)
TEST_WITH(longer_evaluations_change_no_weight, under_a_reward_model, JUDGED, LONGER)
TEST_WITH(longer_evaluations_change_no_weight, under_a_teacher, "teacher=models/qwen2", LONGER)

Test(resume, longer_held_out_rows_change_no_weight) {
    const char *settings = "training.micro_batch_tokens=16 training.schedule=constant";
    scratch_file("long.jsonl", formatted("{\"text\": \"%0240d\"}\n", 7));
    struct job *whole = job_run(job_set(quick_job("whole", 3), "%s", settings));
    cr_assert_lt(resolved_tokens(whole), 240);
    job_run(job_set(quick_job("job", 1), "%s", settings));
    struct job *job = job_run(job_set(quick_job("job", 3), "%s data.eval=long.jsonl", settings));
    cr_assert_eq(resolved_tokens(job), resolved_tokens(whole));
    assert_same_weights("whole/final", "job/final");
}

Test(resume, evaluations_that_the_plan_has_no_room_for_are_refused) {
    model_copy("models/qwen2", "base");
    json_t *config = kept_json(json_load_file(scratch_path("base/config.json"), 0, NULL));
    json_object_set_new(config, "max_position_embeddings", json_integer(1 << 20));
    json_dump_file(config, scratch_path("base/config.json"), 0);
    struct job *job = job_run(evaluated_job("job", 1, "model=base memory_gb=0.25"));
    assert_refused_unharmed(job_set(job, "training.steps=2 eval.generation.max_new_tokens=1000000"),
                            "eval.generation.max_new_tokens or data.eval: the job's plan has no");
}

Test(resume, evaluations_may_not_change_the_factors_of_longrope) {
    job_run(evaluated_job("short", 1, "model=models/phi3"));
    assert_refused_unharmed(evaluated_job("short", 2, "model=models/phi3 " LONGER),
                            "changes the policy to its rope's long_factor");
    job_run(evaluated_job("long", 1, "model=models/phi3 " LONGER));
    assert_refused_unharmed(evaluated_job("long", 2, "model=models/phi3"), "short_factor");
    struct job *fork = evaluated_job("fork", 2, "model=models/phi3");
    assert_said(job_run(job_set(fork, "resume_from=long/checkpoints/step-1")), "short_factor");
}

Test(resume, a_finished_job_says_so_and_remakes_a_lost_result) {
    struct error error;
    struct job *job = job_run(quick_job("job", 2));
    const char *events = file_text(job_path(job, "events.jsonl"));
    assert_said(job_run(job), "finished already");
    cr_assert_str_eq(file_text(job_path(job, "events.jsonl")), events);
    assert_ok(path_commit(job_path(job, "final"), scratch_path("taken"), &error));
    assert_same_weights("taken", formatted("%s/final", job_run(job)->name));
    cr_assert_eq(json_array_size(job_lines(job, "metrics")), 2);
}

Test(resume, keeps_the_newest_or_all_or_none) {
    assert_checkpoints(job_run(job_set(quick_job("two", 7), "checkpoint.every=2")),
                       "step-6 step-7");
    assert_checkpoints(job_run(job_set(quick_job("all", 5), "checkpoint={'every':2,'keep':'all'}")),
                       "step-2 step-4 step-5");
    assert_checkpoints(job_run(job_set(quick_job("none", 2), "checkpoint.every=0")), "");
    struct job *longer = job_run(job_set(quick_job("none", 5), "checkpoint.every=0"));
    assert_said(longer, "starts again");
    assert_same_weights("all/final", "none/final");
}

// The job overfits its one row, so the held-out loss falls and then rises.
Test(resume, keeps_the_best_by_evaluation_too) {
    const char *settings = "data.limit=1 data.eval=data/texts.jsonl eval.every=1 "
                           "training.learning_rate=0.03 checkpoint.keep=1";
    job_run(job_set(quick_job("job", 14), "%s", settings));
    struct job *job = job_run(job_set(quick_job("job", 16), "%s", settings));
    int best = 1;
    for (int step = 1; step <= 16; step++)
        if (number_at(job_line(job, "eval", step), "loss") <
            number_at(job_line(job, "eval", best), "loss"))
            best = step;
    cr_assert(best < 14 && json_array_size(job_lines(job, "eval")) == 17);
    assert_checkpoints(job, formatted("step-%d step-16", best));
}

enum damage { FLIPPED_BIT, CUT_OFF, MISSING };

static void spoil(const char *path, enum damage damage) {
    if (damage != FLIPPED_BIT) {
        cr_assert((damage == CUT_OFF ? truncate(path, 100) : unlink(path)) == 0);
        return;
    }
    FILE *file = fopen(path, "r+e");
    cr_assert(file && fseek(file, -9, SEEK_END) == 0);
    int byte = fgetc(file);
    cr_assert(fseek(file, -9, SEEK_END) == 0 && fputc(byte ^ 1, file) != EOF && fclose(file) == 0);
}

static void damage_falls_back(const char *file, enum damage damage) {
    job_run(quick_job("whole", 5));
    struct job *job = job_run(job_set(quick_job("job", 4), "checkpoint.every=2"));
    spoil(job_path(job, formatted("checkpoints/step-4/%s", file)), damage);
    job = job_run(job_set(quick_job("job", 5), "checkpoint.every=2"));
    assert_said(job, "the checkpoint of step 4 is damaged");
    assert_said(job, file);
    assert_checkpoints(job, "step-4 step-4.damaged step-5");
    assert_same_weights("whole/final", "job/final");
    cr_assert_eq(json_array_size(job_lines(job, "metrics")), 5);
}

TEST_WITH(damage_falls_back, flipped_shard, "policy.0.shard", FLIPPED_BIT)
TEST_WITH(damage_falls_back, cut_shard, "policy.0.shard", CUT_OFF)
TEST_WITH(damage_falls_back, missing_shard, "policy.0.shard", MISSING)
TEST_WITH(damage_falls_back, flipped_manifest, "checkpoint.json", FLIPPED_BIT)
TEST_WITH(damage_falls_back, cut_manifest, "checkpoint.json", CUT_OFF)

Test(resume, is_refused_when_no_checkpoint_is_whole_or_the_newest_is_from_a_later_release) {
    struct job *job = job_run(quick_job("job", 1));
    spoil(job_path(job, "checkpoints/step-1/policy.0.shard"), FLIPPED_BIT);
    assert_refused_unharmed(quick_job("job", 3), "no checkpoint is whole");
    scratch_file("job/checkpoints/step-2/checkpoint.json", "{\"format\": 1000}");
    assert_refused_unharmed(quick_job("job", 3), "has format 1000");
    scratch_file("job/resume.json", "{\"resume\": {\"format\": 1000}}");
    assert_refused_unharmed(quick_job("job", 3), "resume.json is from a later release");
}

Test(resume, is_refused_for_other_rows_or_another_experiment) {
    const char *row = "{\"text\": \"relay baton\"}\n";
    scratch_file("rows.jsonl", row);
    job_run(job_set(quick_job("job", 2), "data.train=rows.jsonl"));
    assert_refused_unharmed(job_set(quick_job("job", 4), "data.train=rows.jsonl seed=1"), "seed");
    scratch_file("rows.jsonl", "{\"text\": \"relay track\"}\n");
    for (int steps = 2; steps <= 4; steps += 2)
        assert_refused_unharmed(job_set(quick_job("job", steps), "data.train=rows.jsonl"),
                                "data.train has changed");
    scratch_file("rows.jsonl", row);
    assert_said(job_run(job_set(quick_job("job", 4), "data.train=rows.jsonl")), "resuming");
}

static struct job *pipeline(int first_steps) {
    return job_set(
        quick_job("chain", 1),
        "pipeline=[{'name':'one','training':{'steps':%d}},{'name':'two','model':'@one'}]",
        first_steps);
}

Test(resume, is_refused_when_an_earlier_job_of_the_pipeline_has_changed) {
    struct job *job = job_run(pipeline(1));
    assert_said(job_run(job), "two is finished already");
    const char *events = file_text(job_path(job, "two/events.jsonl"));
    job_fails(pipeline(2), EXIT_BAD_INPUT, "model.path has changed");
    cr_assert_str_eq(file_text(job_path(job, "two/events.jsonl")), events);
}

Test(resume, a_job_that_failed_with_nothing_saved_does_not_bind_its_folder) {
    arm("step-1.begin", SIGKILL);
    job_fails(job_set(quick_job("job", 9), "seed=5 data.limit=2"), 128 + SIGKILL, "");
    job_run(quick_job("job", 2));
    job_run(quick_job("fresh", 2));
    assert_same_weights("fresh/final", "job/final");
}

Test(resume, never_overwrites_the_users_own_files) {
    struct job *job = quick_job("mine", 1);
    const char *text = "{\"task\": \"export\", \"model\": \"../models/llama\", \"device\": \"cpu\","
                       " \"output_dir\": \".\"}";
    job->arguments[2] = scratch_file("mine/run.json", text);
    job_fails(job, EXIT_BAD_INPUT, "would overwrite");
    assert_said(job, "hint: ");
    cr_assert_str_eq(file_text(job->arguments[2]), text);
}

Test(resume, from_its_own_resolved_file_leaves_that_as_it_is) {
    struct job *job = job_run(quick_job("job", 1));
    const char *text = file_text(job->arguments[2] = job_path(job, "run.json"));
    assert_checkpoints(job_run(job_set(job, "training.steps=2")), "step-1 step-2");
    cr_assert_str_eq(file_text(job_path(job, "run.json")), text);
}

Test(resume, a_busy_folder_is_refused) {
    arm("step-2.begin", SIGSTOP);
    struct job *first = job_start(quick_job("first", 3));
    await_sigstop(first);
    job_fails(job_set(quick_job("second", 3), "output_dir=first"), EXIT_BAD_INPUT,
              "another job is running");
    cr_assert(kill(first->pid, SIGCONT) == 0);
    cr_assert_eq(job_wait(first), 0);
    cr_assert_eq(json_array_size(job_lines(first, "metrics")), 3);
}
