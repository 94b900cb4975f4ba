// Finds a folder's chat templates, and writes them back.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

#define TEMPLATE_DEFAULT "default"
#define TEMPLATE_TOOL_USE "tool_use"

struct template_file {
    char *name, *source;
    char *origin; // what an error about the source names
};

// Empty when zeroed. The names differ.
struct template_files {
    struct template_file *items;
    size_t count, capacity;
};

// `settings` is tokenizer_config.json. `override` is NULL, or Jinja source that takes the place of
// all the folder's templates.
bool template_files_read(struct template_files *files, const char *folder, const json_t *settings,
                         const char *override, struct error *error);
void template_files_free(struct template_files *files);

bool template_file_write(const char *folder, const char *name, const char *source,
                         struct error *error);
