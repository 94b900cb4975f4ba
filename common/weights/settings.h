// Checked reading of the JSON files in a model's folder. Errors name the key; callers add the file.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/base/error.h"

json_t *settings_read(const char *path, struct error *error); // an object of at most 16 MiB

bool settings_is_text(const json_t *value, const char *text); // `value` may be NULL

bool settings_has(const json_t *settings, const char *key); // and not as null

// The part of a config.json that describes the language model: its text_config, or else all of it.
json_t *settings_of_text_model(const json_t *config);

// A missing key leaves `value` as it is, and null reads as 0 or false.
bool settings_size(const json_t *settings, const char *key, int32_t limit, int32_t *value,
                   struct error *error);
bool settings_real(const json_t *settings, const char *key, float *value, struct error *error);
bool settings_positive(const json_t *settings, const char *key, float *value, struct error *error);
bool settings_flag(const json_t *settings, const char *key, bool *value, struct error *error);

// An option that Baton implements for some values only. It may always be missing or null.
struct requirement {
    const char *key;
    const char *values; // JSON, separated by commas
};

// The list ends with a NULL key.
bool settings_require(const json_t *settings, const struct requirement *requirements,
                      struct error *error);

// Fails with `key is VALUE, reason`.
bool settings_refuse(const json_t *settings, const char *key, const char *reason,
                     struct error *error);
