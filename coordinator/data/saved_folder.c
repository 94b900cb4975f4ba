// A Dataset's files are those that its state lists: beside them `map` leaves others, of other rows.
#include "coordinator/data/saved_folder.h"

#include <string.h>

#include "common/base/file.h"
#include "coordinator/data/splits.h"

#define STATE_FILE "state.json"
#define SPLITS_FILE "dataset_dict.json"
enum { MAX_LISTING_BYTES = 16 << 20 };

bool saved_folder_is(const char *path) {
    return folder_has(path, STATE_FILE) || folder_has(path, SPLITS_FILE);
}

// Returns a new list of strings: the file's list `key`, or the `member` of each of its items.
static json_t *read_names(const char *folder, const char *file, const char *key, const char *member,
                          struct error *error) {
    char *path = path_join(folder, file);
    json_t *document = file_read_json(path, MAX_LISTING_BYTES, 0, error);
    json_t *list = json_object_get(document, key), *names = json_array(), *item;
    size_t index;
    json_array_foreach(list, index, item) {
        json_t *name = member ? json_object_get(item, member) : item;
        if (json_is_string(name))
            json_array_append(names, name);
    }
    if (!json_is_array(list) || json_array_size(names) != json_array_size(list)) {
        json_decref(names);
        names = NULL;
    }
    if (document && !names) {
        error_set(error, "%s has no list \"%s\" as save_to_disk writes it", path, key);
        error_hint(error, "save the data set again, or name its files with a glob");
    }
    json_decref(document);
    free(path);
    return names;
}

static bool find_files(const char *folder, struct source_paths *paths, struct error *error) {
    json_t *names = read_names(folder, STATE_FILE, "_data_files", "filename", error);
    bool ok = names && (json_array_size(names) || error_set(error, "%s has no rows", folder));
    for (size_t i = 0; i < json_array_size(names); i++)
        ARRAY_PUSH(paths, path_join(folder, json_string_value(json_array_get(names, i))));
    json_decref(names);
    return ok;
}

static bool check_split(const char *folder, const char *split, struct error *error) {
    json_t *names = read_names(folder, SPLITS_FILE, "splits", NULL, error);
    struct buffer listed = {0};
    bool found = false;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        found |= strcmp(name, split) == 0;
        buffer_printf(&listed, "%s%s", i ? ", " : "", name);
    }
    if (names && !found) {
        error_set(error, "%s has no split \"%s\"", folder, split);
        error_hint(error, SPLITS_HINT, listed.data ? listed.data : "none");
    }
    buffer_free(&listed);
    json_decref(names);
    return found;
}

bool saved_folder_find(const char *folder, const char *split, struct source_paths *paths,
                       struct error *error) {
    if (!folder_has(folder, SPLITS_FILE))
        return find_files(folder, paths, error);
    char *inside = path_join(folder, split);
    bool ok = check_split(folder, split, error) && find_files(inside, paths, error);
    free(inside);
    return ok;
}
