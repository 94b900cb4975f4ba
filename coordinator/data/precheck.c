// Looks for the faults in a job's data that show at once and with no tokenizer.
#include <sys/stat.h>

#include "common/base/glob.h"
#include "coordinator/data/columns.h"
#include "coordinator/data/dataset.h"
#include "coordinator/data/prompt_template.h"
#include "coordinator/data/row.h"
#include "coordinator/data/source.h"

struct precheck {
    enum row_use use;
    const json_t *renames;
    struct jinja_template *prompt_template;
};

static bool take_first_row(struct source *source, const char *json, size_t bytes, int64_t place,
                           struct error *error) {
    const struct precheck *precheck = source->context;
    json_t *columns = source_parse(json, bytes, error);
    struct row_rules rules = {.use = precheck->use, .templated = precheck->prompt_template != NULL};
    bool ok = columns && columns_rename(columns, precheck->renames, error) &&
              prompt_template_apply(precheck->prompt_template, columns, error) &&
              row_has_shape(columns, &rules, error);
    json_decref(columns);
    source->satisfied = true;
    return ok || source_blame(source->path, place, error);
}

// A pipe can be read only once.
static bool check_first_row(struct precheck *precheck, const char *path, struct error *error) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))
        return true;
    json_t *known = columns_known(precheck->renames, precheck->prompt_template);
    struct source source = {path, known, take_first_row, precheck, false};
    bool ok = source_read(&source, error);
    json_decref(known);
    return ok;
}

static bool check_files(const char *key, struct config_part part, enum row_use use,
                        struct error *error) {
    struct precheck precheck = {.use = use, .renames = part.columns};
    struct source_paths paths = {0};
    bool ok = prompt_template_parse(part.prompt_template, &precheck.prompt_template, error);
    for (size_t i = 0; ok && i < part.path.count; i++) {
        const char *pattern = part.path.items[i];
        if (pattern[0] == '/') // any other is an address on the hub
            ok = source_find(pattern, part.split, &paths, error) || error_context(error, "%s", key);
    }
    ok = ok && (paths.count == 0 || check_first_row(&precheck, paths.items[0], error));
    source_paths_free(&paths);
    jinja_free(precheck.prompt_template);
    return ok;
}

static bool find_files(const char *key, struct config_texts patterns, struct error *error) {
    for (size_t i = 0; i < patterns.count; i++) {
        struct path_list files = {0};
        bool found = patterns.items[i][0] != '/' ||
                     (glob_find(patterns.items[i], &files, error) && files.count > 0);
        path_list_free(&files);
        if (!found)
            return error_set(error, "%s: no file matches %s", key, patterns.items[i]);
    }
    return true;
}

bool datasets_find(const struct config *config, struct error *error) {
    const struct config_data *data = &config->data;
    return (data->train.count || error_set(error, "data.train is missing")) &&
           find_files("data.train", data->train, error) &&
           find_files("data.eval", data->eval, error) &&
           find_files("data.pretrain", data->pretrain, error);
}

bool datasets_precheck(const struct config *config, struct error *error) {
    const struct config_data *data = &config->data;
    enum row_use use = row_use_of(config->task);
    for (size_t i = 0; i == 0 || i < data->mixture.count; i++)
        if (!check_files("data.train", config_train_part(data, i), use, error))
            return false;
    bool ok = true;
    for (size_t i = 0; ok && i < config_eval_count(data); i++) {
        struct config_part set = config_eval_part(data, i);
        char *key = config_eval_key(&set);
        ok = check_files(key, set, use, error);
        free(key);
    }
    struct config_part pretrain = {.path = data->pretrain, .split = "train"};
    return ok && check_files("data.pretrain", pretrain, USE_SFT, error);
}
