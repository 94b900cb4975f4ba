// Compares a job with the manifest of its parent.
#include "coordinator/job/fork.h"

#include <stdio.h>
#include <string.h>

#include "coordinator/config/document.h"
#include "coordinator/job/lookahead_file.h"

// The samples of a lookahead were drawn under these, for the rows that were to come next.
static const char *const sampling_keys[] = {"generation", "seed", "data.shuffle",
                                            "training.batch_size", "algorithm.drop_flat_groups"};
// Of `generation`, these change no sample. The total acts through the limits that are fitted to it.
static const char *const neutral_keys[] = {"tensor_parallel", "max_total_tokens"};
static const char *const loss_scale_keys[] = {"dtype", "training.loss_scale"};
static const char *const kl_keys[] = {"algorithm.kl_coef"};
static const char *const order_keys[] = {"seed", "data.shuffle"}; // among the sampling keys

static void copy_keys(json_t *to, const json_t *resolved, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        json_object_set(to, keys[i], document_get(resolved, keys[i]));
}

void fork_record_keys(const struct config *config, json_t *manifest) {
    json_t *resolved = config_to_json(config), *keys = json_object();
    copy_keys(keys, resolved, sampling_keys, COUNT_OF(sampling_keys));
    copy_keys(keys, resolved, loss_scale_keys, COUNT_OF(loss_scale_keys));
    copy_keys(keys, resolved, kl_keys, COUNT_OF(kl_keys));
    json_object_set_new(manifest, "keys", keys);
    json_decref(resolved);
}

// What was not recorded, as by an earlier release, counts as unchanged.
static bool differs(json_t *recorded, const json_t *now) {
    if (!json_is_object(recorded))
        return recorded && !(now && document_same(recorded, now));
    const char *name;
    json_t *member;
    json_object_foreach(recorded, name, member) {
        if (differs(member, json_object_get(now, name)))
            return true;
    }
    return false;
}

static bool any_key_changed(const struct config *config, const struct checkpoint *parent,
                            const char *const *keys, size_t count) {
    json_t *resolved = config_to_json(config);
    json_t *recorded = json_deep_copy(json_object_get(parent->manifest, "keys"));
    for (size_t i = 0; i < COUNT_OF(neutral_keys); i++)
        json_object_del(json_object_get(recorded, "generation"), neutral_keys[i]);
    bool changed = false;
    for (size_t i = 0; i < count; i++)
        changed |= differs(json_object_get(recorded, keys[i]), document_get(resolved, keys[i]));
    json_decref(recorded);
    json_decref(resolved);
    return changed;
}

static const json_t *recorded_input(const struct checkpoint *parent, const char *name) {
    return json_object_get(json_object_get(parent->manifest, "inputs"), name);
}

static bool input_changed(const struct resumption *resumption, const struct checkpoint *parent,
                          const char *name) {
    const json_t *was = recorded_input(parent, name);
    const json_t *is = json_object_get(resumption->inputs, name);
    return (was || is) && !json_equal(was, is);
}

// One of the job's trained models, beside what the parent has of it.
struct trained_model {
    int32_t index;
    const char *key;
    char path_key[NAME_BYTES]; // of the files that it, or its base, is loaded from
    const struct saved_model *saved;
};

static struct trained_model trained_model_of(const struct setup *setup, int32_t index,
                                             const struct checkpoint *parent) {
    const struct models *models = &setup->models;
    bool is_critic = index == models->critic;
    struct trained_model model = {index, is_critic ? "critic" : "model", "model.path", NULL};
    if (is_critic && setup->config.critic.model.path)
        snprintf(model.path_key, sizeof model.path_key, "critic.path");
    else if (is_critic && models->reward_model_count)
        snprintf(model.path_key, sizeof model.path_key, "rewards.%d.model.path",
                 models->reward_models[0].reward);
    for (int32_t i = 0; i < parent->model_count; i++)
        if (strcmp(parent->models[i].name, setup->job.models[index].name) == 0)
            model.saved = &parent->models[i];
    return model;
}

// Adapters of one size may be for other modules, and mean nothing on another base.
static bool check_adapters(const struct resumption *resumption, const struct checkpoint *parent,
                           const struct trained_model *model, struct error *error) {
    static const char *const settings[] = {"rank", "targets", "alpha"};
    json_t *ours = saved_lora_of(&resumption->job, model->index);
    const json_t *theirs = model->saved->lora;
    bool ok = !ours == !theirs || error_set(error, "%s.lora is %s, and was %s", model->key,
                                            ours ? "on" : "off", ours ? "off" : "on");
    for (size_t i = 0; ok && ours && i < COUNT_OF(settings); i++) {
        const json_t *is = json_object_get(ours, settings[i]);
        const json_t *was = json_object_get(theirs, settings[i]);
        ok = json_equal(is, was) ||
             error_set(error, "%s.lora.%s is %s, and was %s", model->key, settings[i],
                       document_excerpt(is).text, document_excerpt(was).text);
    }
    if (ok && ours && input_changed(resumption, parent, model->path_key))
        ok = error_set(error, "%s is not the base that the adapters were trained on",
                       model->path_key);
    if (ok && differs(json_object_get(theirs, "base_seed"), json_object_get(ours, "base_seed")))
        ok = error_set(error, "seed gives another random base than the adapters were trained on");
    bool was_quantized = json_object_get(theirs, "base_quantize");
    if (ok && was_quantized != (json_object_get(ours, "base_quantize") != NULL))
        ok = error_set(error, "%s.quantize was %s when the adapters were trained", model->key,
                       was_quantized ? "nf4" : "none");
    json_decref(ours);
    return ok;
}

static bool check_model(const struct resumption *resumption, const struct checkpoint *parent,
                        const struct trained_model *model, struct error *error) {
    const struct job *job = &resumption->job;
    const struct store *store = job_trained_store(job, model->index);
    const struct setup *setup = resumption->setup;
    if (!model->saved && model->index == setup->models.critic)
        return error_set(error, "algorithm.advantage is gae, and there was no critic");
    if (!model->saved)
        return error_set(error, "task is %s, and what was trained is a %s model",
                         task_name(setup->config.task), parent->models[0].name);
    if (store->averaged != (model->saved->arrays > SAVED_AVERAGE))
        return error_set(error, "training.ema is %s, and was %s", store->averaged ? "on" : "off",
                         store->averaged ? "off" : "on");
    struct layout layout = store_layout(job, store);
    return check_adapters(resumption, parent, model, error) &&
           (saved_model_fits(model->saved, &layout) ||
            error_set(error, "%s has another shape", model->path_key));
}

bool fork_check(const struct resumption *resumption, const struct checkpoint *parent,
                struct error *error) {
    const struct setup *setup = resumption->setup;
    for (int32_t index = 0; index < setup->job.model_count; index++) {
        struct trained_model model = trained_model_of(setup, index, parent);
        if (job_trained_store(&setup->job, index) &&
            !check_model(resumption, parent, &model, error))
            return error_hint(error, "restore that; or give the checkpoint as model, to go on from "
                                     "its weights with a new optimizer");
    }
    if (resumption->at.step <= setup->config.training.steps)
        return true;
    error_set(error, "it is at step %lld, and training.%s ends this job at step %lld",
              (long long)resumption->at.step,
              setup->config.training.epochs == CONFIG_AUTO ? "steps" : "epochs",
              (long long)setup->config.training.steps);
    return error_hint(error, "a fork counts the steps before it: raise training.steps");
}

static void warn(struct resumption *resumption, json_t *text) {
    json_array_append_new(resumption->warnings, text);
}

// The same rows with other tokens keep their place. An earlier release knew only their tokens.
static void adapt_cursor(struct resumption *resumption, const struct checkpoint *parent,
                         const char *key, struct cursor *cursor) {
    char *rows = text_format("%s.rows", key);
    if (recorded_input(parent, key) &&
        input_changed(resumption, parent, recorded_input(parent, rows) ? rows : key)) {
        *cursor = (struct cursor){0};
        if (json_object_get(resumption->inputs, key))
            warn(resumption, json_sprintf("%s has other rows than the job of resume_from had, so "
                                          "they are taken from their start",
                                          key));
    }
    free(rows);
}

static void warn_of_new_order(struct resumption *resumption, const struct checkpoint *parent) {
    const struct config *config = &resumption->setup->config;
    size_t first = !config->data.shuffle; // the seed orders only rows that are shuffled
    if (resumption->at.rows.position &&
        any_key_changed(config, parent, order_keys + first, COUNT_OF(order_keys) - first))
        warn(resumption, json_string("seed or data.shuffle has changed the rows' order, so the "
                                     "rest of this epoch repeats some and leaves out others"));
}

static void warn_of_replaced_weights(struct resumption *resumption,
                                     const struct checkpoint *parent) {
    static const char *const names[] = {"model.path", "model.adapter", "critic.path",
                                        "critic.adapter"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (json_object_get(resumption->inputs, names[i]) &&
            input_changed(resumption, parent, names[i]))
            warn(resumption, json_sprintf("%s has changed, but the weights that are trained come "
                                          "from resume_from",
                                          names[i]));
}

void fork_adapt(struct resumption *resumption, const struct checkpoint *parent) {
    const struct config *config = &resumption->setup->config;
    struct position *at = &resumption->at;
    adapt_cursor(resumption, parent, "data.train", &at->rows);
    adapt_cursor(resumption, parent, "data.pretrain", &at->pretrain_rows);
    warn_of_new_order(resumption, parent);
    resumption->drops_lookahead =
        any_key_changed(config, parent, sampling_keys, COUNT_OF(sampling_keys)) ||
        input_changed(resumption, parent, "data.train");
    if (resumption->drops_lookahead && lookahead_file_exists(parent))
        warn(resumption, json_string("generation or the rows that come next have changed, so the "
                                     "samples begun for later steps are drawn again"));

    bool adapts_scale = config->dtype == DTYPE_FP16 && config->training.loss_scale.dynamic;
    struct loss_scale initial = loss_scale_initial(config);
    if (adapts_scale ? any_key_changed(config, parent, loss_scale_keys, COUNT_OF(loss_scale_keys))
                     : at->loss_scale.value != initial.value)
        at->loss_scale = initial;
    if (config->algorithm.kl_target == 0 || at->kl_coef == 0 ||
        any_key_changed(config, parent, kl_keys, COUNT_OF(kl_keys)))
        at->kl_coef = config->algorithm.kl_coef;

    warn_of_replaced_weights(resumption, parent);
    if (at->step == config->training.steps)
        warn(resumption, json_sprintf("resume_from is at this job's last step, %lld, so nothing is "
                                      "trained; a fork counts the steps before it",
                                      (long long)at->step));
}
