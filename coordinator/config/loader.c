// Keeps the memory, the origins of values and the notices of a load.
#include "coordinator/config/loader.h"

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
