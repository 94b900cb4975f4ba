// Loads a run.json: applies the --set arguments, and makes a job of it or of each in its pipeline.
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/file.h"
#include "coordinator/config/loader.h"
#include "coordinator/config/yaml_file.h"

static const char *real_folder(struct loader *loader, const char *folder, struct error *error) {
    char *real = realpath(folder, NULL);
    if (!real)
        error_system(error, "cannot find the folder %s", folder);
    return loader_keep(loader, real);
}

// Where the file's relative paths start. A pipe, such as /dev/stdin, lies in no folder of the
// user's.
static const char *folder_of(struct loader *loader, const char *path) {
    struct stat status;
    bool is_pipe = stat(path, &status) == 0 && S_ISFIFO(status.st_mode);
    return is_pipe ? "." : dirname(loader_keep(loader, text_copy(path)));
}

// A setting changes the file, in which a job's own key wins over the one at the top.
static void notice_overrides(struct loader *loader, const json_t *document, const char *key) {
    size_t index;
    json_t *job;
    json_array_foreach(json_object_get(document, "pipeline"), index, job) {
        if (document_get(job, key))
            loader_notice(loader,
                          "--set %s does not reach pipeline.%zu, which sets that key itself", key,
                          index);
    }
}

static bool apply_setting(struct loader *loader, json_t *document, const char *setting,
                          struct error *error) {
    const char *equals = strchr(setting, '=');
    if (!equals || equals == setting) {
        error_set(error, "expected KEY.PATH=VALUE");
        return error_hint(error, "for example: --set training.steps=100");
    }
    const char *key = loader_keep(loader, text_format("%.*s", (int)(equals - setting), setting));
    const char *working_folder = real_folder(loader, ".", error);
    json_t *value = loader_keep_json(loader, document_value(equals + 1));
    if (!working_folder)
        return false;
    if (!value)
        return error_set(error, "the value is not UTF-8");
    loader_mark(loader, value, "--set", working_folder);
    notice_overrides(loader, document, key);
    yaml_forget_lines(loader->lines, loader_keep(loader, document_indexed_key(document, key)));
    return document_set(document, key, value, error);
}

// Appends the job that is `own` over `inherited`.
static bool load_job(struct loader *loader, json_t *inherited, json_t *own, const char *name,
                     struct error *error) {
    struct config_jobs *jobs = loader->jobs;
    struct config *config = loader->config = &jobs->items[jobs->count];
    json_t *document = loader_keep_json(loader, document_override(inherited, own));
    loader->own = own;
    if (!deepspeed_translate(loader, document, error))
        return loader_locate(loader, document, "deepspeed", error);
    if (!read_job(loader, document, error) || !settle_job(loader, error) ||
        !settle_data(loader, error))
        return loader_locate(loader, document, "", error);
    jobs->output_dir = config->output_dir;
    config->name = name;
    config->given = document;
    if (name)
        config->output_dir = loader_keep(loader, path_join(jobs->output_dir, name));
    jobs->count++;
    return true;
}

static bool check_pipeline_job(const struct config_jobs *jobs, const json_t *job,
                               struct error *error) {
    const char *name = json_string_value(json_object_get(job, "name"));
    if (!name || !name[0] || name[0] == '.' || name[strspn(name, NAME_CHARACTERS)]) {
        error_set(error, "a job needs a name of letters, digits and _-+. that starts with no dot");
        return error_hint(error, "the name is its folder: {\"name\": \"sft\", \"task\": \"sft\"}");
    }
    for (size_t i = 0; i < jobs->count; i++) {
        if (strcmp(jobs->items[i].name, name) == 0) {
            error_set(error, "an earlier job is also called \"%s\"", name);
            return error_hint(error, "rename one");
        }
    }
    if (json_object_get(job, "output_dir") || json_object_get(job, "pipeline")) {
        error_set(error, "a job cannot have its own output_dir or pipeline");
        return error_hint(error, "set them at the top; each job writes to output_dir/NAME");
    }
    return true;
}

static bool load_pipeline(struct loader *loader, json_t *document, const json_t *pipeline,
                          struct error *error) {
    const char *path = loader->where;
    size_t count = json_array_size(pipeline);
    if (count == 0 || count > CONFIG_MAX_JOBS) {
        error_set(error, "pipeline must be a list of 1 to %d jobs", CONFIG_MAX_JOBS);
        error_hint(error, "write \"pipeline\": [{\"name\": \"sft\", \"task\": \"sft\"}, ...]");
        return loader_locate(loader, document, "", error);
    }
    for (size_t i = 0; i < count; i++) {
        json_t *job = json_array_get(pipeline, i);
        if (!check_pipeline_job(loader->jobs, job, error)) {
            loader->where = path;
            error_context(error, "pipeline.%zu", i);
            return loader_locate(loader, document, "", error);
        }
        const char *name = json_string_value(json_object_get(job, "name"));
        json_t *own = loader_keep_json(loader, json_copy(job));
        json_object_del(own, "name");
        loader->where = loader_keep(loader, text_format("%s, job \"%s\"", path, name));
        if (!load_job(loader, document, own, name, error))
            return false;
    }
    return true;
}

// LaTeX's \boxed, \frac, \alpha and \vec begin with escapes, in JSON or in YAML's double quotes.
static void notice_escapes(struct loader *loader, const char *name, json_t *value) {
    static const char characters[] = "\a\b\f\v", letters[] = "abfv";
    const char *found =
        json_is_string(value) ? strpbrk(json_string_value(value), characters) : NULL;
    if (found)
        loader_notice(
            loader,
            "%s has the control character \\%c; for a backslash, write two between double "
            "quotes",
            name, letters[strchr(characters, *found) - characters]);
    const char *key;
    size_t index;
    json_t *member;
    json_object_foreach(value, key, member) {
        notice_escapes(loader, key, member);
    }
    json_array_foreach(value, index, member) {
        notice_escapes(loader, name, member);
    }
}

static bool load(struct loader *loader, const char *path, const char *const *settings,
                 size_t setting_count, struct error *error) {
    json_t *document = loader_keep_json(loader, document_read(path, &loader->lines, error));
    if (!document)
        return false;
    notice_escapes(loader, "", document);
    loader->folder = real_folder(loader, folder_of(loader, path), error);
    if (!loader->folder)
        return false;
    for (size_t i = 0; i < setting_count; i++)
        if (!apply_setting(loader, document, settings[i], error))
            return error_context(error, "--set %.200s", settings[i]);
    const json_t *pipeline = document_get(document, "pipeline");
    loader->jobs->items = loader_keep(loader, NEW(struct config, pipeline ? CONFIG_MAX_JOBS : 1));
    return pipeline ? load_pipeline(loader, document, pipeline, error)
                    : load_job(loader, NULL, document, NULL, error);
}

static bool load_with(struct loader loader, const char *const *settings, size_t setting_count,
                      struct error *error) {
    *loader.jobs = (struct config_jobs){.values = json_array()};
    bool ok = load(&loader, loader.where, settings, setting_count, error);
    ARRAY_FREE(&loader.origins);
    json_decref(loader.lines);
    if (!ok)
        config_jobs_free(loader.jobs);
    return ok;
}

bool config_load(const char *path, const char *const *settings, size_t setting_count,
                 struct config_jobs *jobs, struct error *error) {
    return load_with((struct loader){.jobs = jobs, .where = path}, settings, setting_count, error);
}

bool config_load_to_plan(const char *path, const char *const *settings, size_t setting_count,
                         struct config_jobs *jobs, struct error *error) {
    struct loader loader = {.jobs = jobs, .where = path, .may_lack_rows = true};
    return load_with(loader, settings, setting_count, error);
}
