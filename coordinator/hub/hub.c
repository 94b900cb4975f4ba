// Chooses the files that a model's name or a data address stands for.
#include <string.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "common/terminal/terminal.h"
#include "common/weights/catalog.h"
#include "coordinator/hub/repository.h"

#define INDEX_LIMIT_BYTES ((size_t)64 << 20)

// Globs. Each file that the repository has of these is fetched.
static const char *const small_files[] = {
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "reward_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
};

static bool has_file(const struct hub_repository *repository, const char *file) {
    json_t *names = hub_repository_match(repository, file);
    bool found = json_array_size(names) > 0;
    json_decref(names);
    return found;
}

// Without a listing, a file that is not in the cache may still be at the hub.
static bool refuse_missing(const struct hub_repository *repository, const char *what,
                           const char *hint, struct error *error) {
    if (!repository->listing) {
        *error = repository->why_not;
        return error_context(error, "%s", what);
    }
    error_set(error, "the repository has no %s", what);
    return error_hint(error, "%s", hint);
}

static bool fetch_shards(struct hub_repository *repository, const char *index_file,
                         struct error *error) {
    char *path = path_join(repository->snapshot, index_file);
    json_t *index = file_read_json(path, INDEX_LIMIT_BYTES, 0, error), *shard;
    const char *tensor;
    bool ok = index != NULL;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, shard) {
        if (ok && json_is_string(shard))
            ok = hub_repository_fetch(repository, json_string_value(shard), error);
    }
    json_decref(index);
    free(path);
    return ok;
}

static bool fetch_all(struct hub_repository *repository, const char *pattern, struct error *error) {
    json_t *names = hub_repository_match(repository, pattern);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(names); i++)
        ok = hub_repository_fetch(repository, json_string_value(json_array_get(names, i)), error);
    json_decref(names);
    return ok;
}

static bool fetch_model(struct hub_repository *repository, enum hub_need need,
                        struct error *error) {
    bool any = false;
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        if (!has_file(repository, small_files[i]))
            continue;
        if (!fetch_all(repository, small_files[i], error))
            return false;
        any = true;
    }
    if (!any)
        return refuse_missing(repository, "config.json", "name a model in transformers' format",
                              error);
    if (need == HUB_WITHOUT_WEIGHTS)
        return true;
    // Only the file that will be read is fetched, and for an index the files that it names.
    for (size_t i = 0; catalog_file_name(i); i++) {
        const char *file = catalog_file_name(i);
        if (has_file(repository, file))
            return hub_repository_fetch(repository, file, error) &&
                   (!strstr(file, ".index.") || fetch_shards(repository, file, error));
    }
    return refuse_missing(repository, "model.safetensors or pytorch_model.bin",
                          "name a model in transformers' format, not GGUF or ONNX", error);
}

static bool fetch_data(struct hub_repository *repository, const char *pattern,
                       struct error *error) {
    if (!has_file(repository, pattern))
        return refuse_missing(repository, pattern,
                              "give a file or a glob, from the data set's Files tab", error);
    if (!repository->listing && !folder_has(repository->snapshot, pattern))
        terminal_line("warning: %s: %s is matched against the cached files, and the hub may have "
                      "more",
                      repository->id, pattern);
    return fetch_all(repository, pattern, error);
}

// Cuts NAME[@REVISION] in two, in place.
static void take_name(struct hub_repository *repository, char *name) {
    repository->id = strsep(&name, "@");
    repository->revision = name ? name : "main";
}

bool hub_model_at(const char *name, enum hub_need need, struct hub_commits *commits, char **folder,
                  const struct hub_progress *progress, struct error *error) {
    *folder = NULL;
    if (!hub_name_is_valid(name)) {
        error_set(error, "\"%s\" is not a hub name", name);
        return error_hint(error, "write OWNER/NAME, or OWNER/NAME@REVISION");
    }
    char *parts = text_copy(name);
    struct hub_repository repository = {.kind = "models", .progress = progress, .commits = commits};
    take_name(&repository, parts);
    bool ok = hub_repository_open(&repository, error) && fetch_model(&repository, need, error);
    if (ok) {
        hub_repository_record(&repository);
        *folder = text_copy(repository.snapshot);
    }
    hub_repository_close(&repository);
    free(parts);
    return ok || error_context(error, "%s", name);
}

// The slash after NAME[@REVISION], or NULL. The hub's own refs keep their slashes in an address.
static const char *end_of_name(const char *name) {
    static const char *const special_refs[] = {"@refs/convert/", "@refs/pr/"};
    const char *revision = name + strcspn(name, "@/");
    for (size_t i = 0; i < COUNT_OF(special_refs); i++)
        if (text_starts_with(revision, special_refs[i]))
            return strchr(revision + strlen(special_refs[i]), '/');
    return strchr(revision, '/');
}

// Gives OWNER/NAME[@REVISION], which the caller frees with curl_free, and points `file` at the
// rest. A slash in a branch is written %2F. NULL if the address has another form.
static char *split_address(const char *address, const char **file) {
    if (!text_starts_with(address, HUB_DATA_PREFIX))
        return NULL;
    const char *start = address + strlen(HUB_DATA_PREFIX), *slash = strchr(start, '/');
    const char *end = slash ? end_of_name(slash + 1) : NULL;
    if (!end || !hub_path_is_safe(end + 1))
        return NULL;
    *file = end + 1;
    char *name = curl_easy_unescape(NULL, start, (int)(end - start), NULL);
    if (name && hub_name_is_valid(name))
        return name;
    curl_free(name);
    return NULL;
}

bool hub_data_at(const char *address, struct hub_commits *commits, char **path,
                 const struct hub_progress *progress, struct error *error) {
    const char *file;
    char *name = split_address(address, &file);
    *path = NULL;
    if (!name) {
        error_set(error, "\"%s\" is not the address of a data file", address);
        return error_hint(error,
                          "write " HUB_DATA_PREFIX "OWNER/NAME/FILE, or NAME@REVISION in it");
    }
    struct hub_repository repository = {
        .kind = "datasets", .progress = progress, .commits = commits};
    take_name(&repository, name);
    bool ok = hub_repository_open(&repository, error) && fetch_data(&repository, file, error);
    if (ok) {
        hub_repository_record(&repository);
        *path = path_join(repository.snapshot, file);
    }
    hub_repository_close(&repository);
    curl_free(name);
    return ok || error_context(error, "%s", address);
}
