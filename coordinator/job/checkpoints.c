// The coordinator's part in writing checkpoints.
#include "coordinator/job/checkpoints.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/number.h"
#include "common/checkpoint/checkpoint.h"
#include "common/control/fault.h"
#include "coordinator/events/signals.h"
#include "coordinator/job/best.h"
#include "coordinator/job/fork.h"
#include "coordinator/job/lookahead_file.h"

#define PARTIAL ".partial"

static const double AUTO_SECONDS = 600;

struct checkpoints {
    struct run *run;
    const char *output_dir;
    json_t *inputs;
    bool on, asked;
    struct position finished; // after the last finished step
    int64_t newest, writing;  // steps, or 0
    double begun;             // the latest, or else the run
    bool link_failed;
};

static json_t *position_to_json(const struct position *at) {
    return json_pack("{sI s{sI sI} s{sI sI} s{sf sI sI} sf}", "step", (json_int_t)at->step, "rows",
                     "epoch", (json_int_t)at->rows.epoch, "position", (json_int_t)at->rows.position,
                     "pretrain_rows", "epoch", (json_int_t)at->pretrain_rows.epoch, "position",
                     (json_int_t)at->pretrain_rows.position, "loss_scale", "value",
                     at->loss_scale.value, "clean_updates",
                     (json_int_t)at->loss_scale.clean_updates, "overflows",
                     (json_int_t)at->loss_scale.overflows, "kl_coef", at->kl_coef);
}

bool position_from_manifest(json_t *manifest, struct position *at) {
    _Static_assert(sizeof(json_int_t) == sizeof(int64_t), "counts are unpacked in place");
    return json_unpack(json_object_get(manifest, "position"),
                       "{sI s{sI sI} s{sI sI} s{sF sI sI} sF}", "step", &at->step, "rows", "epoch",
                       &at->rows.epoch, "position", &at->rows.position, "pretrain_rows", "epoch",
                       &at->pretrain_rows.epoch, "position", &at->pretrain_rows.position,
                       "loss_scale", "value", &at->loss_scale.value, "clean_updates",
                       &at->loss_scale.clean_updates, "overflows", &at->loss_scale.overflows,
                       "kl_coef", &at->kl_coef) == 0;
}

static void remove_partials(const char *output_dir) {
    step_list steps = checkpoint_list(output_dir, PARTIAL);
    for (size_t i = 0; i < steps.count; i++) {
        char *path = checkpoint_path(output_dir, steps.items[i], PARTIAL);
        folder_remove(path, &(struct error){0}); // what stays only takes room
        free(path);
    }
    ARRAY_FREE(&steps);
}

int64_t checkpoints_newest(const struct checkpoints *checkpoints) {
    return checkpoints->newest;
}

static bool pass_point(const struct checkpoints *checkpoints, int64_t step, const char *place,
                       struct error *error) {
    return fault_point(getpid(), "step-%lld.%s", (long long)step, place) ||
           error_system(error, "cannot write in %s/checkpoints", checkpoints->output_dir);
}

// With the primary model's configuration and tokenizer in it, the folder serves as a model.
static bool write_own_files(const struct checkpoints *checkpoints, struct save_request *request,
                            struct error *error) {
    const struct run *run = checkpoints->run;
    const struct job *job = &run->setup->job;
    json_t *manifest = json_pack("{so sO}", "position", position_to_json(&checkpoints->finished),
                                 "inputs", checkpoints->inputs);
    fork_record_keys(run->config, manifest);
    bool ok =
        folder_make(request->folder, error) &&
        models_save_settings(run->models, job, run->models->primary, request->folder, error) &&
        lookahead_file_write(request->folder, &run->lookahead, manifest, error) &&
        pass_point(checkpoints, request->step, "manifest", error) &&
        checkpoint_write_manifest(request->folder, manifest, job, engine_versions(run->engine),
                                  &request->manifest_digest, error);
    json_decref(manifest);
    return ok;
}

static bool rename_step(const char *output_dir, int64_t step, const char *from_suffix,
                        const char *to_suffix, struct error *error) {
    char *from = checkpoint_path(output_dir, step, from_suffix);
    char *to = checkpoint_path(output_dir, step, to_suffix);
    bool ok = path_commit(from, to, error);
    free(from);
    free(to);
    return ok;
}

// Some file systems have no links, and the best is kept there all the same.
static void link_best(struct checkpoints *checkpoints) {
    struct error error;
    if (checkpoints->link_failed || best_link(checkpoints->run, &error))
        return;
    checkpoints->link_failed = true;
    journal_warning(checkpoints->run->journal, "%s; going on without checkpoints/best",
                    error.message);
}

// The link leaves a checkpoint before that loses its name, and it loses that before any file.
static bool prune(struct checkpoints *checkpoints, struct error *error) {
    if (!run_check_folder(checkpoints->run, error))
        return false;
    step_list steps = checkpoint_list(checkpoints->output_dir, "");
    int64_t best = best_step(checkpoints->run, NULL, 0);
    link_best(checkpoints);
    bool ok = true;
    for (size_t i = checkpoints->run->config->checkpoint.keep; ok && i < steps.count; i++)
        ok = steps.items[i] == best ||
             (rename_step(checkpoints->output_dir, steps.items[i], "", PARTIAL, error) &&
              pass_point(checkpoints, steps.items[i], "remove", error));
    remove_partials(checkpoints->output_dir);
    ARRAY_FREE(&steps);
    return ok;
}

// A power cut must not leave a checkpoint that lacks a shard's name, or its steps' lines.
static bool sync_companions(const struct checkpoints *checkpoints, int64_t step,
                            struct error *error) {
    char *path = checkpoint_path(checkpoints->output_dir, step, PARTIAL);
    int folder = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = folder < 0 || fsync(folder) == 0 || error_system(error, "cannot write %s", path);
    if (folder >= 0)
        close(folder);
    free(path);
    return ok && journal_sync(checkpoints->run->journal, error);
}

static bool commit(void *context, struct error *error) {
    struct checkpoints *checkpoints = context;
    int64_t step = checkpoints->writing;
    checkpoints->writing = 0;
    if (!run_check_folder(checkpoints->run, error))
        return false;
    if (!pass_point(checkpoints, step, "commit", error) ||
        !sync_companions(checkpoints, step, error) ||
        !rename_step(checkpoints->output_dir, step, PARTIAL, "", error))
        return checkpoint_hint_retry(error);
    checkpoints->newest = step;
    journal_event(checkpoints->run->journal, "checkpoint",
                  json_pack("{sI sf}", "step", (json_int_t)step, "seconds",
                            clock_now() - checkpoints->begun));
    return prune(checkpoints, error);
}

static bool begin(struct checkpoints *checkpoints, struct error *error) {
    struct save_request request = {.step = checkpoints->finished.step};
    char *partial = checkpoint_path(checkpoints->output_dir, request.step, PARTIAL);
    snprintf(request.folder, sizeof request.folder, "%s", partial);
    free(partial);
    if (!run_check_folder(checkpoints->run, error))
        return false;
    if (!write_own_files(checkpoints, &request, error))
        return checkpoint_hint_retry(error);
    checkpoints->writing = request.step;
    checkpoints->begun = clock_now();
    engine_write_files(checkpoints->run->engine,
                       (struct message){.type = MESSAGE_SAVE, .save = &request},
                       (struct event_handler){commit, checkpoints});
    return true;
}

static bool is_behind(const struct checkpoints *checkpoints) {
    return checkpoints->on &&
           checkpoints->finished.step > larger(checkpoints->newest, checkpoints->writing);
}

// Begins a checkpoint that SIGUSR1 has asked for, as soon as one can begin.
static bool serve_request(void *context, struct error *error) {
    struct checkpoints *checkpoints = context;

    if (signals_take_request()) {
        checkpoints->asked = checkpoints->on;
        if (!checkpoints->on)
            journal_warning(checkpoints->run->journal,
                            "SIGUSR1 is ignored, since this job writes no checkpoints");
    }
    if (!checkpoints->asked || checkpoints->writing || checkpoints->run->mid_update ||
        checkpoints->finished.step == 0)
        return true;
    checkpoints->asked = false;
    return !is_behind(checkpoints) || begin(checkpoints, error);
}

struct checkpoints *checkpoints_open(struct run *run, json_t *inputs) {
    struct checkpoints *checkpoints = NEW(struct checkpoints, 1);
    *checkpoints =
        (struct checkpoints){.run = run,
                             .output_dir = run->config->output_dir,
                             .inputs = inputs,
                             .on = task_trains(run->config->task) && run->config->checkpoint.every,
                             .finished = run->at,
                             .newest = run->at.step,
                             .begun = clock_now()};
    remove_partials(checkpoints->output_dir);
    event_loop_add_hook(run->loop, (struct event_handler){serve_request, checkpoints});
    return checkpoints;
}

void checkpoints_close(struct checkpoints *checkpoints) {
    event_loop_remove(checkpoints->run->loop, checkpoints);
    if (run_check_folder(checkpoints->run, &(struct error){0}))
        remove_partials(checkpoints->output_dir);
    free(checkpoints);
}

bool checkpoints_wait(struct checkpoints *checkpoints, struct error *error) {
    while (checkpoints->writing)
        if (!engine_await_files(checkpoints->run->engine, error))
            return false;
    return true;
}

static bool catch_up(struct checkpoints *checkpoints, struct error *error) {
    if (!is_behind(checkpoints))
        return true;
    checkpoints->asked = false;
    return checkpoints_wait(checkpoints, error) &&
           (!is_behind(checkpoints) || begin(checkpoints, error));
}

bool checkpoints_after_step(struct checkpoints *checkpoints, struct error *error) {
    const struct config *config = checkpoints->run->config;
    int64_t every = config->checkpoint.every, step = checkpoints->run->at.step;
    checkpoints->finished = checkpoints->run->at;
    bool due = every > 0 ? step % every == 0 : clock_now() - checkpoints->begun >= AUTO_SECONDS;
    return !(due || checkpoints->asked || step == config->training.steps) ||
           catch_up(checkpoints, error);
}

bool checkpoints_after_evaluation(struct checkpoints *checkpoints, struct error *error) {
    int64_t step = checkpoints->finished.step, coming[] = {step, checkpoints->writing};
    if (!best_check(checkpoints->run, error) || !run_check_folder(checkpoints->run, error))
        return false;
    link_best(checkpoints);
    return best_step(checkpoints->run, coming, COUNT_OF(coming)) != step ||
           catch_up(checkpoints, error);
}

// The last evaluation may have outdone the one for which a checkpoint was kept.
bool checkpoints_finish(struct checkpoints *checkpoints, struct error *error) {
    return catch_up(checkpoints, error) && checkpoints_wait(checkpoints, error) &&
           (!checkpoints->on || prune(checkpoints, error));
}
