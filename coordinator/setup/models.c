// From the configuration's models to stores, sharing every one that is frozen.
#include "coordinator/setup/models.h"

#include <stdio.h>
#include <string.h>

#include "common/base/number.h"
#include "common/model/positions.h"
#include "common/weights/architecture.h"
#include "coordinator/setup/generation_settings.h"
#include "coordinator/text/chat.h"

// Adapters bring a scalar head of their own, so a base with any head will do for them.
static int32_t add_store(struct job *job, const struct store *store, bool any_head) {
    for (int32_t i = 0; !store->trainable && !store->lora.rank && i < job->store_count; i++) {
        const struct store *other = &job->stores[i];
        if (!other->trainable && !other->lora.rank && other->random == store->random &&
            other->quantized == store->quantized && strcmp(other->folder, store->folder) == 0 &&
            strcmp(other->adapter_folder, store->adapter_folder) == 0 &&
            (any_head || other->shape.head == store->shape.head))
            return i;
    }
    job->stores[job->store_count] = *store;
    return job->store_count++;
}

static bool add_model(const struct model_search *search, struct model_spec spec, struct job *job,
                      struct model_files *files, int32_t *index, struct error *error) {
    if (job->model_count == MAX_MODELS) {
        error_set(error,
                  "%s: a job can have %d models at most, policy, reference and critic included",
                  spec.key, MAX_MODELS);
        return error_hint(error, "serve some of the reward models by url or command");
    }
    if (!model_files_find(search, spec, files, error))
        return error_context(error, "%s", spec.key);
    struct store top = files->top;
    top.averaged = spec.trained && job->model_count == 0 && search->config->training.ema > 0;
    struct store base = top;
    if (top.lora.rank) {
        base = (struct store){.shape = top.shape, .random = top.random};
        memcpy(base.folder, top.folder, sizeof base.folder);
    }
    base.quantized = files->quantized;
    memcpy(base.adapter_folder, files->base_adapter, sizeof base.adapter_folder);

    *index = job->model_count++;
    struct job_model *model = &job->models[*index];
    snprintf(model->name, sizeof model->name, "%s", spec.name);
    model->base = add_store(job, &base, top.lora.rank && spec.head == HEAD_SCALAR);
    model->adapters = top.lora.rank ? add_store(job, &top, false) : NONE;
    return true;
}

static void warn_of_export(const struct model_search *search, const char *key,
                           const struct model_shape *shape, bool lacks_tower) {
    if (shape->head == HEAD_SCALAR && !architecture_has_classifier(shape))
        models_warn(search,
                    "%s: transformers has no ForSequenceClassification class for %s, so it will "
                    "not load this model's export with its score head; Baton will",
                    key, architecture_name(shape));
    if (lacks_tower)
        models_warn(search,
                    "%s: only the language model has weights, so the export will lack the vision "
                    "tower's, which transformers then draws at random",
                    key);
}

static bool read_origin(struct model_origin *origin, const struct model_search *search,
                        const char *key, const struct model_files *files, struct error *error) {
    const struct store *top = &files->top;
    bool with_weights = !top->random && !files->pending && !search->without_weights;
    origin->carried = carried_open(top->folder, &top->shape, with_weights, error);
    if (!origin->carried)
        return false;
    bool carries_none = top->random || (with_weights && !carried_has_tensors(origin->carried));
    if (top->trainable || search->config->task == TASK_EXPORT)
        warn_of_export(search, key, &top->shape, top->shape.wrapper && carries_none);
    bool scalar = top->shape.head == HEAD_SCALAR;
    origin->score_at = scalar ? SCORE_AT_END_TOKEN : SCORE_AT_AUTO;
    return model_config_read(&origin->config, top->folder, top->adapter_folder, error) &&
           (!scalar || top->trainable || score_at_read(top, &origin->score_at, error));
}

static int32_t vocabulary_of(const struct job *job, int32_t model) {
    return job->stores[job->models[model].base].shape.vocabulary;
}

static void add_end_token(struct models *models, const struct model_search *search,
                          const struct job *job, int32_t token) {
    struct end_tokens *tokens = &models->end_tokens;
    if (end_tokens_include(tokens, token) || token < 0 ||
        token >= vocabulary_of(job, models->primary))
        return;
    if (tokens->count < MAX_END_TOKENS)
        tokens->ids[tokens->count++] = token;
    else
        models_warn(search, "model: the end token %d is left out, being past the limit of %d",
                    token, MAX_END_TOKENS);
}

static bool add_primary(struct models *models, const struct model_search *search, struct job *job,
                        struct error *error) {
    const struct config *config = search->config;
    bool reward = config->task == TASK_REWARD;
    struct model_spec spec = {.name = reward ? "reward" : "policy",
                              .key = "model",
                              .model = config->model,
                              .head = reward ? HEAD_SCALAR : HEAD_LOGITS,
                              .trained = task_trains(config->task) && !config->only_evaluates};
    struct model_files files = {0};
    if (!add_model(search, spec, job, &files, &models->primary, error))
        return false;
    struct model_origin *origin = &models->origins[models->primary];
    if (!model_files_tokenizer(search, spec, &models->tokenizer, error) ||
        !read_origin(origin, search, spec.key, &files, error))
        return error_context(error, "model");
    if (models->tokenizer)
        add_end_token(models, search, job, tokenizer_end_token(models->tokenizer));
    for (int32_t i = 0; i < origin->config.end_tokens.count; i++)
        add_end_token(models, search, job, origin->config.end_tokens.ids[i]);
    if (task_is_rl(config->task) || config->task == TASK_GENERATE || config->task == TASK_SERVE) {
        job->generator = models->primary;
        generation_settings_check(search, origin->config.generation);
    }
    return true;
}

// Each id must stand for the same token. How text is split into them may differ, as it does when
// one of the two has an ordinary token for its end token.
static bool check_tokens(const struct tokenizer *theirs, const struct tokenizer *ours,
                         struct error *error) {
    for (int32_t id = 0; id < larger(tokenizer_size(theirs), tokenizer_size(ours)); id++)
        if (strcmp(tokenizer_name(theirs, id), tokenizer_name(ours, id)) != 0)
            return error_set(error, "token %d is \"%s\" there, and \"%s\" in the policy", id,
                             tokenizer_name(theirs, id), tokenizer_name(ours, id));
    return true;
}

static bool check_vocabulary(const struct models *models, const struct model_search *search,
                             struct model_spec spec, int32_t rows, int32_t needed_rows,
                             struct error *error) {
    INVARIANT(spec.model.path && search->config->model.path);
    bool same = true;
    if (models->tokenizer && strcmp(spec.model.path, search->config->model.path) != 0) {
        struct tokenizer *tokenizer;
        if (!model_files_tokenizer(search, spec, &tokenizer, error))
            return error_context(error, "%s", spec.key);
        same = !tokenizer || check_tokens(tokenizer, models->tokenizer, error);
        tokenizer_close(tokenizer);
    }
    if (same && rows >= needed_rows)
        return true;
    if (same)
        error_set(error, "it embeds %d tokens, and needs %d", rows, needed_rows);
    error_context(error, "%s: %s has another vocabulary than the policy, whose tokens it must read",
                  spec.key, spec.model.path);
    return error_hint(error, "set %s to a model with the policy's tokenizer", spec.key);
}

// The reference, the teacher and the critic read the policy's own ids, position for position. The
// model must have an embedding for each of the first `needed_rows`.
static bool add_sharing_tokens(struct models *models, const struct model_search *search,
                               struct model_spec spec, int32_t needed_rows, struct job *job,
                               int32_t *index, struct error *error) {
    struct model_files files = {0};
    if (!add_model(search, spec, job, &files, index, error))
        return false;
    if (spec.trained && !read_origin(&models->origins[*index], search, spec.key, &files, error))
        return error_context(error, "%s", spec.key);
    return check_vocabulary(models, search, spec, vocabulary_of(job, *index), needed_rows, error);
}

// An evaluation of RL measures neither KL nor values.
static bool trains_by_rl(const struct config *config) {
    return task_is_rl(config->task) && !config->only_evaluates;
}

static bool add_reference(struct models *models, const struct model_search *search, struct job *job,
                          struct error *error) {
    const struct config *config = search->config;
    if (config->task != TASK_DPO && !(trains_by_rl(config) && config->algorithm.kl_coef > 0))
        return true;
    struct model_spec spec = {.name = "reference",
                              .key = "reference",
                              .model = config->reference.path ? config->reference : config->model,
                              .head = HEAD_LOGITS};
    spec.model.lora.rank = 0; // fresh adapters change nothing
    if (config->reference.quantize != QUANTIZE_AUTO)
        spec.model.quantize = config->reference.quantize;
    return add_sharing_tokens(models, search, spec, vocabulary_of(job, models->primary), job,
                              &models->reference, error);
}

// Models of one family pad their embeddings differently, so only the tokenizer's ids need a row.
static bool add_teacher(struct models *models, const struct model_search *search, struct job *job,
                        struct error *error) {
    const struct config *config = search->config;
    if (!config->teacher.path)
        return true;
    struct model_spec spec = {
        .name = "teacher", .key = "teacher", .model = config->teacher, .head = HEAD_LOGITS};
    int64_t tokens = models->tokenizer ? tokenizer_size(models->tokenizer) : 0;
    int64_t rows = smaller(tokens, vocabulary_of(job, models->primary));
    return add_sharing_tokens(models, search, spec, (int32_t)rows, job, &models->teacher, error);
}

static bool add_reward_model(struct models *models, const struct model_search *search, int reward,
                             struct job *job, struct error *error) {
    char name[NAME_BYTES] = "reward", key[NAME_BYTES];
    if (models->reward_model_count)
        snprintf(name, sizeof name, "reward.%d", models->reward_model_count);
    snprintf(key, sizeof key, "rewards.%d.model", reward);
    struct model_spec spec = {.name = name,
                              .key = key,
                              .model = search->config->rewards.items[reward].model,
                              .head = HEAD_SCALAR};
    struct model_files files = {0};
    int32_t index;
    if (!add_model(search, spec, job, &files, &index, error))
        return false;
    struct reward_model *added = &models->reward_models[models->reward_model_count++];
    *added = (struct reward_model){.reward = reward, .model = index};
    if (!model_files_tokenizer(search, spec, &added->tokenizer, error) ||
        (added->tokenizer && !scoring_position_choose(&added->position, search, &spec, &files,
                                                      added->tokenizer, error)))
        return error_context(error, "%s", key);
    added->same_tokens =
        models->tokenizer && added->tokenizer && !added->position.at_last_token &&
        tokenizer_digest(added->tokenizer) == tokenizer_digest(models->tokenizer) &&
        chat_digest(added->tokenizer) == chat_digest(models->tokenizer);
    return true;
}

static bool add_reward_models(struct models *models, const struct model_search *search,
                              struct job *job, struct error *error) {
    const struct config_rewards *rewards = &search->config->rewards;
    enum task task = search->config->task;
    bool rewarded = task_is_rl(task) || task == TASK_GENERATE || task == TASK_SCORE;
    for (size_t i = 0; rewarded && i < rewards->count; i++)
        if (rewards->items[i].form == FORM_MODEL &&
            !add_reward_model(models, search, (int)i, job, error))
            return false;
    return true;
}

static bool add_critic(struct models *models, const struct model_search *search, struct job *job,
                       struct error *error) {
    const struct config *config = search->config;
    if (!trains_by_rl(config) || config->algorithm.advantage != ADVANTAGE_GAE)
        return true;
    struct model_spec spec = {.name = "critic",
                              .key = "critic",
                              .model = config->critic.model,
                              .head = HEAD_SCALAR,
                              .trained = true};
    if (!spec.model.path && models->reward_model_count) {
        spec.model = config->rewards.items[models->reward_models[0].reward].model;
    } else if (!spec.model.path) {
        spec.model = config->model;
        spec.model.adapter = NULL;
        spec.base_adapter = config->critic.model.init == INIT_RANDOM ? NULL : config->model.adapter;
    }
    if (config->critic.model.init == INIT_RANDOM)
        spec.model.init = INIT_RANDOM;
    spec.model.lora = config->critic.model.lora;
    if (config->critic.model.adapter)
        spec.model.adapter = config->critic.model.adapter;
    bool trains_whole = !spec.model.lora.rank && !spec.model.adapter;
    if (config->critic.model.quantize != QUANTIZE_AUTO)
        spec.model.quantize = config->critic.model.quantize;
    else if (!config->critic.model.path && trains_whole)
        spec.model.quantize = QUANTIZE_NONE;
    return add_sharing_tokens(models, search, spec, 0, job, &models->critic, error);
}

bool models_open(struct models *models, const struct model_search *search, struct job *job,
                 struct error *error) {
    *models = (struct models){.primary = NONE, .reference = NONE, .teacher = NONE, .critic = NONE};
    job->generator = NONE;
    return (!search->config->model.path || add_primary(models, search, job, error)) &&
           add_reference(models, search, job, error) && add_teacher(models, search, job, error) &&
           add_reward_models(models, search, job, error) && add_critic(models, search, job, error);
}

void models_close(struct models *models) {
    tokenizer_close(models->tokenizer);
    for (int i = 0; i < models->reward_model_count; i++) {
        tokenizer_close(models->reward_models[i].tokenizer);
        scoring_position_free(&models->reward_models[i].position);
    }
    for (int i = 0; i < MAX_MODELS; i++) {
        model_config_free(&models->origins[i].config);
        carried_close(models->origins[i].carried);
    }
    *models = (struct models){0};
}

static bool trains_token(const struct example *example, int32_t token) {
    for (const struct sample *sample = example->samples;
         sample < example->samples + example->sample_count; sample++)
        for (size_t i = 0; i < sample->spans.count; i++) {
            struct span span = sample->spans.items[i];
            for (int32_t at = span.start; span.trained && at < span.end; at++)
                if (sample->tokens.items[at] == token)
                    return true;
        }
    return false;
}

bool models_learn_end_of_turn(struct models *models, const struct model_search *search,
                              const struct job *job, const struct dataset *rows,
                              struct error *error) {
    int32_t token = chat_end_of_turn(models->tokenizer);
    if (token == TOKEN_NONE || end_tokens_include(&models->end_tokens, token))
        return true;
    bool found = false;
    for (int64_t i = 0; !found && i < dataset_counts(rows)->kept; i++) {
        struct example example;
        if (!dataset_example(rows, i, &example, error))
            return false;
        found = trains_token(&example, token);
        example_free(&example);
    }
    if (found)
        add_end_token(models, search, job, token);
    return true;
}

void models_warn_of_long_factors(const struct job *job, json_t *warnings) {
    for (int32_t model = 0; model < job->model_count; model++) {
        const struct model_shape *shape = &job->stores[job->models[model].base].shape;
        const struct attention_shape *attention = &shape_of_layer(shape, 0)->attention;
        if (!rotary_uses_long_factors(attention, job->plan.max_positions))
            continue;
        json_t *warning =
            json_sprintf("the %s uses its rope's long_factor for every sequence, since one may "
                         "have %d tokens; transformers uses short_factor for those of up to %d",
                         job->models[model].name, job->plan.max_positions,
                         attention->rotary_scaling.original_positions);
        json_array_append_new(warnings, warning);
    }
}

static bool save_settings(const struct models *models, const struct job *job, int32_t model,
                          const char *folder, bool is_adapter, struct error *error) {
    const struct model_origin *origin = &models->origins[model];
    struct model described = job_model(job, model);
    struct config_export export = {.folder = folder,
                                   .shape = &described.shape,
                                   .dtype = job->dtype,
                                   .end_tokens = models->end_tokens,
                                   .keeps_padding = described.shape.head == HEAD_SCALAR &&
                                                    origin->score_at != SCORE_AT_END_TOKEN,
                                   .is_adapter = is_adapter};
    return model_config_write(&origin->config, &export, error) &&
           (is_adapter || carried_write(origin->carried, folder, error)) &&
           score_at_write(folder, origin->score_at, error) &&
           tokenizer_save(models->tokenizer, folder, error);
}

bool models_save_settings(const struct models *models, const struct job *job, int32_t model,
                          const char *folder, struct error *error) {
    return save_settings(models, job, model, folder, false, error);
}

bool models_save_adapter_settings(const struct models *models, const struct job *job, int32_t model,
                                  const char *folder, struct error *error) {
    return save_settings(models, job, model, folder, true, error);
}
