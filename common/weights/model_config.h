// A model's config.json and generation_config.json, kept from a job's start for its exports.
#pragma once

#include <jansson.h>

#include "common/weights/architecture.h"

// Empty when zeroed.
struct model_config {
    json_t *config, *generation;
    struct end_tokens end_tokens; // that the files name
};

// An adapter's generation_config.json takes the place of its base's, and its end tokens are added.
// `adapter_folder` may be empty. Whatever this returns, call model_config_free.
bool model_config_read(struct model_config *source, const char *folder, const char *adapter_folder,
                       struct error *error);
void model_config_free(struct model_config *source);

// What an export changes.
struct config_export {
    const char *folder; // which exists
    const struct model_shape *shape;
    enum dtype dtype;
    struct end_tokens end_tokens; // none keeps the source's
    bool keeps_padding; // the score was not trained at the end token, so pad_token_id may matter
    bool is_adapter;    // transformers would take a folder with config.json for a model
};

bool model_config_write(const struct model_config *source, const struct config_export *export,
                        struct error *error);
