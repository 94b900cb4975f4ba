// Reads chat templates from each place where transformers keeps them, with its precedence.
#include "coordinator/text/templates.h"

#include <dirent.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "coordinator/text/utf8.h"

#define DEFAULT_FILE "chat_template.jinja"
#define NAMED_FOLDER "additional_chat_templates"
#define EXTENSION ".jinja"
#define PROCESSOR_FILE "chat_template.json"

enum { MAX_FILE_BYTES = 16 << 20 };

static struct template_file *find(const struct template_files *files, const char *name) {
    for (size_t index = 0; index < files->count; index++)
        if (strcmp(files->items[index].name, name) == 0)
            return &files->items[index];
    return NULL;
}

static void free_file(struct template_file *file) {
    free(file->name);
    free(file->source);
    free(file->origin);
}

// A later template replaces an earlier one of its name.
static void put(struct template_files *files, const char *name, const char *source,
                const char *origin) {
    struct template_file file = {text_copy(name), text_copy(source), text_copy(origin)};
    struct template_file *earlier = find(files, name);
    if (earlier) {
        free_file(earlier);
        *earlier = file;
    } else {
        ARRAY_PUSH(files, file);
    }
}

static bool read_file(struct template_files *files, const char *name, const char *folder,
                      const char *file, struct error *error) {
    char *path = path_join(folder, file);
    struct buffer text = {0};
    bool ok = file_read_text(path, MAX_FILE_BYTES, &text, error) &&
              (utf8_valid_bytes(text.data, strlen(text.data)) == text.bytes ||
               error_set(error, "%s: the file is not UTF-8 text", path));
    if (ok)
        put(files, name, text.data, path);
    buffer_free(&text);
    free(path);
    return ok;
}

static int is_template(const struct dirent *entry) {
    return entry->d_name[0] != '.' && text_ends_with(entry->d_name, EXTENSION);
}

static bool read_named_files(struct template_files *files, const char *parent,
                             struct error *error) {
    char *folder = path_join(parent, NAMED_FOLDER);
    struct dirent **entries = NULL;
    int count = path_is_folder(folder) ? scandir(folder, &entries, is_template, alphasort) : 0;
    bool ok = count >= 0 || error_system(error, "cannot list %s", folder);
    for (int index = 0; index < count; index++) {
        const char *file = entries[index]->d_name;
        char *name = text_format("%.*s", (int)(strlen(file) - strlen(EXTENSION)), file);
        ok = ok && read_file(files, name, folder, file, error);
        free(name);
        free(entries[index]);
    }
    free(entries);
    free(folder);
    return ok;
}

// The setting is one template, a list of {"name", "template"}, or an object of them by name.
static bool read_setting(struct template_files *files, const char *folder, const char *file,
                         const json_t *settings, struct error *error) {
    json_t *setting = json_object_get(settings, "chat_template"), *item;
    json_t *sources = json_is_object(setting) ? json_copy(setting) : json_object();
    if (json_is_string(setting))
        json_object_set(sources, TEMPLATE_DEFAULT, setting);
    size_t index;
    json_array_foreach(setting, index, item) {
        json_object_set(sources, json_string_value(json_object_get(item, "name")),
                        json_object_get(item, "template"));
    }
    char *origin = text_format("%s/%s: chat_template", folder, file);
    bool ok = true;
    const char *name;
    json_object_foreach(sources, name, item) {
        // An export makes the name a file's.
        if (strchr(name, '/'))
            ok = error_set(error, "%s: a template's name cannot have a slash", origin);
        else if (json_is_string(item))
            put(files, name, json_string_value(item), origin);
    }
    free(origin);
    json_decref(sources);
    return ok;
}

// Where older models that also take images keep theirs.
static bool read_processor_file(struct template_files *files, const char *folder,
                                struct error *error) {
    if (!folder_has(folder, PROCESSOR_FILE))
        return true;
    char *path = path_join(folder, PROCESSOR_FILE);
    json_t *settings = file_read_json(path, MAX_FILE_BYTES, 0, error);
    bool ok = settings && read_setting(files, folder, PROCESSOR_FILE, settings, error);
    json_decref(settings);
    free(path);
    return ok;
}

static bool read_folder(struct template_files *files, const char *folder, const json_t *settings,
                        struct error *error) {
    if (folder_has(folder, DEFAULT_FILE) &&
        !read_file(files, TEMPLATE_DEFAULT, folder, DEFAULT_FILE, error))
        return false;
    if (!read_named_files(files, folder, error))
        return false;
    if (files->count == 0 && !read_setting(files, folder, "tokenizer_config.json", settings, error))
        return false;
    return files->count > 0 || read_processor_file(files, folder, error);
}

bool template_files_read(struct template_files *files, const char *folder, const json_t *settings,
                         const char *override, struct error *error) {
    if (!override)
        return read_folder(files, folder, settings, error) ||
               error_hint(error, "mend that file, or set model.chat_template");
    put(files, TEMPLATE_DEFAULT, override, "chat_template");
    return true;
}

void template_files_free(struct template_files *files) {
    for (size_t index = 0; index < files->count; index++)
        free_file(&files->items[index]);
    ARRAY_FREE(files);
}

bool template_file_write(const char *folder, const char *name, const char *source,
                         struct error *error) {
    bool is_default = strcmp(name, TEMPLATE_DEFAULT) == 0;
    char *named = path_join(folder, NAMED_FOLDER);
    char *path =
        is_default ? path_join(folder, DEFAULT_FILE) : text_format("%s/%s" EXTENSION, named, name);
    bool ok = (is_default || folder_make(named, error)) &&
              file_write(path, source, strlen(source), error);
    free(path);
    free(named);
    return ok;
}
