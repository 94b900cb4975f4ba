// The shardds write a folder's weights and the coordinator its tokenizer; then it is renamed.
#include "coordinator/loop/results.h"

#include <stdio.h>

#include "common/base/file.h"

static bool write_folder(struct run *run, const char *name, int32_t model, enum export_form form,
                         struct error *error) {
    struct export_request request = {
        .model = model, .form = form, .end_tokens = run->cast->end_tokens};
    char *folder = path_join(run->config->output_dir, name);
    snprintf(request.folder, sizeof request.folder, "%s.partial", folder);
    snprintf(request.base_model, sizeof request.base_model, "%s", run->config->model.path);
    struct message message = {.type = MESSAGE_EXPORT, .parts = {ONE(&request)}};
    bool ok = folder_remove(request.folder, error) &&
              engine_ask_shardds(&run->engine, message, MESSAGE_EXPORTED, error) &&
              tokenizer_save(run->cast->tokenizer, request.folder, error) &&
              folder_remove(folder, error) && path_commit(request.folder, folder, error);
    free(folder);
    return ok;
}

bool results_write(struct run *run, struct error *error) {
    const struct cast *cast = run->cast;
    const struct job *job = &run->setup->job;
    const struct store *trained = job_trained_store(job, cast->subject);
    const struct {
        bool exists;
        const char *name;
        int32_t model;
        enum export_form form;
    } folders[] = {
        {job->models[cast->subject].adapters != NONE, "final-adapter", cast->subject,
         EXPORT_ADAPTERS},
        {cast->critic != NONE, "final-critic", cast->critic, EXPORT_MODEL},
        {trained && trained->averaged, "final-ema", cast->subject, EXPORT_AVERAGE},
        {true, "final", cast->subject, EXPORT_MODEL},
    };
    run_enter(run, PHASE_EXPORT);
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (folders[i].exists &&
            !write_folder(run, folders[i].name, folders[i].model, folders[i].form, error))
            return false;
    return true;
}
