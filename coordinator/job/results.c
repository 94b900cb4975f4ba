// The shardds write a folder's weights and the coordinator its tokenizer; then it is renamed.
#include "coordinator/job/results.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"

// As the user named it, unless that was a checkpoint of the adapters.
static const char *base_model(const struct run *run) {
    const struct job *job = &run->setup->job;
    int32_t adapters = job->models[run->models->primary].adapters;
    const char *path = run->config->model.path;
    bool is_adapter = adapters != NONE && strcmp(job->stores[adapters].adapter_folder, path) == 0;
    return is_adapter ? job->stores[adapters].folder : path;
}

static bool write_folder(struct run *run, const char *name, int32_t model, enum export_form form,
                         struct error *error) {
    struct export_request request = {
        .model = model, .form = form, .end_tokens = run->models->end_tokens};
    char *folder = path_join(run->config->output_dir, name);
    snprintf(request.folder, sizeof request.folder, "%s.partial", folder);
    snprintf(request.base_model, sizeof request.base_model, "%s", base_model(run));
    bool ok = folder_remove(request.folder, error);
    if (ok)
        engine_write_files(run->engine,
                           (struct message){.type = MESSAGE_EXPORT, .export = &request},
                           (struct event_handler){0});
    ok = ok && engine_await_files(run->engine, error) &&
         tokenizer_save(run->models->tokenizer, request.folder, error) &&
         folder_remove(folder, error) && path_commit(request.folder, folder, error);
    if (!ok)
        folder_remove(request.folder, &(struct error){0});
    free(folder);
    return ok;
}

bool results_write(struct run *run, struct error *error) {
    const struct models *models = run->models;
    const struct job *job = &run->setup->job;
    const struct store *trained = job_trained_store(job, models->primary);
    const struct {
        bool exists;
        const char *name;
        int32_t model;
        enum export_form form;
    } folders[] = {
        {job->models[models->primary].adapters != NONE, "final-adapter", models->primary,
         EXPORT_ADAPTERS},
        {models->critic != NONE, "final-critic", models->critic, EXPORT_MODEL},
        {trained && trained->averaged, "final-ema", models->primary, EXPORT_AVERAGE},
        {true, "final", models->primary, EXPORT_MODEL},
    };
    run_enter(run, PHASE_EXPORT);
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (folders[i].exists &&
            !write_folder(run, folders[i].name, folders[i].model, folders[i].form, error))
            return false;
    return true;
}
