// Digests data sets and model folders.
#include "coordinator/inputs.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/file.h"

static void set_digest(json_t *inputs, const char *name, uint64_t digest) {
    json_object_set_new(inputs, name, json_sprintf("%016" PRIx64, digest));
}

static bool digest_file(const char *path, uint64_t *digest, struct error *error) {
    FILE *file = fopen(path, "rbe");
    char block[1 << 16];
    for (size_t bytes; file && (bytes = fread(block, 1, sizeof block, file));)
        *digest = XXH3_64bits_withSeed(block, bytes, *digest);
    bool ok = (file && !ferror(file)) || error_system(error, "cannot read %s", path);
    if (file)
        fclose(file);
    return ok;
}

// A model card that someone adds later changes nothing.
static int is_model_file(const struct dirent *entry) {
    const char *extension = strrchr(entry->d_name, '.');
    return extension && (strcmp(extension, ".safetensors") == 0 ||
                         strcmp(extension, ".shard") == 0 || strstr(entry->d_name, "config.json"));
}

static bool digest_folder(const char *folder, uint64_t *digest, struct error *error) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_model_file, versionsort);
    bool ok = count >= 0 || error_system(error, "cannot read %s", folder);
    for (int i = 0; i < count; i++) {
        char *path = path_join(folder, entries[i]->d_name);
        ok = ok && digest_file(path, digest, error);
        free(path);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

static bool add_folder(json_t *inputs, const char *folder, const struct config *writer,
                       struct error *error) {
    size_t length = strlen(writer->output_dir);
    if (strncmp(folder, writer->output_dir, length) != 0 || folder[length] != '/')
        return true;
    char *name = text_format("@%s%s", writer->name, folder + length);
    uint64_t digest = 0;
    bool known = json_object_get(inputs, name), ok = known || digest_folder(folder, &digest, error);
    if (!known)
        set_digest(inputs, name, digest);
    free(name);
    return ok;
}

json_t *inputs_digest(const struct setup *setup, const struct config *pipeline,
                      struct error *error) {
    const struct job *job = &setup->job;
    json_t *inputs = json_object();
    bool ok = true;
    for (int i = 0; i < 64; i++) {
        if (!(setup->config.reads >> i & 1))
            continue;
        for (const struct store *store = job->stores; store < job->stores + job->store_count;
             store++)
            ok = ok && add_folder(inputs, store->folder, &pipeline[i], error) &&
                 add_folder(inputs, store->adapter_folder, &pipeline[i], error);
    }
    if (setup->data.train)
        set_digest(inputs, "data.train", dataset_counts(setup->data.train)->digest);
    if (setup->data.pretrain)
        set_digest(inputs, "data.pretrain", dataset_counts(setup->data.pretrain)->digest);
    if (ok)
        return inputs;
    json_decref(inputs);
    return NULL;
}

bool inputs_check(json_t *before, const json_t *now, const char *output_dir, struct error *error) {
    const char *name;
    json_t *digest;
    json_object_foreach(before, name, digest) {
        if (json_equal(digest, json_object_get(now, name)))
            continue;
        error_set(error, "%s has changed since the job in %s ran", name, output_dir);
        return error_hint(error, "%s; or, to start again, remove %s or choose another output_dir",
                          name[0] == '@' ? "restore it to keep that job"
                                         : "restore the rows and the tokenizer to resume",
                          output_dir);
    }
    return true;
}
