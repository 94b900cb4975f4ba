// The life of a job within its output folder.
#include "coordinator/conduct.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/control/status.h"
#include "coordinator/loop/steps.h"
#include "coordinator/output/briefing.h"
#include "coordinator/plan/describe.h"

static bool is_finished(const struct config *config) {
    json_t *status = status_read(config->output_dir, &(struct error){0});
    const char *phase = json_string_value(json_object_get(status, "phase"));
    bool finished = phase && strcmp(phase, phase_name(PHASE_FINISHED)) == 0 &&
                    json_integer_value(json_object_get(status, "step")) >= steps_in_all(config);
    json_decref(status);
    return finished;
}

static bool claim_folder(const struct config *config, bool *finished, struct error *error) {
    char *path = path_join(config->output_dir, "run.json");
    json_t *resolved = config_to_json(config);
    bool ok = !path_exists(path) || config_check_resume(path, config, error);
    *finished = ok && is_finished(config);
    ok = ok && (*finished || file_write_json(path, resolved, error));
    json_decref(resolved);
    free(path);
    return ok;
}

static bool run_job(const struct setup *setup, struct journal *journal, struct error *error) {
    const struct config *config = &setup->config;
    struct run run = {
        .setup = setup,
        .config = config,
        .cast = &setup->cast,
        .journal = journal,
        .at = {.loss_scale = loss_scale_initial(config), .kl_coef = config->algorithm.kl_coef}};
    struct engine *engine = &run.engine;
    struct engine_options options = {.job = &setup->job,
                                     .needs_traind = setup->request.demand.passes,
                                     .output_dir = config->output_dir,
                                     .journal = journal,
                                     .timeout_seconds = config->cluster.timeout_seconds,
                                     .restarts = 3};
    char *plan = plan_summary(&setup->job);
    journal_begin(journal, briefing_new(config, &setup->job, &setup->data, plan));
    free(plan);
    bool ok = engine_create(engine, &options, error);
    if (ok) {
        struct board_overview *overview = &engine->board->overview;
        snprintf(overview->task, sizeof overview->task, "%s", task_name(config->task));
        overview->steps = steps_in_all(config);
        run_enter(&run, PHASE_START);
        ok = status_write(config->output_dir, engine->board, &engine->rendezvous, error) &&
             engine_start(engine, error) && steps_run(&run, error);
        ok &=
            status_write(config->output_dir, engine->board, NULL, ok ? error : &(struct error){0});
    }
    engine_stop(engine, ok);
    journal_end(journal, ok ? NULL : error);
    return ok;
}

int conduct_job(const struct setup *setup, struct error *error) {
    const struct config *config = &setup->config;
    struct journal *journal = NULL;
    bool finished = false;
    int status = EXIT_BAD_INPUT, lock = status_lock(config->output_dir, error);
    if (lock < 0)
        return status;
    status_clear_remains(config->output_dir);
    if (!claim_folder(config, &finished, error))
        goto done;
    if (finished) {
        fprintf(stderr, "%s is finished already\n", config->output_dir);
        status = EXIT_SUCCESS;
        goto done;
    }
    journal = journal_open(config, 0, error);
    status = journal && run_job(setup, journal, error) ? EXIT_SUCCESS : EXIT_FAILURE;
done:
    journal_close(journal);
    close(lock);
    return status;
}
