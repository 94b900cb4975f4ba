// From the configuration's models to stores, sharing every one that is frozen.
#include "coordinator/setup/models.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "common/checkpoint/weight_source.h"
#include "common/weights/architecture.h"
#include "common/weights/model_config.h"
#include "coordinator/text/chat.h"

// A model as the configuration asks for it.
struct model_spec {
    const char *name, *key;
    struct config_model model;
    enum head_kind head;
    bool trained;
};

const struct config *models_earlier_job(const struct model_search *search, const char *path) {
    for (size_t i = 0; i < search->earlier_count; i++) {
        const char *folder = search->earlier[i].output_dir;
        if (text_starts_with(path, folder) && path[strlen(folder)] == '/')
            return &search->earlier[i];
    }
    return NULL;
}

// The earlier job that has yet to write `path`, if there is one.
static const struct config *writer_of(const struct model_search *search, const char *path) {
    return path_exists(path) ? NULL : models_earlier_job(search, path);
}

static bool find_folder(const struct model_search *search, const char *name, bool with_weights,
                        char folder[PATH_MAX], struct error *error) {
    char *found = NULL;
    if (name[0] != '/' &&
        !hub_model_at(name, with_weights ? HUB_WITH_WEIGHTS : HUB_WITHOUT_WEIGHTS,
                      &search->first_start->commits, &found, search->progress, error))
        return false;
    snprintf(folder, PATH_MAX, "%s", found ? found : name);
    free(found);
    if (path_is_folder(folder))
        return true;
    error_set(error, "%s is not a folder", folder);
    return error_hint(error, "give the folder that holds config.json, or a name on the hub");
}

// Replaces a model that is still to be written with the one that it will be made from.
static bool substitute_source(const struct model_search *search, struct config_model *model) {
    const struct config *writer = writer_of(search, model->path);
    if (!writer)
        return false;
    struct config_model source = writer->model;
    substitute_source(search, &source);
    model->path = source.path;
    model->tokenizer = model->tokenizer ? model->tokenizer : source.tokenizer;
    model->eos_token = model->eos_token ? model->eos_token : source.eos_token;
    model->chat_template = model->chat_template ? model->chat_template : source.chat_template;
    return true;
}

static struct tokenizer *open_tokenizer(const struct model_search *search,
                                        struct config_model model, struct error *error) {
    substitute_source(search, &model);
    struct config_model source = {.path = model.tokenizer ? model.tokenizer : model.path};
    substitute_source(search, &source);
    struct tokenizer_overrides overrides = {model.eos_token, model.chat_template,
                                            model.chat_template_kwargs};
    char folder[PATH_MAX];
    if (!find_folder(search, source.tokenizer ? source.tokenizer : source.path, false, folder,
                     error))
        return NULL;
    struct tokenizer *tokenizer = tokenizer_open(folder, &overrides, error);
    if (tokenizer)
        chat_set_clock(tokenizer, search->first_start->clock);
    return tokenizer;
}

// Opening a reader checks every tensor. It is closed again at once: the weights are shardd's to
// read.
static bool check_files(struct weight_source *reader, bool *has_head) {
    *has_head |= weight_source_has_scalar_head(reader);
    weight_source_close(reader);
    return reader != NULL;
}

static bool describe_adapters(const struct model_search *search, const struct config_model *model,
                              struct store *store, bool *has_head, struct error *error) {
    const struct config_lora *lora = &model->lora;
    if (!model->adapter || writer_of(search, model->adapter))
        return !lora->rank ||
               lora_resolve(&store->shape, (int32_t)lora->rank, (float)lora->alpha,
                            lora->targets.items, lora->targets.count, &store->lora, error);
    if (!find_folder(search, model->adapter, true, store->adapter_folder, error) ||
        !check_files(
            weight_source_open_adapter(store->adapter_folder, &store->shape, &store->lora, error),
            has_head))
        return false;
    if (!lora->rank || lora->rank == store->lora.rank)
        return true;
    error_set(error, "the adapter has rank %d, and lora.rank is %lld", store->lora.rank,
              (long long)lora->rank);
    return error_hint(error, "leave lora out to go on training the adapter as it is");
}

// A checkpoint of a LoRA job stands for its base model, with the checkpoint as the adapter. The
// texts in `spec` then last until `checkpoint` is closed.
static bool unfold_checkpoint(const struct model_search *search,
                              const struct checkpoint *checkpoint, struct model_spec *spec,
                              struct error *error) {
    const struct saved_model *saved = &checkpoint->models[0];
    if (search->config->task == TASK_EXPORT)
        spec->head = saved->head;
    if (!saved->lora)
        return true;
    const char *base = json_string_value(json_object_get(saved->lora, "base"));
    const json_t *seed = json_object_get(saved->lora, "base_seed");
    if (spec->model.adapter) {
        error_set(error, "%s holds an adapter already", checkpoint->folder);
        return error_hint(error, "merge that one first, with the task \"export\"");
    }
    if (!base || !path_is_folder(base)) {
        error_set(error, "%s holds adapters for %s, which is not there", checkpoint->folder,
                  base ? base : "a model");
        return error_hint(error, "give the base model as path, and the checkpoint as adapter");
    }
    if (seed && json_integer_value(seed) != search->config->seed) {
        error_set(error, "%s holds adapters for random weights of another seed",
                  checkpoint->folder);
        return error_hint(error, "set seed to %lld", json_integer_value(seed));
    }
    spec->model.adapter = spec->model.path;
    spec->model.path = base;
    spec->model.init = seed ? INIT_RANDOM : INIT_PRETRAINED;
    return true;
}

static bool describe_folder(const struct model_search *search, struct model_spec spec,
                            struct store *store, struct error *error) {
    bool pending = substitute_source(search, &spec.model), has_head = false;
    store->random = spec.model.init == INIT_RANDOM;
    bool with_weights = !store->random && !pending && !search->without_weights;
    // The shape comes first, so that no weights are downloaded for a model that is then refused.
    if (!find_folder(search, spec.model.path, false, store->folder, error) ||
        !shape_read(store->folder, spec.head, &store->shape, error) ||
        (with_weights &&
         !(find_folder(search, spec.model.path, true, store->folder, error) &&
           check_files(weight_source_open(store->folder, &store->shape, error), &has_head))) ||
        !describe_adapters(search, &spec.model, store, &has_head, error))
        return false;
    if (spec.head == HEAD_LOGITS || spec.trained || has_head || !with_weights)
        return true;
    error_set(error, "%s has no score head, so it is not a reward model", store->folder);
    return error_hint(error, "train one first with the task \"reward\"");
}

static bool is_reward_model(const struct model_search *search, struct model_spec spec) {
    spec.head = HEAD_SCALAR;
    return spec.model.init != INIT_RANDOM && !search->without_weights &&
           !writer_of(search, spec.model.path) &&
           describe_folder(search, spec, &(struct store){0}, &(struct error){0});
}

static bool describe(const struct model_search *search, struct model_spec spec, struct store *store,
                     struct error *error) {
    if (search->config->task == TASK_EXPORT && is_reward_model(search, spec))
        spec.head = HEAD_SCALAR;
    if (spec.model.init == INIT_RANDOM || !checkpoint_is_in(spec.model.path))
        return describe_folder(search, spec, store, error);
    struct checkpoint *checkpoint = checkpoint_open(spec.model.path, error);
    bool ok = checkpoint && unfold_checkpoint(search, checkpoint, &spec, error) &&
              describe_folder(search, spec, store, error);
    checkpoint_close(checkpoint);
    return ok;
}

// Adapters bring a scalar head of their own, so a base with any head will do for them.
static int32_t add_store(struct job *job, const struct store *store, bool any_head) {
    for (int32_t i = 0; !store->trainable && !store->lora.rank && i < job->store_count; i++) {
        const struct store *other = &job->stores[i];
        if (!other->trainable && !other->lora.rank && other->random == store->random &&
            strcmp(other->folder, store->folder) == 0 &&
            (any_head || other->shape.head == store->shape.head))
            return i;
    }
    job->stores[job->store_count] = *store;
    return job->store_count++;
}

static bool add_model(const struct model_search *search, struct model_spec spec, struct job *job,
                      int32_t *index, struct error *error) {
    struct store top = {.trainable = spec.trained};
    if (job->model_count == MAX_MODELS) {
        error_set(error,
                  "%s: a job can have %d models at most, policy, reference and critic included",
                  spec.key, MAX_MODELS);
        return error_hint(error, "serve some of the reward models by url or command");
    }
    if (!describe(search, spec, &top, error))
        return error_context(error, "%s", spec.key);
    top.averaged = spec.trained && job->model_count == 0 && search->config->training.ema > 0;

    *index = job->model_count++;
    struct job_model *model = &job->models[*index];
    snprintf(model->name, sizeof model->name, "%s", spec.name);
    model->adapters = NONE;
    if (!top.lora.rank) {
        model->base = add_store(job, &top, false);
        return true;
    }
    struct store base = {.shape = top.shape, .random = top.random};
    memcpy(base.folder, top.folder, sizeof base.folder);
    model->base = add_store(job, &base, spec.head == HEAD_SCALAR);
    model->adapters = add_store(job, &top, false);
    return true;
}

static int32_t vocabulary_of(const struct job *job, int32_t model) {
    return job->stores[job->models[model].base].shape.vocabulary;
}

static void add_end_token(struct models *models, const struct job *job, int32_t token) {
    struct end_tokens *tokens = &models->end_tokens;
    if (!end_tokens_include(tokens, token) && token >= 0 &&
        token < vocabulary_of(job, models->primary) && tokens->count < MAX_END_TOKENS)
        tokens->ids[tokens->count++] = token;
}

static bool add_primary(struct models *models, const struct model_search *search, struct job *job,
                        struct error *error) {
    const struct config *config = search->config;
    bool reward = config->task == TASK_REWARD;
    struct model_spec spec = {reward ? "reward" : "policy", "model", config->model,
                              reward ? HEAD_SCALAR : HEAD_LOGITS, task_trains(config->task)};
    if (!add_model(search, spec, job, &models->primary, error))
        return false;
    models->tokenizer = open_tokenizer(search, config->model, error);
    struct end_tokens listed;
    if (!models->tokenizer || !end_tokens_read(job->stores[0].folder, &listed, error))
        return error_context(error, "model");
    add_end_token(models, job, tokenizer_end_token(models->tokenizer));
    for (int32_t i = 0; i < listed.count; i++)
        add_end_token(models, job, listed.ids[i]);
    if (task_is_rl(config->task) || config->task == TASK_GENERATE)
        job->generator = models->primary;
    return true;
}

// Whether each id stands for the same text. How text is split into them may differ, as it does when
// one of the two has an ordinary token for its end token.
static bool same_vocabulary(const struct tokenizer *one, const struct tokenizer *other) {
    struct buffer ours = {0}, theirs = {0};
    bool same = tokenizer_size(one) == tokenizer_size(other);
    for (int32_t id = 0; same && id < tokenizer_size(one); id++) {
        ours.bytes = theirs.bytes = 0;
        tokenizer_decode(one, &id, 1, DECODE_KEEP_SPECIAL, &ours);
        tokenizer_decode(other, &id, 1, DECODE_KEEP_SPECIAL, &theirs);
        same = ours.bytes == theirs.bytes && memcmp(ours.data, theirs.data, ours.bytes) == 0;
    }
    buffer_free(&ours);
    buffer_free(&theirs);
    return same;
}

// The reference and the critic read the policy's own ids, position for position.
static bool add_sharing_tokens(const struct models *models, const struct model_search *search,
                               struct model_spec spec, struct job *job, int32_t *index,
                               struct error *error) {
    if (!add_model(search, spec, job, index, error))
        return false;
    INVARIANT(spec.model.path && search->config->model.path);
    if (strcmp(spec.model.path, search->config->model.path) == 0)
        return true;
    struct tokenizer *tokenizer = open_tokenizer(search, spec.model, error);
    if (!tokenizer)
        return error_context(error, "%s", spec.key);
    bool same = same_vocabulary(tokenizer, models->tokenizer);
    tokenizer_close(tokenizer);
    if (same && (spec.head == HEAD_SCALAR ||
                 vocabulary_of(job, *index) >= vocabulary_of(job, models->primary)))
        return true;
    error_set(error, "%s: %s has another vocabulary than the policy, whose tokens it must read",
              spec.key, spec.model.path);
    return error_hint(
        error, "set %s to a model with the policy's tokenizer, such as the policy's own", spec.key);
}

static bool add_reference(struct models *models, const struct model_search *search, struct job *job,
                          struct error *error) {
    const struct config *config = search->config;
    if (config->task != TASK_DPO && !(task_is_rl(config->task) && config->algorithm.kl_coef > 0))
        return true;
    struct model_spec spec = {"reference", "reference",
                              config->reference.path ? config->reference : config->model,
                              HEAD_LOGITS, false};
    spec.model.lora.rank = 0; // fresh adapters change nothing
    return add_sharing_tokens(models, search, spec, job, &models->reference, error);
}

static bool add_reward_models(struct models *models, const struct model_search *search,
                              struct job *job, struct error *error) {
    const struct config_rewards *rewards = &search->config->rewards;
    enum task task = search->config->task;
    bool rewarded = task_is_rl(task) || task == TASK_GENERATE || task == TASK_SCORE;
    for (size_t i = 0; rewarded && i < rewards->count; i++) {
        if (rewards->items[i].form != FORM_MODEL)
            continue;
        char name[NAME_BYTES] = "reward", key[NAME_BYTES];
        if (models->reward_model_count)
            snprintf(name, sizeof name, "reward.%d", models->reward_model_count);
        snprintf(key, sizeof key, "rewards.%zu.model", i);
        struct reward_model reward_model = {.reward = (int)i};
        struct model_spec spec = {name, key, rewards->items[i].model, HEAD_SCALAR, false};
        if (!add_model(search, spec, job, &reward_model.model, error))
            return false;
        reward_model.tokenizer = open_tokenizer(search, spec.model, error);
        if (!reward_model.tokenizer)
            return error_context(error, "%s", key);
        reward_model.same_tokens =
            models->tokenizer &&
            tokenizer_digest(reward_model.tokenizer) == tokenizer_digest(models->tokenizer) &&
            chat_digest(reward_model.tokenizer) == chat_digest(models->tokenizer);
        models->reward_models[models->reward_model_count++] = reward_model;
    }
    return true;
}

static bool add_critic(struct models *models, const struct model_search *search, struct job *job,
                       struct error *error) {
    const struct config *config = search->config;
    if (!task_is_rl(config->task) || config->algorithm.advantage != ADVANTAGE_GAE)
        return true;
    struct model_spec spec = {"critic", "critic", config->critic.model, HEAD_SCALAR, true};
    if (!spec.model.path && models->reward_model_count) {
        spec.model = config->rewards.items[models->reward_models[0].reward].model;
    } else if (!spec.model.path) {
        spec.model = config->model;
        spec.model.adapter = NULL;
    }
    if (config->critic.model.init == INIT_RANDOM)
        spec.model.init = INIT_RANDOM;
    spec.model.lora = config->critic.model.lora;
    if (config->critic.model.adapter)
        spec.model.adapter = config->critic.model.adapter;
    return add_sharing_tokens(models, search, spec, job, &models->critic, error);
}

bool models_open(struct models *models, const struct model_search *search, struct job *job,
                 struct error *error) {
    *models = (struct models){.primary = NONE, .reference = NONE, .critic = NONE};
    job->generator = NONE;
    return (!search->config->model.path || add_primary(models, search, job, error)) &&
           add_reference(models, search, job, error) &&
           add_reward_models(models, search, job, error) && add_critic(models, search, job, error);
}

void models_close(struct models *models) {
    tokenizer_close(models->tokenizer);
    for (int i = 0; i < models->reward_model_count; i++)
        tokenizer_close(models->reward_models[i].tokenizer);
    *models = (struct models){0};
}

bool models_save_settings(const struct models *models, const struct job *job, int32_t model,
                          const char *folder, struct error *error) {
    const struct store *store = job_trained_store(job, model);
    struct weights_export export = {.folder = folder,
                                    .shape = &store->shape,
                                    .dtype = job->dtype,
                                    .source_folder = store->folder,
                                    .end_tokens = models->end_tokens};
    return model_config_write(&export, error) && tokenizer_save(models->tokenizer, folder, error);
}
