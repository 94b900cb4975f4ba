// The life of a job within its output folder: one start after another, each from the newest
// checkpoint, for as long as it is a lost shardd that ends them.
#include "coordinator/job/lifecycle.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/control/status.h"
#include "common/terminal/terminal.h"
#include "coordinator/engine/signals.h"
#include "coordinator/job/resume.h"
#include "coordinator/loop/checkpoints.h"
#include "coordinator/loop/steps.h"
#include "coordinator/output/synopsis.h"
#include "coordinator/plan/describe.h"

enum { AGAIN = -1 }; // in place of an exit status

struct starts {
    struct remotes *remotes;
    int32_t count;
    int64_t furthest_step, failures; // the latter since a start has got that far
};

// A run.json that the job was itself started with is the user's to change.
static bool write_resolved(const struct config *config, const char *config_path,
                           struct error *error) {
    char *path = path_join(config->output_dir, "run.json");
    json_t *resolved = config_to_json(config);
    struct stat input, output;
    bool is_input = stat(config_path, &input) == 0 && stat(path, &output) == 0 &&
                    input.st_dev == output.st_dev && input.st_ino == output.st_ino;
    bool ok = is_input || file_write_json(path, resolved, error);
    json_decref(resolved);
    free(path);
    return ok;
}

static void announce(const struct resumption *resumption, struct journal *journal, bool first) {
    const struct setup *setup = resumption->setup;
    char *plan = plan_summary(&setup->job);
    journal_begin(journal, synopsis_new(&setup->config, &setup->job, &setup->data, plan));
    free(plan);
    for (size_t i = 0; i < json_array_size(resumption->warnings); i++)
        journal_warning(journal, "%s", json_string_value(json_array_get(resumption->warnings, i)));
    json_int_t step = resumption->at.step;
    if (step)
        terminal_line("resuming from %s", resumption->job.checkpoint);
    if (step || !first)
        journal_event(journal, "resume", json_pack("{sI}", "step", step));
}

static bool run_engine(struct run *run, const struct engine_options *options, struct error *error) {
    const struct config *config = run->config;
    struct engine *engine = &run->engine;
    if (!engine_create(engine, options, error))
        return false;
    struct board_overview *overview = &engine->board->overview;
    snprintf(overview->task, sizeof overview->task, "%s", task_name(config->task));
    overview->steps = steps_in_all(config);
    run_enter(run, PHASE_START);
    bool ok = status_write(config->output_dir, engine->board, &engine->rendezvous, error) &&
              engine_start(engine, error);
    run->stopped = !ok && signals_stop();
    ok = ok && steps_run(run, error);
    return status_write(config->output_dir, engine->board, NULL, ok ? error : &(struct error){0}) &&
           ok;
}

// The exit status of a start that has not reached the end, or AGAIN.
static int exit_status_of(const struct run *run, struct starts *starts, struct error *error) {
    long long saved = checkpoints_newest(run->checkpoints);
    if (run->stopped) {
        error_set(error, "stopped by signal %d", signals_stop());
        if (saved)
            error_hint(error, "the same command resumes from the checkpoint of step %lld", saved);
        else
            error_hint(error, "there is no checkpoint, so the same command starts again");
        return 128 + signals_stop();
    }
    if (run->at.step > starts->furthest_step)
        *starts = (struct starts){starts->remotes, starts->count, run->at.step, 0};
    if (!run->engine.restartable || ++starts->failures > run->config->cluster.restarts)
        return EXIT_FAILURE;
    journal_warning(run->journal, "%s; starting the job again from step %lld", error->message,
                    saved);
    journal_event(run->journal, "restart", json_pack("{ss}", "process", "all"));
    return AGAIN;
}

static int start(const struct resumption *resumption, struct starts *starts, struct error *error) {
    const struct setup *setup = resumption->setup;
    const struct config *config = &setup->config;
    struct run run = {.setup = setup,
                      .config = config,
                      .models = &setup->models,
                      .journal = journal_open(config, resumption->at.step, error),
                      .at = resumption->at};
    if (!run.journal)
        return EXIT_FAILURE;
    announce(resumption, run.journal, starts->count == 0);
    run.checkpoints = checkpoints_open(&run, resumption->inputs);
    struct engine_options options = {.job = &resumption->job,
                                     .request = &setup->request,
                                     .remotes = starts->remotes,
                                     .allow_mixed = config->cluster.allow_mixed,
                                     .output_dir = config->output_dir,
                                     .journal = run.journal,
                                     .timeout_seconds = config->cluster.timeout_seconds,
                                     .restarts = config->cluster.restarts,
                                     .earlier_starts = starts->count++,
                                     .attend = checkpoints_attend,
                                     .context = run.checkpoints};
    bool ok = run_engine(&run, &options, error);
    int status = ok ? EXIT_SUCCESS : exit_status_of(&run, starts, error);
    engine_stop(&run.engine, ok);
    checkpoints_close(run.checkpoints);
    journal_end(run.journal, ok ? NULL : error);
    journal_close(run.journal);
    return status;
}

static int run_job(struct resumption *resumption, const char *config_path, struct remotes *remotes,
                   struct error *error) {
    const struct config *config = &resumption->setup->config;
    if (resume_is_finished(resumption)) {
        terminal_line("%s is finished already", config->output_dir);
        return EXIT_SUCCESS;
    }
    if (!resume_find(resumption, error) || !resume_record(resumption, error) ||
        !write_resolved(config, config_path, error))
        return EXIT_BAD_INPUT;
    struct starts starts = {.remotes = remotes};
    int status;
    while ((status = start(resumption, &starts, error)) == AGAIN)
        if (!resume_find(resumption, error))
            return signals_stop() ? 128 + signals_stop() : EXIT_FAILURE;
    if (status != EXIT_SUCCESS)
        return status;
    resumption->finished_steps = steps_in_all(config);
    return resume_record(resumption, error) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int lifecycle_run(const struct setup *setup, const char *config_path, struct remotes *remotes,
                  struct error *error) {
    const char *output_dir = setup->config.output_dir;
    int lock = resume_check_folder(output_dir, error) ? status_lock(output_dir, error) : -1;
    if (lock < 0)
        return EXIT_BAD_INPUT;
    status_clear_remains(output_dir);
    struct resumption resumption;
    int status = resume_open(&resumption, setup, error)
                     ? run_job(&resumption, config_path, remotes, error)
                     : EXIT_BAD_INPUT;
    resume_close(&resumption);
    close(lock);
    return status;
}
