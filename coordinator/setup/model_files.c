// From a model's names to its folders, its shape and its tokenizer.
#include "coordinator/setup/model_files.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "common/checkpoint/weight_source.h"
#include "common/weights/architecture.h"
#include "coordinator/text/chat.h"

void models_warn(const struct model_search *search, const char *format, ...) {
    char text[sizeof(struct error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < json_array_size(search->warnings); i++)
        if (strcmp(json_string_value(json_array_get(search->warnings, i)), text) == 0)
            return;
    json_array_append_new(search->warnings, json_string_nocheck(text));
}

const struct config *models_earlier_job(const struct model_search *search, const char *path) {
    for (size_t i = 0; i < search->earlier_count; i++) {
        const char *folder = search->earlier[i].output_dir;
        if (text_starts_with(path, folder) && path[strlen(folder)] == '/')
            return &search->earlier[i];
    }
    return NULL;
}

bool models_skip_adapter(const struct model_search *search, const char *adapter) {
    return search->without_hub_adapters && adapter && adapter[0] != '/';
}

// The earlier job that has yet to write `path`, if there is one.
static const struct config *writer_of(const struct model_search *search, const char *path) {
    return !path || path_exists(path) ? NULL : models_earlier_job(search, path);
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

static void inherit_tokenizer(struct config_model *model, const struct config_model *source) {
    model->tokenizer = model->tokenizer ? model->tokenizer : source->tokenizer;
    model->eos_token = model->eos_token ? model->eos_token : source->eos_token;
    model->chat_template = model->chat_template ? model->chat_template : source->chat_template;
}

static bool substitute_sources(const struct model_search *search, struct model_spec *spec);

// Gives the starting model of the job that has yet to write `path`, if there is one.
static bool find_source(const struct model_search *search, const char *path,
                        struct model_spec *source) {
    const struct config *writer = writer_of(search, path);
    if (!writer)
        return false;
    *source = (struct model_spec){.model = writer->model};
    substitute_sources(search, source);
    if (source->model.adapter)
        source->base_adapter = source->model.adapter;
    return true;
}

// Replaces each part that is still to be written with what it will be made from, and says whether
// there was any.
static bool substitute_sources(const struct model_search *search, struct model_spec *spec) {
    struct config_model *model = &spec->model;
    struct model_spec source;
    bool pending = false;
    if (find_source(search, spec->base_adapter, &source))
        spec->base_adapter = source.base_adapter;
    if (find_source(search, model->adapter, &source)) {
        pending = true;
        model->adapter = source.model.adapter;
        model->lora = source.model.lora;
        inherit_tokenizer(model, &source.model);
    }
    if (find_source(search, model->path, &source)) {
        pending = true;
        model->path = source.model.path;
        spec->base_adapter = spec->base_adapter ? spec->base_adapter : source.base_adapter;
        inherit_tokenizer(model, &source.model);
    }
    return pending;
}

// Leaves `folder` empty unless the model's adapter has a tokenizer that is to be used.
static bool find_adapter_tokenizer(const struct model_search *search, const struct model_spec *spec,
                                   char folder[PATH_MAX], struct error *error) {
    const char *adapter = spec->model.adapter ? spec->model.adapter : spec->base_adapter;
    folder[0] = '\0';
    if (!adapter)
        return true;
    if (!find_folder(search, adapter, false, folder, error))
        return false;
    bool whole = folder_has(folder, "tokenizer.json") || folder_has(folder, "vocab.json");
    if (whole && !search->first_start->lenient)
        return true;
    if (whole)
        models_warn(search,
                    "%s: the job began with the base model's tokenizer and chat template, and "
                    "keeps them; a new job takes the adapter's",
                    spec->key);
    else if (folder_has(folder, "tokenizer_config.json") ||
             folder_has(folder, "chat_template.jinja"))
        models_warn(search,
                    "%s: the adapter has a tokenizer's settings or a chat template, but no "
                    "tokenizer.json, so the base model's are used; %s.chat_template and "
                    "%s.eos_token replace those",
                    spec->key, spec->key, spec->key);
    folder[0] = '\0';
    return true;
}

// One that cannot be read, such as SentencePiece's, counts: the job would be refused for it.
static bool has_tokenizer(const char *folder) {
    return folder_has(folder, "tokenizer.json") || folder_has(folder, "vocab.json") ||
           folder_has(folder, "tokenizer.model");
}

bool model_files_tokenizer(const struct model_search *search, struct model_spec spec,
                           struct tokenizer **tokenizer, struct error *error) {
    *tokenizer = NULL;
    substitute_sources(search, &spec);
    if (spec.model.tokenizer) {
        struct model_spec named = {.key = spec.key, .model.path = spec.model.tokenizer};
        substitute_sources(search, &named);
        spec.model.path = named.model.tokenizer ? named.model.tokenizer : named.model.path;
        spec.model.adapter = NULL;
        spec.base_adapter = named.model.tokenizer ? NULL : named.base_adapter;
    }
    char folder[PATH_MAX];
    if (!find_adapter_tokenizer(search, &spec, folder, error) ||
        (!folder[0] && !find_folder(search, spec.model.path, false, folder, error)))
        return false;
    if (search->only_plans && !has_tokenizer(folder)) {
        models_warn(search, "%s: %s has no tokenizer" PLAN_FOR_LIMITS, spec.key, folder);
        return true;
    }
    struct tokenizer_overrides overrides = {spec.model.eos_token, spec.model.chat_template,
                                            spec.model.chat_template_kwargs};
    *tokenizer = tokenizer_open(folder, &overrides, error);
    if (*tokenizer)
        chat_set_clock(*tokenizer, search->first_start->clock);
    return *tokenizer != NULL;
}

// One model while its files are checked. Opening a folder checks every tensor, and it is closed
// again at once: the weights are shardd's to read.
struct survey {
    const struct model_search *search;
    const struct model_spec *spec;
    struct model_files *files;
    bool has_scalar_head;
};

static bool wants_nf4(const struct config_model *model, const struct model_shape *shape) {
    return model->quantize == QUANTIZE_AUTO ? shape->stored_in_nf4
                                            : model->quantize == QUANTIZE_NF4;
}

static bool check_quantization(const struct model_spec *spec, const struct store *store,
                               struct error *error) {
    if (spec->trained && !spec->model.lora.rank && !spec->model.adapter) {
        error_set(error, "weights in NF4 are frozen, and this job would train them");
        return error_hint(error, "add %s.lora, or set %s.quantize to \"none\"", spec->key,
                          spec->key);
    }
    struct layout layout = layout_of_base(&store->shape, DTYPE_FP32);
    for (int32_t type = 0; type < store->shape.type_count; type++)
        for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
            int32_t inputs = layout.types[type].tensors[id].columns;
            if (!tensor_is_quantizable(id) || inputs % NF4_BLOCK == 0)
                continue;
            error_set(error, "a matrix has %d inputs, and NF4 needs a multiple of %d", inputs,
                      NF4_BLOCK);
            return error_hint(error, "set %s.quantize to \"none\"", spec->key);
        }
    return true;
}

static bool survey_base(struct survey *survey, struct error *error) {
    struct store *store = &survey->files->top;
    struct model_shape *shape = &store->shape;
    if (!find_folder(survey->search, survey->spec->model.path, true, store->folder, error))
        return false;
    bool was_tied = shape->tied;
    struct weight_source *source = weight_source_open(store->folder, "", shape, error);
    bool ok = source && weight_source_adjust_shape(source, shape, error);
    survey->has_scalar_head = weight_source_has_scalar_head(source);
    const char *wide = ok ? weight_source_first_unquantized(source) : NULL;
    if (wide && shape->stored_in_nf4 && survey->files->quantized)
        models_warn(survey->search,
                    "%s: some matrices, such as %s, are not stored in NF4, and are quantised too; "
                    "%s.quantize \"none\" keeps every stored value, in 16 bits",
                    survey->spec->key, wide, survey->spec->key);
    weight_source_close(source);
    if (was_tied && !shape->tied) {
        shape->tied = survey->search->first_start->lenient;
        models_warn(survey->search,
                    "%s: tie_word_embeddings is true, but another lm_head is stored; %s",
                    survey->spec->key,
                    shape->tied ? "the job began without it and goes on so, but a new job uses it"
                                : "that is used, and the two are not tied");
    }
    return ok;
}

// Notes the adapter in `folder` if it replaces tensors, or else the one that a checkpoint names.
static bool survey_replacements(struct survey *survey, const char *folder, struct error *error) {
    struct model_files *files = survey->files;
    struct lora lora;
    struct weight_source *source =
        weight_source_open_adapter(folder, &files->top.shape, &lora, error);
    bool ok = source != NULL;
    const char *named = ok ? weight_source_base_adapter(source) : NULL;
    if (named && checkpoint_is_in(named)) {
        ok = error_set(error, "%s is no longer a PEFT adapter", named);
    } else if (named) {
        ok = survey_replacements(survey, named, error) ||
             error_context(error, "%s needs the adapter that its job started from", folder);
    } else if (weight_source_replaced_modules(source)) {
        snprintf(files->base_adapter, sizeof files->base_adapter, "%s", folder);
        ok = weight_source_adjust_shape(source, &files->top.shape, error) ||
             error_context(error, "%s", folder);
    }
    weight_source_close(source);
    return ok;
}

static bool survey_adapter(struct survey *survey, struct error *error) {
    const struct config_model *model = &survey->spec->model;
    const struct config_lora *lora = &model->lora;
    struct store *store = &survey->files->top;
    if (models_skip_adapter(survey->search, model->adapter))
        return true;
    if (!model->adapter)
        return !lora->rank ||
               lora_resolve(&store->shape, (int32_t)lora->rank, (float)lora->alpha,
                            lora->targets.items, lora->targets.count, &store->lora, error);
    if (!find_folder(survey->search, model->adapter, true, store->adapter_folder, error))
        return false;
    struct weight_source *source =
        weight_source_open_adapter(store->adapter_folder, &store->shape, &store->lora, error);
    bool ok = source != NULL;
    survey->has_scalar_head |= weight_source_has_scalar_head(source);
    weight_source_close(source);
    if (!ok || !survey_replacements(survey, store->adapter_folder, error))
        return false;
    if (!lora->rank || lora->rank == store->lora.rank)
        return true;
    error_set(error, "the adapter has rank %d, and lora.rank is %lld", store->lora.rank,
              (long long)lora->rank);
    return error_hint(error, "leave lora out to go on training the adapter as it is");
}

static bool survey_base_adapter(struct survey *survey, struct error *error) {
    const char *name = survey->spec->base_adapter;
    char folder[PATH_MAX];
    return !name || models_skip_adapter(survey->search, name) ||
           (find_folder(survey->search, name, true, folder, error) &&
            survey_replacements(survey, folder, error));
}

static bool check_replacements(const struct survey *survey, bool with_weights,
                               struct error *error) {
    const struct model_files *files = survey->files;
    if (!files->base_adapter[0])
        return true;
    if (files->top.random) {
        error_set(error, "%s replaces tensors of its base, which cannot be random",
                  files->base_adapter);
        return error_hint(error, "give the model that the adapter was trained on");
    }
    if (survey->spec->trained && survey->spec->model.adapter)
        models_warn(survey->search,
                    "%s: the adapter's modules_to_save, embeddings and token rows are loaded and "
                    "exported, but only its LoRA matrices and a scalar head train",
                    survey->spec->key);
    if (!with_weights)
        return true;
    struct weight_source *source =
        weight_source_open(files->top.folder, files->base_adapter, &files->top.shape, error);
    bool ok = source != NULL;
    weight_source_close(source);
    return ok;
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
    bool was_quantized = json_object_get(saved->lora, "base_quantize");
    if (spec->model.adapter) {
        error_set(error, "%s holds an adapter already", checkpoint->folder);
        return error_hint(error, "merge that one first, with the task \"export\"");
    }
    if (!base || !path_is_folder(base)) {
        error_set(error, "%s holds adapters for %s, which is not there", checkpoint->folder,
                  base ? base : "a model");
        return error_hint(error, "give the base model as path, and the checkpoint as adapter%s",
                          was_quantized ? ", with \"quantize\": \"nf4\"" : "");
    }
    if (seed && json_integer_value(seed) != search->config->seed) {
        error_set(error, "%s holds adapters for random weights of another seed",
                  checkpoint->folder);
        return error_hint(error, "set seed to %lld", json_integer_value(seed));
    }
    if (spec->model.quantize == QUANTIZE_AUTO)
        spec->model.quantize = was_quantized ? QUANTIZE_NF4 : QUANTIZE_NONE;
    spec->model.adapter = spec->model.path;
    spec->model.path = base;
    spec->model.init = seed ? INIT_RANDOM : INIT_PRETRAINED;
    return true;
}

static bool describe_folder(const struct model_search *search, struct model_spec spec,
                            struct model_files *files, struct error *error) {
    struct store *store = &files->top;
    bool path_is_pending = writer_of(search, spec.model.path);
    files->pending = substitute_sources(search, &spec);
    store->random = spec.model.init == INIT_RANDOM;
    bool with_weights = !store->random && !files->pending && !search->without_weights;
    struct survey survey = {.search = search, .spec = &spec, .files = files};
    // The shape comes first, so that no weights are downloaded for a model that is then refused.
    if (!find_folder(search, spec.model.path, false, store->folder, error) ||
        !shape_read(store->folder, spec.head, &store->shape, error) ||
        (spec.trained && !shape_check_training(store->folder, &store->shape, error)))
        return false;
    // An earlier job will write its model in 16 bits, whatever it starts from.
    store->shape.stored_in_nf4 &= !path_is_pending;
    files->quantized = wants_nf4(&spec.model, &store->shape);
    if ((files->quantized && !check_quantization(&spec, store, error)) ||
        (with_weights && !survey_base(&survey, error)) || !survey_base_adapter(&survey, error) ||
        !survey_adapter(&survey, error) || !check_replacements(&survey, with_weights, error))
        return false;
    if (!spec.model.adapter && folder_has(store->folder, "adapter_config.json"))
        models_warn(search,
                    "%s: the folder also holds an adapter, which transformers would apply; it is "
                    "left out unless the folder is given as %s.adapter too",
                    spec.key, spec.key);
    if (spec.head == HEAD_LOGITS || spec.trained || survey.has_scalar_head || !with_weights)
        return true;
    error_set(error, "%s has no score head, so it is not a reward model", store->folder);
    return error_hint(error, "train one first with the task \"reward\"");
}

static bool is_reward_model(const struct model_search *search, struct model_spec spec) {
    struct model_files files = {0};
    spec.head = HEAD_SCALAR;
    return spec.model.init != INIT_RANDOM && !search->without_weights &&
           describe_folder(search, spec, &files, &(struct error){0}) && !files.pending;
}

bool model_files_find(const struct model_search *search, struct model_spec spec,
                      struct model_files *files, struct error *error) {
    *files = (struct model_files){.top.trainable = spec.trained};
    if (search->config->task == TASK_EXPORT && is_reward_model(search, spec))
        spec.head = HEAD_SCALAR;
    if (spec.model.init == INIT_RANDOM || !checkpoint_is_in(spec.model.path))
        return describe_folder(search, spec, files, error);
    struct checkpoint *checkpoint = checkpoint_open(spec.model.path, error);
    bool ok = checkpoint && unfold_checkpoint(search, checkpoint, &spec, error) &&
              describe_folder(search, spec, files, error);
    checkpoint_close(checkpoint);
    return ok;
}
