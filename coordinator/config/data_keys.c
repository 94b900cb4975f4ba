// Relates the keys that say where the rows come from.
#include <string.h>

#include "common/base/file.h"
#include "coordinator/config/loader.h"
#include "coordinator/hub/data_set.h"

static struct config_part inherit(struct config_part part, const struct config_data *data,
                                  const char *split) {
    part.config = part.config ? part.config : data->config;
    part.split = part.split ? part.split : split;
    part.prompt_template = part.prompt_template ? part.prompt_template : data->prompt_template;
    part.columns = part.columns ? part.columns : data->columns;
    return part;
}

struct config_part config_train_part(const struct config_data *data, size_t index) {
    struct config_part all = {.path = data->train};
    return inherit(data->mixture.count ? data->mixture.items[index] : all, data, data->split);
}

size_t config_eval_count(const struct config_data *data) {
    return data->sets.count ? data->sets.count : data->eval.count > 0;
}

struct config_part config_eval_part(const struct config_data *data, size_t index) {
    struct config_part all = {.path = data->eval};
    return inherit(data->sets.count ? data->sets.items[index] : all, data, data->eval_split);
}

char *config_eval_key(const struct config_part *set) {
    return set->name ? key_join("data.eval", set->name) : text_copy("data.eval");
}

struct config_texts config_mixture_paths(const struct config_mixture *mixture) {
    ARRAY(const char *) paths = {0};
    for (size_t i = 0; i < mixture->count; i++)
        ARRAY_APPEND(&paths, mixture->items[i].path.items, mixture->items[i].path.count);
    ARRAY_PUSH(&paths, NULL);
    return (struct config_texts){paths.items, paths.count - 1};
}

static bool names_data_set(struct config_texts files) {
    for (size_t i = 0; i < files.count; i++)
        if (hub_names_data_set(files.items[i]))
            return true;
    return false;
}

static bool has_splits(struct config_texts files) {
    for (size_t i = 0; i < files.count; i++)
        if (folder_has(files.items[i], "dataset_dict.json"))
            return true;
    return names_data_set(files);
}

// A resolved run.json spells out the defaults, which are worth no notice.
static void notice_unused(struct loader *loader, const char *name, bool used) {
    const char *usual = key_find(key_find(config_keys, "data")->keys, name)->fallback;
    const json_t *value = document_get(document_get(loader->own, "data"), name);
    if (value && !used && !(usual && document_is_word(value, usual)))
        loader_notice(loader,
                      "data.%s has no effect, as it is for a data set named " HUB_DATA_PREFIX
                      "OWNER/NAME%s",
                      name, usual ? ", or a DatasetDict's folder" : "");
}

static bool same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

// The first file that both parts read the same rows of, or NULL.
static const char *shared_file(struct config_part a, struct config_part b) {
    if (has_splits(a.path) && !(same_text(a.split, b.split) && same_text(a.config, b.config)))
        return NULL;
    for (size_t i = 0; i < a.path.count; i++)
        for (size_t j = 0; j < b.path.count; j++)
            if (strcmp(a.path.items[i], b.path.items[j]) == 0)
                return a.path.items[i];
    return NULL;
}

static void notice_trained_sets(struct loader *loader, const struct config_data *data) {
    for (size_t set = 0; set < config_eval_count(data); set++) {
        for (size_t part = 0; part < (data->mixture.count ? data->mixture.count : 1); part++) {
            const char *file =
                shared_file(config_train_part(data, part), config_eval_part(data, set));
            if (file)
                loader_notice(
                    loader, "data.eval is not held out: the same rows of %s are trained on", file);
        }
    }
}

bool settle_data(struct loader *loader, struct error *error) {
    const struct config *config = loader->config;
    const struct config_data *data = &config->data;
    notice_unused(loader, "config", names_data_set(data->train) || names_data_set(data->eval));
    notice_unused(loader, "split", has_splits(data->train));
    notice_unused(loader, "eval_split", has_splits(data->eval) || !task_trains(config->task));
    for (size_t i = 0; i < data->mixture.count; i++) {
        const struct config_part *part = &data->mixture.items[i];
        if ((part->config && !names_data_set(part->path)) ||
            (part->split && !has_splits(part->path)))
            loader_notice(
                loader, "data.train.%zu names no data set, so its config and split have no effect",
                i);
    }
    for (size_t i = 0; i < data->sets.count; i++) {
        const struct config_part *set = &data->sets.items[i];
        if ((set->config && !names_data_set(set->path)) || (set->split && !has_splits(set->path)))
            loader_notice(loader,
                          "data.eval.%s names no data set, so its config and split have no effect",
                          set->name);
    }
    if (task_trains(config->task))
        notice_trained_sets(loader, data);
    if (data->mixture.count && !task_trains(config->task))
        loader_notice(loader, "the weights in data.train have no effect in the task %s",
                      task_name(config->task));
    if (!data->mixture.count || !task_trains(config->task) || data->shuffle)
        return true;
    error_set(error, "data.shuffle is false, and a mixture is drawn at random");
    return error_hint(error, "remove data.shuffle, or list the files without weights");
}
