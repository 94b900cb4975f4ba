// A digest of the rows apart from their tokens decides. Where an earlier release stored none, the
// rows must be of a kind that it read differently, and their files must show no sign of a change.
#include "coordinator/job/changed_rows.h"

#include <fnmatch.h>
#include <sys/stat.h>

#include "common/base/file.h"
#include "common/base/glob.h"
#include "common/base/text.h"

struct rows {
    const char *key; // within "data"
    const struct dataset *dataset;
    struct config_texts given, local; // the second with hub addresses replaced
};

static bool is_later(struct timespec one, struct timespec other) {
    return one.tv_sec != other.tv_sec ? one.tv_sec > other.tv_sec : one.tv_nsec > other.tv_nsec;
}

// A ** matched one level, a stray quote merged a TSV's lines, and Parquet's structs gained nulls.
static bool was_read_differently(const struct rows *rows) {
    bool found = dataset_counts(rows->dataset)->elaborate > 0;
    for (size_t i = 0; !found && i < rows->local.count; i++) {
        struct path_list files = {0};
        glob_find(rows->local.items[i], &files, &(struct error){0});
        found = strstr(rows->local.items[i], "**") != NULL;
        for (size_t j = 0; j < files.count; j++)
            found |=
                fnmatch("*.@(tsv?(.gz)|parquet)", files.items[j], FNM_CASEFOLD | FNM_EXTMATCH) == 0;
        path_list_free(&files);
    }
    return found;
}

static bool any_modified_after(const char *pattern, struct timespec time) {
    struct path_list files = {0};
    glob_find(pattern, &files, &(struct error){0});
    bool found = false;
    struct stat status;
    for (size_t i = 0; i < files.count; i++)
        found |= stat(files.items[i], &status) == 0 && is_later(status.st_mtim, time);
    path_list_free(&files);
    return found;
}

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

// The record was last written after the rows were read. A file that has moved may have been given
// any time, so only its name is compared.
static bool shows_a_change(const struct rows *rows, const json_t *record, const char *output_dir) {
    const json_t *patterns = json_object_get(json_object_get(record, "data"), rows->key);
    char *path = path_join(output_dir, RESUME_FILE);
    struct stat written;
    bool known = json_is_array(patterns) && stat(path, &written) == 0;
    free(path);
    if (!known)
        return false;
    if (json_array_size(patterns) != rows->given.count)
        return true;
    for (size_t i = 0; i < rows->given.count; i++) {
        const char *was = json_string_value(json_array_get(patterns, i));
        const char *is = rows->given.items[i];
        if (!was || strcmp(file_name(was), file_name(is)) != 0)
            return true;
        if (strcmp(was, is) == 0 && !text_starts_with(is, HUB_DATA_PREFIX) &&
            any_modified_after(is, written.st_mtim))
            return true;
    }
    return false;
}

static bool excuse(const struct rows *rows, const struct setup *setup, const json_t *record,
                   json_t *before, const json_t *now, json_t *warnings) {
    char *tokens_name = text_format("data.%s", rows->key);
    char *rows_name = text_format("data.%s.rows", rows->key);
    json_t *tokens_digest = json_object_get(now, tokens_name);
    const json_t *old_tokens = json_object_get(before, tokens_name);
    const json_t *old_rows = json_object_get(before, rows_name);
    bool excused = old_tokens && tokens_digest && !json_equal(old_tokens, tokens_digest) &&
                   (old_rows ? json_equal(old_rows, json_object_get(now, rows_name))
                             : was_read_differently(rows) &&
                                   !shows_a_change(rows, record, setup->config.output_dir));
    if (excused) {
        json_object_set(before, tokens_name, tokens_digest);
        json_array_append_new(
            warnings, json_sprintf("%s: this release of Baton reads or tokenizes some rows "
                                   "differently from the one that wrote the checkpoint; the job "
                                   "goes on with them as they are now",
                                   tokens_name));
    }
    // It also covers rows that were left out, and those may change.
    json_object_del(before, rows_name);
    free(tokens_name);
    free(rows_name);
    return excused;
}

bool changed_rows_excuse(const struct setup *setup, const json_t *record, json_t *before,
                         const json_t *now, json_t *warnings) {
    const struct config_data *given = &setup->config.data, *local = setup->local_data;
    if (!local)
        return false;
    const struct rows all[] = {
        {"train", setup->data.train, given->train, local->train},
        {"pretrain", setup->data.pretrain, given->pretrain, local->pretrain}};
    bool any = false;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        any |= excuse(&all[i], setup, record, before, now, warnings);
    return any;
}
