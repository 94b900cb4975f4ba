// Reads resume.json and the checkpoints, and decides where a job starts.
#include "coordinator/job/resume.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/checkpoint/checkpoint.h"
#include "common/model/positions.h"
#include "common/terminal/terminal.h"
#include "coordinator/events/signals.h"
#include "coordinator/job/changed_rows.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/fork.h"
#include "coordinator/job/inputs.h"
#include "coordinator/job/lookahead_file.h"
#include "coordinator/job/results.h"
#include "coordinator/job/steps.h"

enum { RECORD_FORMAT = 1 };

bool resume_check_folder(const char *output_dir, struct error *error) {
    static const char *const names[] = {"run.json",      "metrics.jsonl", "eval.jsonl",
                                        "samples.jsonl", "events.jsonl",  "report.html",
                                        "final",         "final-adapter", "final-critic",
                                        "final-ema",     "status.json",   "eval-samples.jsonl"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!folder_has(output_dir, names[i]) || folder_has(output_dir, RESUME_FILE))
            continue;
        error_set(error, "output_dir: the job would overwrite %s/%s, which is not its own",
                  output_dir, names[i]);
        return error_hint(error, "give the job a folder of its own, such as %s/out", output_dir);
    }
    return true;
}

// The length of a job in epochs follows its rows. One that has finished stays so.
static void follow_rows(struct resumption *resumption, json_t *record) {
    const struct config *config = &resumption->setup->config;
    const json_t *given = json_object_get(json_object_get(record, "resume"), "given");
    json_t *training = json_object_get(record, "training");
    const json_t *was = json_object_get(given, "training");
    const json_t *is = json_object_get(config->given, "training");
    if (!task_trains(config->task) || (was != is && !json_equal(was, is)))
        return;
    if (resumption->finished_steps >= json_integer_value(json_object_get(training, "steps")))
        resumption->finished_steps = config->training.steps;
    json_object_set_new(training, "steps", json_integer(config->training.steps));
}

static bool check_unchanged(struct resumption *resumption, json_t *record, struct error *error) {
    const struct config *config = &resumption->setup->config;
    json_t *own = json_object_get(record, "resume"), *inputs = json_object_get(own, "inputs");
    if (changed_rows_excuse(resumption->setup, record, inputs, resumption->inputs, NULL))
        follow_rows(resumption, record);
    json_t *resolved = config_to_json(config);
    struct config_start before = {record, json_object_get(own, "given"), inputs};
    struct config_start now = {resolved, config->given, resumption->inputs};
    bool ok = config_check_resume(&before, &now, error) &&
              inputs_check(inputs, resumption->inputs, "the job ran", error);
    json_decref(resolved);
    return ok || error_context(error, "%s", config->output_dir);
}

static bool check_record(struct resumption *resumption, const char *path, struct error *error) {
    json_t *record = file_read_json(path, MAX_RESUME_BYTES, 0, error);
    if (!record)
        return error_hint(error, "restore the file, or choose another output_dir");
    json_t *own = json_object_get(record, "resume");
    if (json_integer_value(json_object_get(own, "format")) > RECORD_FORMAT) {
        json_decref(record);
        error_set(error, "%s is from a later release of Baton", path);
        return error_hint(error, "resume the job with that release, or a later one");
    }
    const json_t *steps = json_object_get(own, "finished_steps");
    resumption->finished_steps = json_is_integer(steps) ? json_integer_value(steps) : NONE;
    step_list saved = checkpoint_list(resumption->setup->config.output_dir, "");
    bool ok = (resumption->finished_steps == NONE && saved.count == 0) ||
              check_unchanged(resumption, record, error);
    ARRAY_FREE(&saved);
    json_decref(record);
    return ok;
}

bool resume_open(struct resumption *resumption, const struct setup *setup, struct error *error) {
    resumption->setup = setup;
    resumption->inputs = inputs_digest(setup, error);
    resumption->finished_steps = NONE;
    resumption->warnings = json_array();
    char *path = path_join(setup->config.output_dir, RESUME_FILE);
    bool ok = resumption->inputs && (!path_exists(path) || check_record(resumption, path, error));
    free(path);
    return ok;
}

void resume_close(struct resumption *resumption) {
    json_decref(resumption->inputs);
    json_decref(resumption->warnings);
}

// Only final/ is worth training again for: that would replace the results that are whole.
static bool wants_missing_result(const struct resumption *resumption) {
    const struct config *config = &resumption->setup->config;
    const char *name = results_missing(resumption->setup);
    if (!name)
        return false;
    char *last = checkpoint_path(config->output_dir, resumption->finished_steps, "");
    bool wanted = strcmp(name, "final") == 0 || !task_trains(config->task) || path_exists(last);
    free(last);
    terminal_line("warning: %s/%s is missing, %s", config->output_dir, name,
                  wanted ? "so it is written again"
                         : "and so is the last checkpoint; to train again, remove final too");
    return wanted;
}

bool resume_is_finished(const struct resumption *resumption) {
    const struct config *config = &resumption->setup->config;
    if (resumption->finished_steps < steps_in_all(config))
        return false;
    if (!steps_end_in_a_model(config))
        return true;
    struct error damage;
    if (results_check(resumption->setup, &damage))
        return !wants_missing_result(resumption);
    terminal_line("warning: the job's result is damaged, so it is written again: %s",
                  damage.message);
    return false;
}

bool resume_check_models(const struct resumption *resumption, struct error *error) {
    json_t *inputs = inputs_digest(resumption->setup, error);
    bool ok = inputs && inputs_check(resumption->inputs, inputs, "the job started", error);
    json_decref(inputs);
    return ok;
}

bool resume_record(const struct resumption *resumption, struct error *error) {
    const struct config *config = &resumption->setup->config;
    json_t *record = config_to_json(config);
    json_t *steps =
        resumption->finished_steps == NONE ? NULL : json_integer(resumption->finished_steps);
    json_object_set_new(record, "resume",
                        json_pack("{si sO so sO so*}", "format", RECORD_FORMAT, "given",
                                  config->given, "first_start",
                                  first_start_to_json(&resumption->setup->first_start), "inputs",
                                  resumption->inputs, "finished_steps", steps));
    char *path = path_join(config->output_dir, RESUME_FILE);
    bool ok = file_write_json(path, record, error);
    free(path);
    json_decref(record);
    return ok;
}

static struct checkpoint *open_whole(const char *folder, struct position *at, struct error *error) {
    struct checkpoint *checkpoint = checkpoint_open(folder, error);
    bool ok = checkpoint != NULL;
    for (int32_t rank = 0; ok && rank < checkpoint->ranks; rank++)
        ok = signals_stop() ? error_set(error, "stopped by signal %d", signals_stop())
                            : checkpoint_verify(checkpoint, rank, error);
    ok = ok && lookahead_file_verify(checkpoint, error);
    if (ok && (position_from_manifest(checkpoint->manifest, at) ||
               error_set(error, "%s does not say where its job stood", folder)))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

// Rows that are now read differently may be fewer.
static void keep_within(struct cursor *cursor, const struct dataset *dataset) {
    if (dataset && cursor->position >= dataset_counts(dataset)->kept)
        *cursor = (struct cursor){.epoch = cursor->epoch + 1};
}

static bool check_inputs(struct resumption *resumption, const struct checkpoint *checkpoint,
                         struct error *error) {
    const struct setup *setup = resumption->setup;
    json_t *before = json_object_get(checkpoint->manifest, "inputs");
    changed_rows_excuse(setup, NULL, before, resumption->inputs, resumption->warnings);
    char *event = text_format("%s was written", checkpoint->folder);
    bool ok = inputs_check(before, resumption->inputs, event, error);
    free(event);
    return ok;
}

// The longest sequence that the job allows chooses LongRoPE's factors, which are part of the model.
static bool check_rope(struct resumption *resumption, const struct checkpoint *checkpoint,
                       struct error *error) {
    const struct job *job = &resumption->job;
    struct plan stored = {0};
    checkpoint_plan(checkpoint, job, &stored);
    for (int32_t model = 0; stored.max_positions && model < job->model_count; model++) {
        const struct model_shape *shape = &job->stores[job->models[model].base].shape;
        const struct attention_shape *attention = &shape_of_layer(shape, 0)->attention;
        bool is_long = rotary_uses_long_factors(attention, job->plan.max_positions);
        if (is_long == rotary_uses_long_factors(attention, stored.max_positions))
            continue;
        error_set(error,
                  "sequences had up to %d tokens and now have up to %d, which changes the %s to "
                  "its rope's %s_factor",
                  stored.max_positions, job->plan.max_positions, job->models[model].name,
                  is_long ? "long" : "short");
        if (!resumption->forks)
            return error_hint(error, "restore %sdata.eval to resume, or fork with resume_from",
                              job->generator == NONE ? "" : "eval.generation.max_new_tokens and ");
        json_array_append_new(resumption->warnings, json_string(error->message));
    }
    return true;
}

static bool adopt(struct resumption *resumption, const struct checkpoint *checkpoint,
                  struct error *error) {
    const struct config *config = &resumption->setup->config;
    struct job *job = &resumption->job;
    if (!task_trains(config->task) || resumption->at.step > steps_in_all(config)) {
        error_set(error, "%s is past the end of this job", checkpoint->folder);
        return error_hint(error, "choose another output_dir");
    }
    for (int32_t model = 0; model < job->model_count; model++) {
        if (!job_trained_store(job, model))
            continue;
        const struct saved_model *saved = checkpoint_match(checkpoint, job, model, error);
        if (!saved)
            return false;
        job->versions[model] = saved->version;
    }
    snprintf(job->checkpoint, sizeof job->checkpoint, "%s", checkpoint->folder);
    keep_within(&resumption->at.rows, resumption->setup->data.train);
    keep_within(&resumption->at.pretrain_rows, resumption->setup->data.pretrain);
    return check_rope(resumption, checkpoint, error);
}

static bool adopt_parent(struct resumption *resumption, struct error *error) {
    struct checkpoint *parent = open_whole(resumption->setup->parent, &resumption->at, error);
    bool ok = parent && fork_check(resumption, parent, error);
    if (ok)
        fork_adapt(resumption, parent);
    ok = ok && adopt(resumption, parent, error);
    checkpoint_close(parent);
    return ok || error_context(error, "resume_from");
}

// The job will write that step again. The folder is kept, since its damage may be mendable.
static bool set_aside(const char *output_dir, int64_t step, struct error *error) {
    char *from = checkpoint_path(output_dir, step, "");
    char *to = checkpoint_path(output_dir, step, ".damaged");
    bool ok = folder_remove(to, error) && path_commit(from, to, error);
    free(from);
    free(to);
    return ok;
}

// Leaves in `damaged` the number of steps that were passed over.
static struct checkpoint *open_newest(struct resumption *resumption, step_list steps,
                                      size_t *damaged, struct error *error) {
    const char *output_dir = resumption->setup->config.output_dir;
    for (*damaged = 0; *damaged < steps.count; ++*damaged) {
        long long step = steps.items[*damaged];
        char *folder = checkpoint_path(output_dir, step, "");
        struct checkpoint *checkpoint = open_whole(folder, &resumption->at, error);
        bool decided = checkpoint || signals_stop() || checkpoint_is_too_new(folder);
        free(folder);
        if (decided)
            return checkpoint;
        char *warning = text_format("the checkpoint of step %lld is damaged, so an earlier one is "
                                    "used: %s",
                                    step, error->message);
        json_array_append_new(resumption->warnings, json_string_nocheck(warning));
        free(warning);
    }
    error_context(error, "no checkpoint is whole");
    error_hint(error, "restore one from a copy; or, to start again, remove %s/checkpoints",
               output_dir);
    return NULL;
}

bool resume_find(struct resumption *resumption, struct error *error) {
    const struct config *config = &resumption->setup->config;
    resumption->job = resumption->setup->job;
    resumption->at = (struct position){.loss_scale = loss_scale_initial(config),
                                       .kl_coef = config->algorithm.kl_coef};
    json_array_clear(resumption->warnings);
    step_list steps = checkpoint_list(config->output_dir, "");
    if (steps.count == 0 && resumption->finished_steps > 0)
        json_array_append_new(resumption->warnings,
                              json_string("the finished job left no checkpoint, so it starts again "
                                          "from its first step"));
    resumption->forks = steps.count == 0 && resumption->setup->parent;
    resumption->drops_lookahead = false;
    if (steps.count == 0)
        return !resumption->forks || adopt_parent(resumption, error);

    size_t damaged;
    struct checkpoint *checkpoint = open_newest(resumption, steps, &damaged, error);
    bool ok = checkpoint && adopt(resumption, checkpoint, error) &&
              check_inputs(resumption, checkpoint, error);
    for (size_t i = 0; ok && i < damaged; i++)
        ok = set_aside(config->output_dir, steps.items[i], error);
    checkpoint_close(checkpoint);
    ARRAY_FREE(&steps);
    return ok;
}
