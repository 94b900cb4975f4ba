// From the configuration's models to stores, sharing every one that is frozen.
#include "coordinator/setup/cast.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "common/checkpoint/source.h"
#include "common/weights/architecture.h"
#include "coordinator/text/chat.h"

// A model as the configuration asks for it.
struct part_to_play {
    const char *name, *key;
    struct config_model model;
    enum head_kind head;
    bool trained;
};

const struct config *casting_owner(const struct casting *casting, const char *path) {
    for (size_t i = 0; i < casting->earlier_count; i++) {
        const char *folder = casting->earlier[i].output_dir;
        if (text_starts_with(path, folder) && path[strlen(folder)] == '/')
            return &casting->earlier[i];
    }
    return NULL;
}

// The earlier job that has yet to write `path`, if there is one.
static const struct config *writer_of(const struct casting *casting, const char *path) {
    return path_exists(path) ? NULL : casting_owner(casting, path);
}

static bool find_folder(const struct casting *casting, const char *name, bool with_weights,
                        char folder[PATH_MAX], struct error *error) {
    char *found = NULL;
    if (name[0] != '/' && !hub_model(name, with_weights ? HUB_WITH_WEIGHTS : HUB_WITHOUT_WEIGHTS,
                                     &found, casting->progress, error))
        return false;
    snprintf(folder, PATH_MAX, "%s", found ? found : name);
    free(found);
    if (path_is_folder(folder))
        return true;
    error_set(error, "%s is not a folder", folder);
    return error_hint(error, "give the folder that holds config.json, or a name on the hub");
}

// Replaces a model that is still to be written with the one that it will be made from.
static bool stand_in(const struct casting *casting, struct config_model *model) {
    const struct config *writer = writer_of(casting, model->path);
    if (!writer)
        return false;
    struct config_model source = writer->model;
    stand_in(casting, &source);
    model->path = source.path;
    model->tokenizer = model->tokenizer ? model->tokenizer : source.tokenizer;
    model->eos_token = model->eos_token ? model->eos_token : source.eos_token;
    model->chat_template = model->chat_template ? model->chat_template : source.chat_template;
    return true;
}

static struct tokenizer *open_tokenizer(const struct casting *casting, struct config_model model,
                                        struct error *error) {
    stand_in(casting, &model);
    struct config_model source = {.path = model.tokenizer ? model.tokenizer : model.path};
    stand_in(casting, &source);
    struct tokenizer_overrides overrides = {model.eos_token, model.chat_template,
                                            model.chat_template_kwargs};
    char folder[PATH_MAX];
    if (!find_folder(casting, source.tokenizer ? source.tokenizer : source.path, false, folder,
                     error))
        return NULL;
    return tokenizer_open(folder, &overrides, error);
}

// Opening a reader checks every tensor. It is closed again at once: the weights are shardd's to
// read.
static bool check_files(struct source *reader, bool *has_head) {
    *has_head |= source_has_scalar_head(reader);
    source_close(reader);
    return reader != NULL;
}

static bool describe_adapters(const struct casting *casting, const struct config_model *model,
                              struct store *store, bool *has_head, struct error *error) {
    const struct config_lora *lora = &model->lora;
    if (!model->adapter || writer_of(casting, model->adapter))
        return !lora->rank ||
               lora_resolve(&store->shape, (int32_t)lora->rank, (float)lora->alpha,
                            lora->targets.items, lora->targets.count, &store->lora, error);
    if (!find_folder(casting, model->adapter, true, store->adapter_folder, error) ||
        !check_files(source_open_adapter(store->adapter_folder, &store->shape, &store->lora, error),
                     has_head))
        return false;
    if (!lora->rank || lora->rank == store->lora.rank)
        return true;
    error_set(error, "the adapter has rank %d, and lora.rank is %lld", store->lora.rank,
              (long long)lora->rank);
    return error_hint(error, "leave lora out to go on training the adapter as it is");
}

// A checkpoint of a LoRA job stands for its base model, with the checkpoint as the adapter. The
// texts in `part` then last until `checkpoint` is closed.
static bool unfold_checkpoint(const struct casting *casting, const struct checkpoint *checkpoint,
                              struct part_to_play *part, struct error *error) {
    const struct saved_model *saved = &checkpoint->models[0];
    if (casting->config->task == TASK_EXPORT)
        part->head = saved->head;
    if (!saved->lora)
        return true;
    const char *base = json_string_value(json_object_get(saved->lora, "base"));
    const json_t *seed = json_object_get(saved->lora, "base_seed");
    if (part->model.adapter) {
        error_set(error, "%s holds an adapter already", checkpoint->folder);
        return error_hint(error, "merge that one first, with the task \"export\"");
    }
    if (!base || !path_is_folder(base)) {
        error_set(error, "%s holds adapters for %s, which is not there", checkpoint->folder,
                  base ? base : "a model");
        return error_hint(error, "give the base model as path, and the checkpoint as adapter");
    }
    if (seed && json_integer_value(seed) != casting->config->seed) {
        error_set(error, "%s holds adapters for random weights of another seed",
                  checkpoint->folder);
        return error_hint(error, "set seed to %lld", json_integer_value(seed));
    }
    part->model.adapter = part->model.path;
    part->model.path = base;
    part->model.init = seed ? INIT_RANDOM : INIT_PRETRAINED;
    return true;
}

static bool describe_folder(const struct casting *casting, struct part_to_play part,
                            struct store *store, struct error *error) {
    bool pending = stand_in(casting, &part.model), has_head = false;
    store->random = part.model.init == INIT_RANDOM;
    bool with_weights = !store->random && !pending && !casting->without_weights;
    // The shape comes first, so that no weights are downloaded for a model that is then refused.
    if (!find_folder(casting, part.model.path, false, store->folder, error) ||
        !shape_read(store->folder, part.head, &store->shape, error) ||
        (with_weights &&
         !(find_folder(casting, part.model.path, true, store->folder, error) &&
           check_files(source_open(store->folder, &store->shape, error), &has_head))) ||
        !describe_adapters(casting, &part.model, store, &has_head, error))
        return false;
    if (part.head == HEAD_LOGITS || part.trained || has_head || !with_weights)
        return true;
    error_set(error, "%s has no score head, so it is not a reward model", store->folder);
    return error_hint(error, "train one first with the task \"reward\"");
}

static bool is_reward_model(const struct casting *casting, struct part_to_play part) {
    part.head = HEAD_SCALAR;
    return part.model.init != INIT_RANDOM && !casting->without_weights &&
           !writer_of(casting, part.model.path) &&
           describe_folder(casting, part, &(struct store){0}, &(struct error){0});
}

static bool describe(const struct casting *casting, struct part_to_play part, struct store *store,
                     struct error *error) {
    if (casting->config->task == TASK_EXPORT && is_reward_model(casting, part))
        part.head = HEAD_SCALAR;
    if (part.model.init == INIT_RANDOM || !checkpoint_is_in(part.model.path))
        return describe_folder(casting, part, store, error);
    struct checkpoint *checkpoint = checkpoint_open(part.model.path, error);
    bool ok = checkpoint && unfold_checkpoint(casting, checkpoint, &part, error) &&
              describe_folder(casting, part, store, error);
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

static bool add_model(const struct casting *casting, struct part_to_play part, struct job *job,
                      int32_t *index, struct error *error) {
    struct store top = {.trainable = part.trained};
    if (job->model_count == MAX_MODELS) {
        error_set(error,
                  "%s: a job can have %d models at most, policy, reference and critic included",
                  part.key, MAX_MODELS);
        return error_hint(error, "serve some of the reward models by url or command");
    }
    if (!describe(casting, part, &top, error))
        return error_context(error, "%s", part.key);
    top.averaged = part.trained && job->model_count == 0 && casting->config->training.ema > 0;

    *index = job->model_count++;
    struct job_model *model = &job->models[*index];
    snprintf(model->name, sizeof model->name, "%s", part.name);
    model->adapters = NONE;
    if (!top.lora.rank) {
        model->base = add_store(job, &top, false);
        return true;
    }
    struct store base = {.shape = top.shape, .random = top.random};
    memcpy(base.folder, top.folder, sizeof base.folder);
    model->base = add_store(job, &base, part.head == HEAD_SCALAR);
    model->adapters = add_store(job, &top, false);
    return true;
}

static int32_t vocabulary_of(const struct job *job, int32_t model) {
    return job->stores[job->models[model].base].shape.vocabulary;
}

static void add_end_token(struct cast *cast, const struct job *job, int32_t token) {
    struct end_tokens *tokens = &cast->end_tokens;
    if (!end_tokens_include(tokens, token) && token >= 0 &&
        token < vocabulary_of(job, cast->subject) && tokens->count < MAX_END_TOKENS)
        tokens->ids[tokens->count++] = token;
}

static bool cast_subject(struct cast *cast, const struct casting *casting, struct job *job,
                         struct error *error) {
    const struct config *config = casting->config;
    bool reward = config->task == TASK_REWARD;
    struct part_to_play part = {reward ? "reward" : "policy", "model", config->model,
                                reward ? HEAD_SCALAR : HEAD_LOGITS, task_trains(config->task)};
    if (!add_model(casting, part, job, &cast->subject, error))
        return false;
    cast->tokenizer = open_tokenizer(casting, config->model, error);
    struct end_tokens listed;
    if (!cast->tokenizer || !end_tokens_read(job->stores[0].folder, &listed, error))
        return error_context(error, "model");
    add_end_token(cast, job, tokenizer_end_token(cast->tokenizer));
    for (int32_t i = 0; i < listed.count; i++)
        add_end_token(cast, job, listed.ids[i]);
    if (task_is_rl(config->task) || config->task == TASK_GENERATE)
        job->generator = cast->subject;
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
static bool add_companion(const struct cast *cast, const struct casting *casting,
                          struct part_to_play part, struct job *job, int32_t *index,
                          struct error *error) {
    if (!add_model(casting, part, job, index, error))
        return false;
    INVARIANT(part.model.path && casting->config->model.path);
    if (strcmp(part.model.path, casting->config->model.path) == 0)
        return true;
    struct tokenizer *tokenizer = open_tokenizer(casting, part.model, error);
    if (!tokenizer)
        return error_context(error, "%s", part.key);
    bool same = same_vocabulary(tokenizer, cast->tokenizer);
    tokenizer_close(tokenizer);
    if (same && (part.head == HEAD_SCALAR ||
                 vocabulary_of(job, *index) >= vocabulary_of(job, cast->subject)))
        return true;
    error_set(error, "%s: %s has another vocabulary than the policy, whose tokens it must read",
              part.key, part.model.path);
    return error_hint(
        error, "set %s to a model with the policy's tokenizer, such as the policy's own", part.key);
}

static bool cast_reference(struct cast *cast, const struct casting *casting, struct job *job,
                           struct error *error) {
    const struct config *config = casting->config;
    if (config->task != TASK_DPO && !(task_is_rl(config->task) && config->algorithm.kl_coef > 0))
        return true;
    struct part_to_play part = {"reference", "reference",
                                config->reference.path ? config->reference : config->model,
                                HEAD_LOGITS, false};
    part.model.lora.rank = 0; // fresh adapters change nothing
    return add_companion(cast, casting, part, job, &cast->reference, error);
}

static bool cast_judges(struct cast *cast, const struct casting *casting, struct job *job,
                        struct error *error) {
    const struct config_rewards *rewards = &casting->config->rewards;
    enum task task = casting->config->task;
    bool rewarded = task_is_rl(task) || task == TASK_GENERATE || task == TASK_SCORE;
    for (size_t i = 0; rewarded && i < rewards->count; i++) {
        if (rewards->items[i].form != FORM_MODEL)
            continue;
        char name[NAME_BYTES] = "reward", key[NAME_BYTES];
        if (cast->judge_count)
            snprintf(name, sizeof name, "reward.%d", cast->judge_count);
        snprintf(key, sizeof key, "rewards.%zu.model", i);
        struct judge judge = {.reward = (int)i};
        struct part_to_play part = {name, key, rewards->items[i].model, HEAD_SCALAR, false};
        if (!add_model(casting, part, job, &judge.model, error))
            return false;
        judge.tokenizer = open_tokenizer(casting, part.model, error);
        if (!judge.tokenizer)
            return error_context(error, "%s", key);
        judge.same_tokens =
            cast->tokenizer &&
            tokenizer_digest(judge.tokenizer) == tokenizer_digest(cast->tokenizer) &&
            chat_digest(judge.tokenizer) == chat_digest(cast->tokenizer);
        cast->judges[cast->judge_count++] = judge;
    }
    return true;
}

static bool cast_critic(struct cast *cast, const struct casting *casting, struct job *job,
                        struct error *error) {
    const struct config *config = casting->config;
    if (!task_is_rl(config->task) || config->algorithm.advantage != ADVANTAGE_GAE)
        return true;
    struct part_to_play part = {"critic", "critic", config->critic.model, HEAD_SCALAR, true};
    if (!part.model.path && cast->judge_count) {
        part.model = config->rewards.items[cast->judges[0].reward].model;
    } else if (!part.model.path) {
        part.model = config->model;
        part.model.adapter = NULL;
    }
    if (config->critic.model.init == INIT_RANDOM)
        part.model.init = INIT_RANDOM;
    part.model.lora = config->critic.model.lora;
    if (config->critic.model.adapter)
        part.model.adapter = config->critic.model.adapter;
    return add_companion(cast, casting, part, job, &cast->critic, error);
}

bool cast_open(struct cast *cast, const struct casting *casting, struct job *job,
               struct error *error) {
    *cast = (struct cast){.subject = NONE, .reference = NONE, .critic = NONE};
    job->generator = NONE;
    return (!casting->config->model.path || cast_subject(cast, casting, job, error)) &&
           cast_reference(cast, casting, job, error) && cast_judges(cast, casting, job, error) &&
           cast_critic(cast, casting, job, error);
}

void cast_close(struct cast *cast) {
    tokenizer_close(cast->tokenizer);
    for (int i = 0; i < cast->judge_count; i++)
        tokenizer_close(cast->judges[i].tokenizer);
    *cast = (struct cast){0};
}
