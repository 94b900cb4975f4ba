// Takes a config's globs from the card, or else tells the splits from the names of the files.
#include "coordinator/data/splits.h"

#include <fnmatch.h>
#include <string.h>

#include "common/base/glob.h"
#include "common/base/text.h"

#define SEPARATOR "[-._ 0-9]"
#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define SHARD_ENDING "-" FIVE_DIGITS "-of-" FIVE_DIGITS "*.*"

static const struct {
    const char *split, *words;
} usual_splits[] = {
    {"train", "{train,training}"},
    {"validation", "{validation,valid,dev,val}"},
    {"test", "{test,testing,eval,evaluation}"},
};

// What follows such a word in a folder's name and then in a file's. The first that finds any wins.
static const char *const word_endings[] = {"{," SEPARATOR "*}/**/*", SEPARATOR "*"};

// A split is read in the format that most of its files have, and among equals in the first.
static const char *const formats[] = {"*.parquet",  "*.arrow",    "*.@(jsonl|ndjson|json)?(.*)",
                                      "*.csv?(.*)", "*.tsv?(.*)", "*.txt?(.*)"};

static bool is_ignored(const char *path) {
    static const char names[] = "@(README.md|config.json|dataset_info?(s).json|dataset_dict.json)";
    const char *slash = strrchr(path, '/');
    return fnmatch(names, slash ? slash + 1 : path, FNM_EXTMATCH) == 0 ||
           fnmatch("?(*/)__*/*", path, FNM_EXTMATCH) == 0;
}

static int compare_texts(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

// The files of one config's folder, in order of their bytes.
struct folder {
    ARRAY(const char *) files;
    size_t start_bytes; // of each, which spell the folder
};

static const char *without_dot(const char *path) {
    return strcmp(path, ".") == 0 ? "" : text_starts_with(path, "./") ? path + 2 : path;
}

static struct folder list_folder(const json_t *files, const char *path) {
    path = without_dot(path);
    char *start = text_format("%s%s", path, path[0] && !text_ends_with(path, "/") ? "/" : "");
    struct folder folder = {.start_bytes = strlen(start)};
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *file = json_string_value(json_array_get(files, i));
        if (file && text_starts_with(file, start))
            ARRAY_PUSH(&folder.files, file);
    }
    if (folder.files.count)
        qsort(folder.files.items, folder.files.count, sizeof(char *), compare_texts);
    free(start);
    return folder;
}

// `splits` has an object for each split, whose keys are its files.
static void add_file(json_t *splits, const char *split, const char *file) {
    if (!json_object_get(splits, split))
        json_object_set_new(splits, split, json_object());
    json_object_set_new(json_object_get(splits, split), file, json_true());
}

static void add_matches(json_t *splits, const char *split, const struct folder *folder,
                        const char *glob) {
    for (size_t i = 0; i < folder->files.count; i++) {
        const char *file = folder->files.items[i], *within = file + folder->start_bytes;
        if (strcmp(glob, within) == 0 || (glob_matches(glob, within) && !is_ignored(within)))
            add_file(splits, split, file);
    }
}

// `files` is a glob, {"split", "path"}, or a list of either.
static void add_declared(json_t *splits, const char *split, const struct folder *folder,
                         const json_t *files) {
    const char *named = json_string_value(json_object_get(files, "split"));
    if (named)
        add_declared(splits, named, folder, json_object_get(files, "path"));
    if (json_is_string(files))
        add_matches(splits, split, folder, without_dot(json_string_value(files)));
    for (size_t i = 0; i < json_array_size(files); i++)
        add_declared(splits, split, folder, json_array_get(files, i));
}

// data/SPLIT-00000-of-00001.parquet
static void add_shards(json_t *splits, const struct folder *folder) {
    for (size_t i = 0; i < folder->files.count; i++) {
        const char *file = folder->files.items[i], *within = file + folder->start_bytes;
        if (!glob_matches("data/*" SHARD_ENDING, within))
            continue;
        const char *name = within + strlen("data/");
        char *split = text_format("%.*s", (int)strcspn(name, "-"), name);
        add_file(splits, split, file);
        free(split);
    }
}

static void add_inferred(json_t *splits, const struct folder *folder) {
    add_shards(splits, folder);
    for (size_t i = 0; i < COUNT_OF(word_endings) && !json_object_size(splits); i++) {
        for (size_t j = 0; j < COUNT_OF(usual_splits); j++) {
            char *glob =
                text_format("**/{,*" SEPARATOR "}%s%s", usual_splits[j].words, word_endings[i]);
            add_matches(splits, usual_splits[j].split, folder, glob);
            free(glob);
        }
    }
    if (!json_object_size(splits))
        add_matches(splits, "train", folder, "**/*");
}

static void list_keys(const json_t *object, struct buffer *list) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)object, name, value)
        buffer_printf(list, "%s%s", list->bytes ? ", " : "", name);
    if (!list->bytes)
        buffer_printf(list, "none");
}

// A new object of the configs by name. A card that lists none has one, called default.
static json_t *configs_of(const json_t *card) {
    json_t *configs = json_object(), *config;
    size_t index;
    json_array_foreach(json_object_get(card, "configs"), index, config) {
        const json_t *name = json_object_get(config, "config_name");
        char *number = json_is_number(name)
                           ? json_dumps(name, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15))
                           : NULL;
        json_object_set(configs, number ? number : json_string_value(name), config);
        free(number);
    }
    if (!json_object_size(configs))
        json_object_set_new(configs, "default", json_object());
    return configs;
}

static const json_t *choose_config(json_t *configs, const char *wanted, struct error *error) {
    const char *name;
    json_t *config;
    json_object_foreach(configs, name, config) {
        bool is_default = json_object_size(configs) == 1 || strcmp(name, "default") == 0 ||
                          json_is_true(json_object_get(config, "default"));
        if (wanted ? strcmp(name, wanted) == 0 : is_default)
            return config;
    }
    struct buffer names = {0};
    list_keys(configs, &names);
    if (wanted)
        error_set(error, "the data set has no config \"%s\"", wanted);
    else
        error_set(error, "the data set has several configs, and no default");
    error_hint(error, "set data.config to one of: %s", names.data);
    buffer_free(&names);
    return NULL;
}

static json_t *in_commonest_format(json_t *files) {
    json_t *best = json_array(), *value;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        json_t *found = json_array();
        const char *file;
        json_object_foreach(files, file, value) {
            if (fnmatch(formats[i], file, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
                json_array_append_new(found, json_string(file));
        }
        bool better = json_array_size(found) > json_array_size(best);
        json_decref(better ? best : found);
        best = better ? found : best;
    }
    return best;
}

static json_t *choose_split(const json_t *splits, const char *split, struct error *error) {
    json_t *files = json_object_get(splits, split), *readable = in_commonest_format(files);
    if (json_array_size(readable))
        return readable;
    json_decref(readable);
    struct buffer names = {0};
    list_keys(files ? files : splits, &names);
    if (files) {
        error_set(error,
                  "the split \"%s\" has no Parquet, Arrow, JSON, CSV or text file, only %.300s",
                  split, names.data);
        error_hint(error, "Baton runs no loading script; the hub's own Parquet copy is "
                          "hf://datasets/OWNER/NAME@refs/convert/parquet/CONFIG/SPLIT/*.parquet");
    } else {
        error_set(error, "the data set has no split \"%s\"", split);
        error_hint(error, SPLITS_HINT, names.data);
    }
    buffer_free(&names);
    return NULL;
}

json_t *split_find_files(const json_t *card, const json_t *files, const char *config,
                         const char *split, struct error *error) {
    json_t *configs = configs_of(card), *found = NULL;
    const json_t *chosen = choose_config(configs, config, error);
    if (chosen) {
        const char *path = json_string_value(json_object_get(chosen, "data_dir"));
        const json_t *declared = json_object_get(chosen, "data_files");
        struct folder folder = list_folder(files, path ? path : "");
        json_t *splits = json_object();
        if (declared)
            add_declared(splits, "train", &folder, declared);
        else
            add_inferred(splits, &folder);
        found = choose_split(splits, split, error);
        json_decref(splits);
        ARRAY_FREE(&folder.files);
    }
    json_decref(configs);
    return found;
}
