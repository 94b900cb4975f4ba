// Digests data sets and model folders.
#include "coordinator/job/inputs.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/file.h"
#include "common/base/glob.h"
#include "common/checkpoint/weight_source.h"

static void set_digest(json_t *inputs, const char *section, const char *key, uint64_t digest) {
    char *name = text_format("%s.%s", section, key);
    json_object_set_new(inputs, name, json_sprintf("%016" PRIx64, digest));
    free(name);
}

static bool digest_file(const char *path, uint64_t *digest, struct error *error) {
    struct buffer contents = {0};
    bool ok = !path_exists(path) || file_read(path, SIZE_MAX, &contents, error);
    if (contents.bytes)
        *digest = XXH3_64bits_withSeed(contents.data, contents.bytes, *digest);
    buffer_free(&contents);
    return ok;
}

static bool digest_files(const char *folder, const char *const *patterns, size_t count,
                         uint64_t *digest, struct error *error) {
    bool ok = true;
    for (size_t i = 0; ok && folder[0] && i < count; i++) {
        char *pattern = path_join(folder, patterns[i]);
        struct path_list files = {0};
        ok = strchr(patterns[i], '*') ? glob_find(pattern, &files, error)
                                      : digest_file(pattern, digest, error);
        for (size_t j = 0; ok && j < files.count; j++)
            ok = digest_file(files.items[j], digest, error);
        path_list_free(&files);
        free(pattern);
    }
    return ok;
}

static bool digest_settings(const char *folder, uint64_t *digest, struct error *error) {
    static const char *const names[] = {
        "config.json", "generation_config.json", "adapter_config.json", "tokenizer.json",
        "vocab.json",  "tokenizer_config.json",  "chat_template.jinja", "merges.txt"};
    return digest_files(folder, names, COUNT_OF(names), digest, error);
}

// These have a digest of their own, since stored digests of the others must go on matching.
static bool digest_other_files(const char *folder, uint64_t *digest, struct error *error) {
    static const char *const names[] = {"chat_template.json", "additional_chat_templates/*.jinja",
                                        "special_tokens_map.json", "added_tokens.json",
                                        SCORE_AT_FILE};
    return digest_files(folder, names, COUNT_OF(names), digest, error);
}

// Closes `source`, which is NULL if it could not be opened.
static bool digest_weights(struct weight_source *source, uint64_t *digest, struct error *error) {
    bool ok = source && weight_source_digest(source, digest, error);
    weight_source_close(source);
    return ok;
}

static bool digest_base(const struct store *store, const char *base_adapter, uint64_t *digest,
                        struct error *error) {
    return digest_settings(store->folder, digest, error) &&
           (store->random ||
            digest_weights(weight_source_open(store->folder, base_adapter, &store->shape, error),
                           digest, error));
}

static bool digest_adapter(const struct store *store, const char *folder, uint64_t *digest,
                           struct error *error) {
    struct lora lora;
    return !folder[0] ||
           (digest_settings(folder, digest, error) &&
            digest_weights(weight_source_open_adapter(folder, &store->shape, &lora, error), digest,
                           error));
}

// A reference or critic without a path is made from another key's files. An adapter without a key
// is that of a LoRA checkpoint in `path`.
static bool add_model(json_t *inputs, const char *key, const struct config_model *config,
                      const struct job *job, int32_t index, struct error *error) {
    if (index == NONE)
        return true;
    const struct job_model *model = &job->models[index];
    const struct store *top = &job->stores[model->adapters == NONE ? model->base : model->adapters];
    const char *base_adapter = job->stores[model->base].adapter_folder;
    const char *adapter_folder = top->lora.rank ? top->adapter_folder : "";
    bool has_tokenizer = config->tokenizer && config->tokenizer[0] == '/';
    uint64_t path = 0, adapter = 0, tokenizer = 0, others = 0;
    uint64_t *of_adapter = config->adapter ? &adapter : &path;
    bool ok = !config->path || (digest_base(top, base_adapter, &path, error) &&
                                digest_other_files(top->folder, &others, error));
    if (ok && (config->path || config->adapter))
        ok = digest_adapter(top, adapter_folder, of_adapter, error) &&
             digest_other_files(adapter_folder, &others, error) &&
             (strcmp(base_adapter, adapter_folder) == 0 ||
              digest_adapter(top, base_adapter, of_adapter, error));
    if (ok && has_tokenizer)
        ok = digest_settings(config->tokenizer, &tokenizer, error) &&
             digest_other_files(config->tokenizer, &others, error);
    if (!ok)
        return error_context(error, "%s", key);
    set_digest(inputs, key, "templates_or_tokens", others);
    if (config->path)
        set_digest(inputs, key, "path", path);
    if (config->adapter)
        set_digest(inputs, key, "adapter", adapter);
    if (has_tokenizer)
        set_digest(inputs, key, "tokenizer", tokenizer);
    return true;
}

static void add_rows(json_t *inputs, const char *key, const struct dataset *dataset) {
    if (!dataset)
        return;
    char *name = text_format("data.%s", key);
    set_digest(inputs, "data", key, dataset_counts(dataset)->digest);
    set_digest(inputs, name, "rows", dataset_counts(dataset)->rows_digest);
    free(name);
}

json_t *inputs_digest(const struct setup *setup, struct error *error) {
    const struct config *config = &setup->config;
    const struct models *models = &setup->models;
    const struct job *job = &setup->job;
    json_t *inputs = json_object();
    bool ok = add_model(inputs, "model", &config->model, job, models->primary, error) &&
              add_model(inputs, "reference", &config->reference, job, models->reference, error) &&
              add_model(inputs, "teacher", &config->teacher, job, models->teacher, error) &&
              add_model(inputs, "critic", &config->critic.model, job, models->critic, error);
    for (const struct reward_model *scorer = models->reward_models;
         scorer < models->reward_models + models->reward_model_count; scorer++) {
        char *key = text_format("rewards.%d.model", scorer->reward);
        ok = ok && add_model(inputs, key, &config->rewards.items[scorer->reward].model, job,
                             scorer->model, error);
        free(key);
    }
    add_rows(inputs, "train", setup->data.train);
    add_rows(inputs, "pretrain", setup->data.pretrain);
    if (ok)
        return inputs;
    json_decref(inputs);
    return NULL;
}

bool inputs_check(json_t *before, const json_t *now, const char *event, struct error *error) {
    const char *name;
    json_t *digest;
    json_object_foreach(before, name, digest) {
        if (!json_object_get(now, name) || json_equal(digest, json_object_get(now, name)))
            continue;
        error_set(error, "%s has changed since %s", name, event);
        return error_hint(error, "restore the files to resume, or choose another output_dir");
    }
    return true;
}
