// Resolves the strings that name things: paths, earlier jobs, hub names, functions and templates.
#include <limits.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "coordinator/config/loader.h"
#include "coordinator/hub/hub.h"

enum { MAX_PATH_BYTES = PATH_MAX - 512 }; // leaves room for the names that a job adds

// One spelling for a path, so that a resumed job finds it unchanged from any working directory.
// `folder` has no links in it, which makes it safe to take a leading ".." off its end.
static char *absolute_path(const char *folder, const char *path) {
    struct buffer result = {0};
    const char *home = getenv("HOME");
    bool at_home = home && home[0] == '/' && text_starts_with(path, "~/");
    bool in_folder = path[0] != '/' && !at_home;
    char *parts = at_home ? path_join(home, path + 2) : text_copy(path), *rest = parts;
    buffer_printf(&result, "%s", in_folder && folder[1] ? folder : "");
    for (const char *part; (part = strsep(&rest, "/"));) {
        if (in_folder && strcmp(part, "..") == 0) {
            while (result.bytes && result.data[--result.bytes] != '/')
                continue;
        } else if (part[0] && strcmp(part, ".") != 0) {
            buffer_printf(&result, "/%s", part);
            in_folder = false;
        }
    }
    buffer_printf(&result, "%s", result.bytes ? "" : "/");
    free(parts);
    return result.data;
}

// @NAME is that job's final/, and @NAME/FILE anything else in its folder.
static bool resolve_job(struct loader *loader, const char *text, const char **path,
                        struct error *error) {
    const char *name = text + 1;
    size_t length = strcspn(name, "/");
    for (size_t i = 0; i < loader->jobs->count; i++) {
        const struct config *job = &loader->jobs->items[i];
        if (strlen(job->name) != length || strncmp(job->name, name, length) != 0)
            continue;
        const char *inside = name[length] && name[length + 1] ? name + length + 1 : NULL;
        if (!inside && !task_trains(job->task) && job->task != TASK_EXPORT) {
            error_set(error, "the job \"%s\" writes no model", job->name);
            return error_hint(error, "name a job that trains, or a file: @%s/samples.jsonl",
                              job->name);
        }
        *path = loader_keep(loader, path_join(job->output_dir, inside ? inside : "final"));
        return true;
    }
    error_set(error, "\"%s\" names no earlier job of the pipeline", text);
    return error_hint(error, "@NAME follows the job called NAME; for a file, write ./%s", text);
}

static bool resolve_path(struct loader *loader, const char *folder, const char *text,
                         const char **path, struct error *error) {
    if (text[0] == '@')
        return resolve_job(loader, text, path, error);
    *path = loader_keep(loader, absolute_path(folder, text));
    if (strlen(*path) > MAX_PATH_BYTES) {
        error_set(error, "the path has %zu bytes, and can have %d at most", strlen(*path),
                  MAX_PATH_BYTES);
        return error_hint(error,
                          "choose a shorter one, or reach the place through a symbolic link");
    }
    json_t *as_json = json_string(*path);
    json_decref(as_json);
    if (!as_json) {
        error_set(error, "the path %s is not UTF-8", *path);
        return error_hint(error, "rename the folder");
    }
    return true;
}

static bool resolve_source(struct loader *loader, const char *folder, const char *text,
                           const char **source, struct error *error) {
    if (!resolve_path(loader, folder, text, source, error))
        return false;
    if (text[0] == '@' || path_exists(*source))
        return true;
    if (!hub_name_is_valid(text)) {
        bool is_address = strstr(text, "://");
        error_set(error, "there is no folder %s", is_address ? text : *source);
        if (is_address)
            return error_hint(error,
                              "a model on the hub is OWNER/NAME, without its page's address");
        return error_hint(error, "give a folder, relative to %s, or a hub name: OWNER/NAME",
                          folder);
    }
    *source = text;
    return true;
}

static bool resolve_function(struct loader *loader, const char *folder, const char *text,
                             const char **function, struct error *error) {
    const char *colon = strrchr(text, ':');
    if (!colon || colon == text || !colon[1]) {
        error_set(error, "\"%s\" does not name a function", text);
        return error_hint(error, "write \"FILE.py:FUNCTION\" or \"MODULE:FUNCTION\"");
    }
    const char *file = loader_keep(loader, text_format("%.*s", (int)(colon - text), text));
    if (!strstr(text, ".py:") && !strchr(file, '/'))
        return true;
    if (!resolve_path(loader, folder, file, &file, error))
        return false;
    *function = loader_keep(loader, text_format("%s%s", file, colon));
    return true;
}

// Jinja that does anything has a brace, and a path has none.
static bool resolve_template(struct loader *loader, const char *folder, const char *text,
                             const char **template, struct error *error) {
    if (strchr(text, '{'))
        return true;
    const char *path = NULL;
    struct buffer contents = {0};
    bool ok = resolve_path(loader, folder, text, &path, error) &&
              file_read_text(path, DOCUMENT_LIMIT_BYTES / 2, &contents, error);
    loader_keep(loader, contents.data);
    if (!ok)
        return error_hint(error, "give the template's text, or the path of a .jinja file");
    *template = json_string_value(loader_keep_json(loader, json_string(contents.data)));
    if (!*template || !strchr(*template, '{')) {
        error_set(error, "%s is not a Jinja template in UTF-8", path);
        return error_hint(error, "give a file such as a model's chat_template.jinja");
    }
    return true;
}

bool paths_resolve(struct loader *loader, enum key_type type, const json_t *value,
                   const char **text, struct error *error) {
    const struct origin *origin = loader_origin(loader, value);
    const char *folder = origin ? origin->folder : loader->folder;
    const char *given = *text = json_string_value(value);
    if (loader->unused)
        return true;
    switch (type) {
    case KEY_PATH:
        return resolve_path(loader, folder, given, text, error);
    case KEY_SOURCE:
        return resolve_source(loader, folder, given, text, error);
    case KEY_PROGRAM:
        return !strchr(given, '/') || resolve_path(loader, folder, given, text, error);
    case KEY_FUNCTION:
        return resolve_function(loader, folder, given, text, error);
    case KEY_TEMPLATE:
        return resolve_template(loader, folder, given, text, error);
    case KEY_FILES:
    case KEY_ROWS:
    case KEY_SETS:
        if (!strstr(given, "://"))
            return resolve_path(loader, folder, given, text, error);
        if (text_starts_with(given, HUB_DATA_PREFIX))
            return true;
        error_set(error, "%s is neither a path nor a hub address", given);
        return error_hint(error, "download the file, or write " HUB_DATA_PREFIX
                                 "OWNER/NAME, or OWNER/NAME/FILE");
    default:
        return true;
    }
}
