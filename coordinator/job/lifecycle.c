// The life of a job within its output folder: one start after another, each from the newest
// checkpoint, for as long as it is a lost shardd that ends them.
#include "coordinator/job/lifecycle.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/control/status.h"
#include "common/terminal/terminal.h"
#include "coordinator/events/signals.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/resume.h"
#include "coordinator/job/steps.h"
#include "coordinator/output/synopsis.h"
#include "coordinator/plan/describe.h"
#include "coordinator/setup/launcher.h"
#include "coordinator/tasks/episode_rollout.h"
#include "coordinator/tasks/serve.h"

enum { AGAIN = -1 }; // in place of an exit status

struct starts {
    int lock;
    struct remotes *remotes;
    struct service service; // of the task `serve`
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

static void warn_of_each(struct journal *journal, const json_t *warnings) {
    for (size_t i = 0; i < json_array_size(warnings); i++)
        journal_warning(journal, "%s", json_string_value(json_array_get(warnings, i)));
}

static void announce(const struct resumption *resumption, struct journal *journal, bool first) {
    const struct setup *setup = resumption->setup;
    char *plan = plan_summary(&setup->job);
    journal_begin(journal, synopsis_new(&setup->config, &setup->job, &setup->data, plan));
    free(plan);
    if (first)
        warn_of_each(journal, setup->warnings);
    warn_of_each(journal, resumption->warnings);
    struct error warning;
    if (first && plan_warning(&setup->job, &setup->request.demand, &warning))
        journal_start_warning(journal, "small_cache", &warning);
    json_int_t step = resumption->at.step;
    if (step)
        terminal_line("%s from %s", resumption->forks ? "forking" : "resuming",
                      resumption->job.checkpoint);
    if (resumption->forks)
        journal_event(journal, "fork",
                      json_pack("{sI ss*}", "step", step, "from", resumption->job.checkpoint));
    else if (step || !first)
        journal_event(journal, "resume", json_pack("{sI}", "step", step));
}

static enum run_outcome run_engine(struct run *run, struct checkpoints *checkpoints,
                                   struct service *service, struct error *error) {
    run_enter(run, PHASE_START);
    enum run_outcome outcome;
    if (!episode_service_open(run, error) || !engine_write_status(run->engine, true, error) ||
        !engine_start(run->engine, error))
        outcome = signals_stop() ? RUN_STOPPED : RUN_FAILED;
    else if (run->config->task == TASK_SERVE)
        outcome = service_run(service, run, error) ? RUN_FINISHED : RUN_FAILED;
    else
        outcome = steps_run(run, checkpoints, error);
    if (!run_check_folder(run, error))
        return RUN_FAILED;
    if (outcome == RUN_FINISHED)
        return engine_write_status(run->engine, false, error) ? RUN_FINISHED : RUN_FAILED;
    engine_write_status(run->engine, false, &(struct error){0});
    return outcome;
}

static int explain_stop(int64_t saved_step, struct error *error) {
    error_set(error, "stopped by signal %d", signals_stop());
    if (saved_step)
        error_hint(error, "the same command resumes from the checkpoint of step %lld",
                   (long long)saved_step);
    else
        error_hint(error, "there is no checkpoint, so the same command starts again");
    return 128 + signals_stop();
}

// The exit status of a start that has failed, or AGAIN.
static int count_failure(const struct run *run, int64_t saved_step, struct starts *starts,
                         const struct error *error) {
    if (run->at.step > starts->furthest_step) {
        starts->furthest_step = run->at.step;
        starts->failures = 0;
    }
    if (engine_health(run->engine) != ENGINE_RESTARTABLE ||
        ++starts->failures > run->config->cluster.restarts)
        return EXIT_FAILURE;
    journal_warning(run->journal, "%s; starting the job again from step %lld", error->message,
                    (long long)saved_step);
    journal_event(run->journal, "restart", json_pack("{ss}", "process", "all"));
    return AGAIN;
}

// The time of decoding goes with this share.
static void report_experts(struct expert_tally tally) {
    if (tally.experts)
        terminal_line("%-10s a decoding step read %.1f%% of them", "experts",
                      100 * (double)tally.touched / (double)tally.experts);
}

static int run_with_workers(struct run *run, const struct resumption *resumption,
                            struct starts *starts, struct error *error) {
    struct engine_options options = {.config = run->config,
                                     .job = &resumption->job,
                                     .request = &run->setup->request,
                                     .loop = run->loop,
                                     .remotes = starts->remotes,
                                     .journal = run->journal,
                                     .steps = steps_in_all(run->config),
                                     .earlier_starts = starts->count++};
    run->engine = engine_create(&options, error);
    if (!run->engine)
        return EXIT_FAILURE;
    run->sampler = sampler_open(run->engine, run->models->tokenizer);
    run->trainer = trainer_open(run->engine);
    struct checkpoints *checkpoints = checkpoints_open(run, resumption->inputs);

    enum run_outcome outcome = run_engine(run, checkpoints, &starts->service, error);
    if (outcome != RUN_FAILED)
        report_experts(sampler_expert_tally(run->sampler));
    int status = EXIT_SUCCESS;
    if (outcome == RUN_STOPPED)
        status = explain_stop(checkpoints_newest(checkpoints), error);
    else if (outcome == RUN_FAILED)
        status = count_failure(run, checkpoints_newest(checkpoints), starts, error);

    episode_service_close(run);
    trainer_close(run->trainer);
    sampler_close(run->sampler);
    engine_destroy(run->engine, outcome == RUN_FINISHED);
    checkpoints_close(checkpoints);
    return status;
}

static bool watch_folder(void *run, struct error *error) {
    return run_check_folder(run, error);
}

static bool poll_journal(void *journal, struct error *error) {
    (void)error;
    journal_poll(journal);
    return true;
}

static int start(const struct resumption *resumption, struct starts *starts, struct error *error) {
    const struct setup *setup = resumption->setup;
    int64_t logged_steps = resumption->forks ? 0 : resumption->at.step;
    struct run run = {.setup = setup,
                      .config = &setup->config,
                      .models = &setup->models,
                      .lock = starts->lock,
                      .journal = journal_open(&setup->config, logged_steps, error),
                      .at = resumption->at,
                      .is_new = logged_steps == 0,
                      .drops_lookahead = resumption->drops_lookahead};
    if (!run.journal)
        return EXIT_FAILURE;
    announce(resumption, run.journal, starts->count == 0);
    run.loop = event_loop_new();
    event_loop_add_hook(run.loop, (struct event_handler){watch_folder, &run});
    event_loop_add_hook(run.loop, (struct event_handler){poll_journal, run.journal});
    int status = run_with_workers(&run, resumption, starts, error);
    event_loop_free(run.loop);
    journal_end(run.journal, status == EXIT_SUCCESS ? NULL : error);
    journal_close(run.journal);
    return status;
}

static int run_job(struct resumption *resumption, int lock, const char *config_path,
                   struct remotes *remotes, struct error *error) {
    const struct config *config = &resumption->setup->config;
    if (resume_is_finished(resumption)) {
        terminal_line("%s is finished already", config->output_dir);
        return EXIT_SUCCESS;
    }
    struct starts starts = {.lock = lock, .remotes = remotes};
    bool serves = config->task == TASK_SERVE;
    if ((serves && !service_prepare(&starts.service, resumption->setup, error)) ||
        !resume_find(resumption, error) || !resume_record(resumption, error) ||
        !write_resolved(config, config_path, error))
        return EXIT_BAD_INPUT;
    int status;
    while ((status = start(resumption, &starts, error)) == AGAIN) {
        if (!status_check_lock(lock, config->output_dir, error))
            return EXIT_FAILURE;
        if (!resume_check_models(resumption, error))
            return EXIT_BAD_INPUT;
        if (!resume_find(resumption, error))
            return signals_stop() ? 128 + signals_stop() : EXIT_FAILURE;
    }
    if (status != EXIT_SUCCESS || serves) // a server is never finished
        return status;
    resumption->finished_steps = steps_in_all(config);
    bool ok =
        status_check_lock(lock, config->output_dir, error) && resume_record(resumption, error);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

int lifecycle_run(const struct setup *setup, const char *config_path, struct remotes *remotes,
                  struct error *error) {
    const char *output_dir = setup->config.output_dir;
    int lock = resume_check_folder(output_dir, error) ? status_lock(output_dir, error) : -1;
    if (lock < 0) {
        launcher_explain_busy(output_dir, error);
        return EXIT_BAD_INPUT;
    }
    status_clear_remains(output_dir);
    struct resumption resumption;
    int status = resume_open(&resumption, setup, error)
                     ? run_job(&resumption, lock, config_path, remotes, error)
                     : EXIT_BAD_INPUT;
    resume_close(&resumption);
    close(lock);
    return status;
}
