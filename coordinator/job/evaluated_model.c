// Finds a model, an adapter or a checkpoint, which its job may be about to remove.
#include "coordinator/job/evaluated_model.h"

#include <libgen.h>
#include <string.h>

#include "common/base/file.h"
#include "common/checkpoint/checkpoint.h"
#include "coordinator/job/checkpoints.h"

static bool find_asked(const char *asked, char **name, struct error *error) {
    *name = realpath(asked, NULL);
    if (!*name && hub_name_is_valid(asked))
        *name = text_copy(asked);
    if (*name && !folder_has(*name, RESUME_FILE))
        return true;
    error_set(error, *name ? "--evaluate: %s is a job's folder" : "--evaluate: there is no %s",
              asked);
    return error_hint(error, "give a model's folder, a hub name, or a checkpoint such as "
                             "RUN/checkpoints/best");
}

// Where the base was held in NF4, the merged model may not fit.
static bool find_newest(const struct config *config, char **name, struct error *error) {
    const char *output_dir = config->output_dir;
    const char *result = config->model.quantize == QUANTIZE_NF4 ? "final-adapter" : "final";
    step_list steps = checkpoint_list(output_dir, "");
    *name = steps.count ? checkpoint_path(output_dir, steps.items[0], "")
                        : path_join(output_dir, result);
    bool found = steps.count || path_exists(*name);
    ARRAY_FREE(&steps);
    if (found)
        return true;
    error_set(error, "--evaluate: %s has no checkpoint or result yet", output_dir);
    return error_hint(error, "name a model: --evaluate MODEL; SIGUSR1 makes a running job write "
                             "a checkpoint");
}

static bool open_checkpoint(struct evaluated_model *model, struct error *error) {
    if (!checkpoint_hold(model->name, model->path, &model->held, error))
        return false;
    struct checkpoint *checkpoint = checkpoint_open(model->path, error);
    bool ok = checkpoint && (position_from_manifest(checkpoint->manifest, &model->at) ||
                             error_set(error, "it does not say where its job stood"));
    if (ok) {
        const char *base = json_string_value(json_object_get(checkpoint->models[0].lora, "base"));
        model->needs_job_base = base && !path_is_folder(base);
    }
    checkpoint_close(checkpoint);
    return ok || error_context(error, "%s", model->name);
}

// The length of the job whose result this is, or 0.
static int64_t steps_behind(const char *folder) {
    char *copy = text_copy(folder), *path = path_join(dirname(copy), RESUME_FILE);
    json_t *record = file_read_json(path, MAX_RESUME_BYTES, 0, &(struct error){0});
    int64_t steps =
        json_integer_value(json_object_get(json_object_get(record, "resume"), "finished_steps"));
    json_decref(record);
    free(path);
    free(copy);
    return steps;
}

static bool open_once(struct evaluated_model *model, const struct config *config, const char *asked,
                      const char *scratch, struct error *error) {
    *model = (struct evaluated_model){0};
    if (!(asked ? find_asked(asked, &model->name, error)
                : find_newest(config, &model->name, error)))
        return false;
    bool is_local = model->name[0] == '/';
    if (is_local && (checkpoint_is_in(model->name) || !path_exists(model->name))) {
        model->path = path_join(scratch, "checkpoint");
        return folder_remove(model->path, error) && open_checkpoint(model, error);
    }
    model->path = text_copy(model->name);
    if (is_local) {
        model->needs_job_base = folder_has(model->name, "adapter_config.json") &&
                                !folder_has(model->name, "config.json");
        model->at.step = steps_behind(model->name);
    }
    return true;
}

bool evaluated_model_open(struct evaluated_model *model, const struct config *config,
                          const char *asked, const char *scratch, struct error *error) {
    enum { ATTEMPTS = 5 }; // a running job may remove its newest or best before that is held
    for (int attempt = 1; !open_once(model, config, asked, scratch, error); attempt++) {
        if (attempt == ATTEMPTS || !model->path || path_exists(model->name))
            return false;
        evaluated_model_close(model);
    }
    return true;
}

void evaluated_model_close(struct evaluated_model *model) {
    checkpoint_release(&model->held);
    free(model->name);
    free(model->path);
}

static bool is_job_base(const struct evaluated_model *model, const struct config *config) {
    char *real = realpath(config->model.path, NULL);
    bool same = strcmp(model->name, real ? real : config->model.path) == 0;
    free(real);
    return same;
}

void evaluated_model_substitute(const struct evaluated_model *model, struct config *config) {
    if (!config->reference.path)
        config->reference = config->model;
    config->model.lora = (struct config_lora){0};
    config->model.adapter = model->needs_job_base ? model->path : NULL;
    if (!model->needs_job_base) {
        if (!is_job_base(model, config))
            config->model.quantize = QUANTIZE_AUTO;
        config->model.path = model->path;
        config->model.init = INIT_PRETRAINED;
    }
}
