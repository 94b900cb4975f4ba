// Writes a config back as JSON.
#include <string.h>

#include "coordinator/config/keys.h"

static json_t *section_to_json(const struct key *keys, const void *section, enum task task,
                               const struct config_reward *reward);

static json_t *integer_to_json(int64_t value) {
    if (value == CONFIG_AUTO || value == CONFIG_ALL)
        return json_string(value == CONFIG_AUTO ? "auto" : "all");
    return json_integer(value);
}

static json_t *list_to_json(const struct key *key, const void *field, enum task task) {
    json_t *list = json_array();
    if (key->type == KEY_COUNTS) {
        const struct config_counts *counts = field;
        for (size_t i = 0; i < counts->count; i++)
            json_array_append_new(list, json_integer(counts->items[i]));
    } else if (key->type == KEY_ROWS && ((const struct config_data *)field)->mixture.count) {
        const struct config_mixture *mixture = &((const struct config_data *)field)->mixture;
        for (size_t i = 0; i < mixture->count; i++)
            json_array_append_new(list, section_to_json(key->keys, &mixture->items[i], task, NULL));
    } else if (key->type == KEY_TOOLS) {
        const struct config_tools *tools = field;
        for (size_t i = 0; i < tools->count; i++)
            json_array_append_new(list, section_to_json(key->keys, &tools->items[i], task, NULL));
    } else if (key->type == KEY_REWARDS) {
        const struct config_rewards *rewards = field;
        for (const struct config_reward *item = rewards->items;
             json_array_size(list) < rewards->count; item++)
            json_array_append_new(list, section_to_json(key->keys, item, task, item));
    } else {
        const struct config_texts *texts = field;
        for (size_t i = 0; i < texts->count; i++)
            json_array_append_new(list, json_string(texts->items[i]));
    }
    return list;
}

static json_t *sets_to_json(const struct key *key, const struct config_data *data, enum task task) {
    if (!data->sets.count)
        return list_to_json(key, &data->eval, task);
    json_t *sets = json_object();
    for (size_t i = 0; i < data->sets.count; i++)
        json_object_set_new(sets, data->sets.items[i].name,
                            section_to_json(key->keys, &data->sets.items[i], task, NULL));
    return sets;
}

// NULL for a key that has no field.
static json_t *value_to_json(const struct key *key, const void *field, enum task task) {
    const double *reals = field;
    unsigned index;
    switch (key->type) {
    case KEY_INTEGER:
        return integer_to_json(*(const int64_t *)field);
    case KEY_REAL:
        return key_takes_auto(key) && *reals == CONFIG_AUTO ? json_string("auto")
                                                            : json_real(*reals);
    case KEY_PAIR:
        return json_pack("[ff]", reals[0], reals[1]);
    case KEY_BOOLEAN:
        return json_boolean(*(const bool *)field);
    case KEY_SWITCH:
        memcpy(&index, field, sizeof index);
        return index == SWITCH_AUTO ? json_string("auto") : json_boolean(index == SWITCH_ON);
    case KEY_CHOICE:
        memcpy(&index, field, sizeof index);
        return json_string(key->choices[index] ? key->choices[index] : "auto");
    case KEY_TEXT:
    case KEY_PATH:
    case KEY_SOURCE:
    case KEY_PROGRAM:
    case KEY_FUNCTION:
    case KEY_TEMPLATE:
        return json_pack("s?", *(const char *const *)field);
    case KEY_OBJECT:
    case KEY_NAMES:
        return *(json_t *const *)field ? json_deep_copy(*(json_t *const *)field) : json_null();
    case KEY_COUNTS:
    case KEY_TEXTS:
    case KEY_FILES:
    case KEY_ROWS:
    case KEY_WORDS:
    case KEY_REWARDS:
    case KEY_TOOLS:
        return list_to_json(key, field, task);
    case KEY_SETS:
        return sets_to_json(key, field, task);
    case KEY_SECTION:
    case KEY_MODEL:
        return section_to_json(key->keys, field, task, NULL);
    case KEY_IMPORT:
    case KEY_JOBS:
    case KEY_REMARK:
        break;
    }
    return NULL;
}

// `reward` is the section itself, if it is one.
static json_t *section_to_json(const struct key *keys, const void *section, enum task task,
                               const struct config_reward *reward) {
    json_t *object = json_object();
    for (const struct key *key = keys; key->name; key++) {
        if (!key_serves(key, task) || (reward && !key_fits(key, reward->form)))
            continue;
        json_t *value = value_to_json(key, (const char *)section + key->offset, task);
        if (value)
            json_object_set_new(object, key->name, value);
    }
    return object;
}

json_t *config_to_json(const struct config *config) {
    struct config written = *config;
    if (written.training.steps != CONFIG_AUTO)
        written.training.epochs = CONFIG_AUTO;
    written.rewards.count -= config_has_own_reward(config);
    json_t *document = section_to_json(config_keys, &written, config->task, NULL);
    const struct {
        const char *name;
        bool is_used;
    } sections[] = {{"environment", config->environment.python},
                    {"agent", config_has_agent(config)},
                    {"episodes", config_has_episodes(config)}};
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        if (!sections[i].is_used && json_object_get(document, sections[i].name))
            json_object_set_new(document, sections[i].name, json_null());
    return document;
}
