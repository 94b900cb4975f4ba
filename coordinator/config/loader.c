// Keeps the memory, the origins of values and the notices of a load.
#include "coordinator/config/loader.h"

#include <string.h>

#include "coordinator/config/yaml_file.h"

void *loader_keep(struct loader *loader, void *block) {
    ARRAY_PUSH(&loader->jobs->blocks, block);
    return block;
}

json_t *loader_keep_json(struct loader *loader, json_t *value) {
    json_array_append_new(loader->jobs->values, value);
    return value;
}

void loader_mark(struct loader *loader, json_t *value, const char *label, const char *folder) {
    if (json_is_boolean(value) || json_is_null(value)) // jansson has one of each for all documents
        return;
    loader_keep_json(loader, json_incref(value)); // so that no other value gets its address
    ARRAY_PUSH(&loader->origins, (struct origin){value, label, folder});
    size_t index;
    const char *name;
    json_t *child;
    json_array_foreach(value, index, child) loader_mark(loader, child, label, folder);
    json_object_foreach(value, name, child) loader_mark(loader, child, label, folder);
}

const struct origin *loader_origin(const struct loader *loader, const json_t *value) {
    for (size_t i = loader->origins.count; i-- > 0;)
        if (loader->origins.items[i].value == value)
            return &loader->origins.items[i];
    return NULL;
}

const char *loader_name(struct loader *loader, const char *key, const json_t *value) {
    const struct origin *origin = loader_origin(loader, value);
    return origin ? loader_keep(loader, text_format("%s (from %s)", key, origin->label)) : key;
}

// A job's own key wins over the one at the top.
static int key_line(struct loader *loader, const char *key) {
    const char *own = loader_keep(loader, text_format("pipeline.%zu.%s", loader->jobs->count, key));
    int line = yaml_line(loader->lines, own);
    return line ? line : yaml_line(loader->lines, key);
}

// A message about a job starts with its key, and one that is missing has its section's line.
static int leading_key_line(struct loader *loader, const json_t *document, const char *message) {
    char *key = loader_keep(loader, text_format("%.*s", (int)strcspn(message, " :"), message));
    if (!key_line(loader, key) && !document_get(document, key) && strchr(key, '.'))
        *strrchr(key, '.') = '\0';
    return key_line(loader, key);
}

static int any_key_line(struct loader *loader, const char *section, const char *message) {
    char *rest = loader_keep(loader, text_copy(message));
    int line = 0;
    while (!line && rest)
        line = key_line(loader, loader_keep(loader, key_join(section, strsep(&rest, " ,:"))));
    return line ? line : key_line(loader, section);
}

bool loader_locate(struct loader *loader, const json_t *document, const char *section,
                   struct error *error) {
    int line = loader->unknown_key ? key_line(loader, loader->unknown_key)
               : section[0]        ? any_key_line(loader, section, error->message)
                                   : leading_key_line(loader, document, error->message);
    return line ? error_context(error, "%s, line %d", loader->where, line)
                : error_context(error, "%s", loader->where);
}

void loader_notice(struct loader *loader, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = loader_keep(loader, text_format_list(format, arguments));
    va_end(arguments);
    buffer_printf(&loader->jobs->notices, "%s: %s\n", loader->where, text);
}

void config_jobs_free(struct config_jobs *jobs) {
    for (size_t i = 0; i < jobs->blocks.count; i++)
        free(jobs->blocks.items[i]);
    ARRAY_FREE(&jobs->blocks);
    buffer_free(&jobs->notices);
    json_decref(jobs->values);
    *jobs = (struct config_jobs){0};
}
