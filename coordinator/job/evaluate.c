// Runs the job with its model frozen and replaced, on this host alone, and in a scratch folder.
#include "coordinator/job/evaluate.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/terminal/terminal.h"
#include "coordinator/events/signals.h"
#include "coordinator/job/evaluated_model.h"
#include "coordinator/job/steps.h"
#include "coordinator/plan/describe.h"
#include "coordinator/tasks/episode_rollout.h"

static bool check_job(const struct config_jobs *jobs, struct error *error) {
    const struct config *config = &jobs->items[0];
    if (config->name) {
        error_set(error, "--evaluate takes one job, and this is a pipeline");
        return error_hint(error, "give one job's own file, such as --config %s/run.json",
                          config->output_dir);
    }
    if (!task_trains(config->task)) {
        error_set(error, "--evaluate: the task %s has no evaluation", task_name(config->task));
        return error_hint(error, "give a job that trains; or run this one with --set model=MODEL");
    }
    if (config->data.eval.count || config->data.eval_fraction > 0)
        return true;
    error_set(error, "--evaluate: the job has no held-out rows");
    return error_hint(error, "add --set data.eval=FILE");
}

static char *make_scratch(struct error *error) {
    const char *temporary = getenv("TMPDIR");
    temporary = temporary && temporary[0] == '/' ? temporary : "/tmp";
    char *folder = path_join(temporary, "baton-evaluation-XXXXXX");
    if (mkdtemp(folder))
        return folder;
    error_system(error, "cannot create a folder in %s", temporary);
    free(folder);
    return NULL;
}

// Rewards are told how long the job is and how far it has got, which takes its rows.
static struct setup *open_setup(const struct config *job, const struct evaluated_model *model,
                                struct error *error) {
    struct config config = *job;
    evaluated_model_substitute(model, &config);
    config.only_evaluates = true;
    config.resume_from = NULL;
    config.cluster.nodes = 1;
    if (config.batch_rule.total || config.batch_rule.native) // then any number of ranks will do
        config.batch_rule = (struct config_batch_rule){0};
    config.log = (struct config_log){.every = 1};
    config.data.pretrain = (struct config_texts){0};
    if (!task_is_rl(config.task) && config.data.eval.count) {
        config.data.train = (struct config_texts){0};
        config.data.mixture = (struct config_mixture){0};
    }
    return setup_open(&(struct config_jobs){.items = &config, .count = 1}, 0, SETUP_TO_RUN, error);
}

static bool evaluate_with_workers(struct run *run, struct error *error) {
    struct engine_options options = {.config = run->config,
                                     .job = &run->setup->job,
                                     .request = &run->setup->request,
                                     .loop = run->loop,
                                     .remotes = &(struct remotes){.nodes = 1},
                                     .journal = run->journal};
    run->engine = engine_create(&options, error);
    if (!run->engine)
        return false;
    run->sampler = sampler_open(run->engine, run->models->tokenizer);
    run->trainer = trainer_open(run->engine);
    bool ok = episode_service_open(run, error) && engine_start(run->engine, error) &&
              steps_evaluate(run, error);
    episode_service_close(run);
    trainer_close(run->trainer);
    sampler_close(run->sampler);
    engine_destroy(run->engine, ok);
    return ok;
}

static bool print_lines(const char *scratch, struct error *error) {
    char *path = path_join(scratch, "eval.jsonl");
    struct buffer lines = {0};
    bool ok = file_read(path, SIZE_MAX, &lines, error) &&
              ((fputs(lines.data, stdout) >= 0 && fflush(stdout) == 0) ||
               error_system(error, "cannot write to standard output"));
    buffer_free(&lines);
    free(path);
    return ok;
}

static int evaluate(const struct config *job, const struct evaluated_model *model,
                    const char *scratch, struct error *error) {
    struct setup *setup = open_setup(job, model, error);
    if (!setup)
        return EXIT_BAD_INPUT;
    setup->config.output_dir = scratch; // the job's own has given its hub commits and its clock
    char *plan = plan_summary(&setup->job);
    terminal_line("evaluating %s on %s", model->name, plan);
    free(plan);
    setup_print_warnings(setup);
    struct run run = {.setup = setup,
                      .config = &setup->config,
                      .models = &setup->models,
                      .lock = -1,
                      .journal = journal_open(&setup->config, 0, error),
                      .loop = event_loop_new(),
                      .at = model->at};
    bool ok = run.journal && evaluate_with_workers(&run, error) && print_lines(scratch, error);
    event_loop_free(run.loop);
    journal_close(run.journal);
    setup_close(setup);
    return ok ? EXIT_SUCCESS : signals_stop() ? 128 + signals_stop() : EXIT_FAILURE;
}

int evaluate_run(const struct config_jobs *jobs, const char *asked, struct error *error) {
    char *scratch = check_job(jobs, error) ? make_scratch(error) : NULL;
    if (!scratch)
        return EXIT_BAD_INPUT;
    struct evaluated_model model;
    int status = evaluated_model_open(&model, &jobs->items[0], asked, scratch, error)
                     ? evaluate(&jobs->items[0], &model, scratch, error)
                     : EXIT_BAD_INPUT;
    evaluated_model_close(&model);
    if (status != EXIT_FAILURE || !strstr(error->hint, scratch)) // which may name a worker's log
        folder_remove(scratch, &(struct error){0});
    free(scratch);
    return status;
}
