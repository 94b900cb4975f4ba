// The shardds write a folder's weights and the coordinator its other files; then it is renamed.
#include "coordinator/job/results.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/weights/catalog.h"
#include "common/weights/settings.h"

// As the user named it, unless that was a checkpoint of the adapters.
static const char *base_model(const struct run *run) {
    const struct job *job = &run->setup->job;
    int32_t adapters = job->models[run->models->primary].adapters;
    const char *path = run->config->model.path;
    bool is_adapter = adapters != NONE && strcmp(job->stores[adapters].adapter_folder, path) == 0;
    return is_adapter ? job->stores[adapters].folder : path;
}

static bool save_settings(const struct run *run, const struct export_request *request,
                          struct error *error) {
    const struct job *job = &run->setup->job;
    if (request->form == EXPORT_ADAPTERS)
        return models_save_adapter_settings(run->models, job, request->model, request->folder,
                                            error);
    return models_save_settings(run->models, job, request->model, request->folder, error);
}

static bool write_folder(struct run *run, const char *name, int32_t model, enum export_form form,
                         struct error *error) {
    struct export_request request = {.model = model, .form = form};
    char *folder = path_join(run->config->output_dir, name);
    snprintf(request.folder, sizeof request.folder, "%s.partial", folder);
    snprintf(request.base_model, sizeof request.base_model, "%s", base_model(run));
    bool ok = run_check_folder(run, error) && folder_remove(request.folder, error);
    if (ok)
        engine_write_files(run->engine,
                           (struct message){.type = MESSAGE_EXPORT, .export = &request},
                           (struct event_handler){0});
    ok = ok && engine_await_files(run->engine, error) && run_check_folder(run, error) &&
         save_settings(run, &request, error) && folder_remove(folder, error) &&
         path_commit(request.folder, folder, error);
    if (!ok && run_check_folder(run, &(struct error){0}))
        folder_remove(request.folder, &(struct error){0});
    free(folder);
    return ok;
}

struct result {
    const char *name;
    int32_t model;
    enum export_form form;
};

enum { MAX_RESULTS = 4 };

// Returns how many the job has. final/ comes last, so that it marks them all as written.
static size_t list_results(const struct setup *setup, struct result results[MAX_RESULTS]) {
    int32_t primary = setup->models.primary, critic = setup->models.critic;
    const struct store *trained = job_trained_store(&setup->job, primary);
    size_t count = 0;
    if (setup->job.models[primary].adapters != NONE)
        results[count++] = (struct result){"final-adapter", primary, EXPORT_ADAPTERS};
    if (critic != NONE)
        results[count++] = (struct result){"final-critic", critic, EXPORT_MODEL};
    if (trained && trained->averaged)
        results[count++] = (struct result){"final-ema", primary, EXPORT_AVERAGE};
    results[count++] = (struct result){"final", primary, EXPORT_MODEL};
    return count;
}

bool results_write(struct run *run, struct error *error) {
    struct result results[MAX_RESULTS];
    size_t count = list_results(run->setup, results);
    run_enter(run, PHASE_EXPORT);
    for (size_t i = 0; i < count; i++)
        if (!write_folder(run, results[i].name, results[i].model, results[i].form, error))
            return false;
    return true;
}

static bool check_folder(const char *folder, enum catalog_kind kind, struct error *error) {
    struct catalog catalog = {0};
    char *path = path_join(folder, kind == CATALOG_ADAPTER ? "adapter_config.json" : "config.json");
    json_t *config = settings_read(path, error);
    struct tokenizer *tokenizer = NULL;
    if (config && catalog_open(&catalog, folder, kind, error))
        tokenizer = tokenizer_open(folder, NULL, error);
    bool ok = tokenizer != NULL;
    tokenizer_close(tokenizer);
    catalog_close(&catalog);
    json_decref(config);
    free(path);
    return ok;
}

const char *results_missing(const struct setup *setup) {
    struct result results[MAX_RESULTS];
    for (size_t i = list_results(setup, results); i > 0; i--)
        if (!folder_has(setup->config.output_dir, results[i - 1].name))
            return results[i - 1].name;
    return NULL;
}

bool results_check(const struct setup *setup, struct error *error) {
    struct result results[MAX_RESULTS];
    size_t count = list_results(setup, results);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        char *folder = path_join(setup->config.output_dir, results[i].name);
        enum catalog_kind kind =
            results[i].form == EXPORT_ADAPTERS ? CATALOG_ADAPTER : CATALOG_MODEL;
        ok = !path_exists(folder) || check_folder(folder, kind, error);
        free(folder);
    }
    return ok;
}
