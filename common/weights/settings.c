// Checked reading of the JSON files in a model's folder.
#include "common/weights/settings.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/number.h"

json_t *settings_read(const char *path, struct error *error) {
    json_t *settings = file_read_json(path, 16 * MIB, 0, error);
    if (settings && !json_is_object(settings)) {
        json_decref(settings);
        error_set(error, "%s: the file is not a JSON object", path);
        return NULL;
    }
    return settings;
}

bool settings_is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

bool settings_has(const json_t *settings, const char *key) {
    const json_t *value = json_object_get(settings, key);
    return value && !json_is_null(value);
}

json_t *settings_of_text_model(const json_t *config) {
    json_t *text = json_object_get(config, "text_config");
    return json_is_object(text) ? text : (json_t *)config;
}

bool settings_refuse(const json_t *settings, const char *key, const char *reason,
                     struct error *error) {
    char *value =
        json_dumps(json_object_get(settings, key), JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    error_set(error, "%s is %.200s, %s", key, value ? value : "missing", reason);
    free(value);
    return false;
}

static bool is_number_within(const json_t *value, double limit) {
    double number = json_number_value(value);
    return json_is_null(value) || (json_is_number(value) && number >= 0 && number <= limit);
}

bool settings_size(const json_t *settings, const char *key, int32_t limit, int32_t *value,
                   struct error *error) {
    const json_t *found = json_object_get(settings, key);
    if (!found)
        return true;
    double number = json_number_value(found);
    if (!is_number_within(found, limit) || number != floor(number)) {
        char reason[64];
        snprintf(reason, sizeof reason, "and must be a whole number up to %d", limit);
        return settings_refuse(settings, key, reason, error);
    }
    *value = (int32_t)number;
    return true;
}

bool settings_real(const json_t *settings, const char *key, float *value, struct error *error) {
    const json_t *found = json_object_get(settings, key);
    if (!found)
        return true;
    if (!is_number_within(found, FLT_MAX))
        return settings_refuse(settings, key, "and must be a number that is not negative", error);
    *value = (float)json_number_value(found);
    return true;
}

bool settings_positive(const json_t *settings, const char *key, float *value, struct error *error) {
    return settings_real(settings, key, value, error) &&
           (*value > 0 || settings_refuse(settings, key, "and must be above 0", error));
}

bool settings_flag(const json_t *settings, const char *key, bool *value, struct error *error) {
    const json_t *found = json_object_get(settings, key);
    if (!found)
        return true;
    if (!json_is_boolean(found) && !json_is_null(found))
        return settings_refuse(settings, key, "and must be true or false", error);
    *value = json_is_true(found);
    return true;
}

static bool is_among(const json_t *value, const char *values) {
    char *text = text_format("[%s]", values);
    json_t *list = json_loads(text, 0, NULL);
    INVARIANT(list);
    bool found = false;
    for (size_t i = 0; i < json_array_size(list); i++)
        found |= json_equal(value, json_array_get(list, i));
    json_decref(list);
    free(text);
    return found;
}

bool settings_require(const json_t *settings, const struct requirement *requirements,
                      struct error *error) {
    for (const struct requirement *required = requirements; required->key; required++) {
        const json_t *value = json_object_get(settings, required->key);
        if (value && !json_is_null(value) && !is_among(value, required->values)) {
            settings_refuse(settings, required->key, "which Baton does not implement", error);
            return error_hint(error, "%s can be: %s", required->key, required->values);
        }
    }
    return true;
}
