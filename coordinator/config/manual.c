// Writes the table of keys out for others: a JSON Schema for editors and a reference for people.
#include <math.h>
#include <string.h>

#include "coordinator/config/loader.h"

static json_t *schema_of(const struct key *key);

static json_t *bound(double value) {
    return value == floor(value) ? json_integer((json_int_t)value) : json_real(value);
}

static json_t *number_schema(const struct key *key, const char *type) {
    json_t *schema = json_pack("{ss so}", "type", type,
                               key->above_low ? "exclusiveMinimum" : "minimum", bound(key->low));
    if (key->high != 0 || key->type == KEY_INTEGER)
        json_object_set_new(schema, key->below_high ? "exclusiveMaximum" : "maximum",
                            bound(key_high(key)));
    return schema;
}

static json_t *object_schema(json_t *properties) {
    return json_pack("{ss so sb}", "type", "object", "properties", properties,
                     "additionalProperties", false);
}

static json_t *section_schema(const struct key *keys) {
    json_t *properties = json_object();
    for (const struct key *key = keys; key->name; key++)
        json_object_set_new(properties, key->name, schema_of(key));
    return object_schema(properties);
}

static json_t *list_schema(json_t *items) {
    return json_pack("{ss so}", "type", "array", "items", items);
}

static json_t *reward_schema(const struct key *keys) {
    json_t *schema = section_schema(keys), *forms = json_array();
    for (const char *const *form = reward_form_names; *form; form++)
        json_array_append_new(forms, json_pack("{s[s]}", "required", *form));
    json_object_set_new(schema, "oneOf", forms);
    return schema;
}

static json_t *job_schema(void) {
    json_t *properties =
        json_pack("{s{ss ss}}", "name", "description", "The job's folder.", "type", "string");
    for (const struct key *key = config_keys; key->name; key++)
        if (key->type != KEY_JOBS && key->type != KEY_REMARK &&
            strcmp(key->name, "output_dir") != 0)
            json_object_set_new(properties, key->name,
                                json_pack("{ss+}", "$ref", "#/properties/", key->name));
    json_t *schema = object_schema(properties);
    json_object_set_new(schema, "required", json_pack("[s]", "name"));
    return schema;
}

static json_t *typed(const char *type) {
    return json_pack("{ss}", "type", type);
}

static json_t *words_of(const struct key *key) {
    json_t *words = json_array();
    for (const char *const *choice = key->choices; choice && *choice; choice++)
        json_array_append_new(words, json_string(*choice));
    return words;
}

// A list of the shapes that a key's value may have, apart from single words.
static json_t *shapes_of(const struct key *key) {
    switch (key->type) {
    case KEY_INTEGER:
        return json_pack("[o]", number_schema(key, "integer"));
    case KEY_REAL:
        return json_pack("[o]", number_schema(key, "number"));
    case KEY_PAIR:
        return json_pack("[{ss so si si}]", "type", "array", "items", number_schema(key, "number"),
                         "minItems", 2, "maxItems", 2);
    case KEY_COUNTS:
        return json_pack("[o]", list_schema(number_schema(key, "integer")));
    case KEY_BOOLEAN:
    case KEY_SWITCH:
        return json_pack("[o]", typed("boolean"));
    case KEY_CHOICE:
        return json_array();
    case KEY_TEXTS:
    case KEY_FILES:
        if (key->choices)
            return json_pack("[o]", list_schema(json_pack("{so}", "enum", words_of(key))));
        return json_pack("[oo]", typed("string"), list_schema(typed("string")));
    case KEY_ROWS:
        return json_pack("[ooo]", typed("string"), list_schema(typed("string")),
                         list_schema(section_schema(key->keys)));
    case KEY_SETS:
        return json_pack("[oo{ss s{s[ooo]}}]", typed("string"), list_schema(typed("string")),
                         "type", "object", "additionalProperties", "anyOf", typed("string"),
                         list_schema(typed("string")), section_schema(key->keys));
    case KEY_WORDS:
        return json_pack("[o]", list_schema(typed("string")));
    case KEY_OBJECT:
        return json_pack("[o]", typed("object"));
    case KEY_NAMES:
        return json_pack("[{ss so}]", "type", "object", "additionalProperties", typed("string"));
    case KEY_SECTION:
        return json_pack("[o]", section_schema(key->keys));
    case KEY_MODEL:
        return json_pack("[oo]", typed("string"), section_schema(key->keys));
    case KEY_REWARDS:
        return json_pack("[o]", list_schema(reward_schema(key->keys)));
    case KEY_TOOLS:
        return json_pack("[o]", list_schema(section_schema(key->keys)));
    case KEY_IMPORT:
        return json_pack("[oo]", typed("string"), typed("object"));
    case KEY_JOBS:
        return json_pack("[o]", list_schema(job_schema()));
    default:
        return json_pack("[o]", typed("string"));
    }
}

static const struct preset *preset_of(const struct key *key) {
    for (const struct preset *preset = config_presets; preset->key; preset++)
        if (strcmp(strchr(preset->key, '.') + 1, key->name) == 0)
            return preset;
    return NULL;
}

// Any key may be null, which stands for its default.
static json_t *schema_of(const struct key *key) {
    json_t *schema = json_pack("{ss}", "description", key->help);
    if (key->fallback && !preset_of(key))
        json_object_set_new(schema, "default", document_value(key->fallback));
    json_t *shapes = shapes_of(key), *words = words_of(key);
    if (key_takes_auto(key) || key->takes_all)
        json_array_append_new(words, json_string(key->takes_all ? "all" : "auto"));
    if (json_array_size(shapes) == 1 && json_array_size(words) == 0) {
        json_object_update(schema, json_array_get(shapes, 0));
        json_object_set_new(schema, "type",
                            json_pack("[Os]", json_object_get(schema, "type"), "null"));
    } else {
        json_array_append_new(words, json_null());
        json_array_append_new(shapes, json_pack("{sO}", "enum", words));
        json_object_set(schema, "anyOf", shapes);
    }
    json_decref(words);
    json_decref(shapes);
    return schema;
}

char *config_schema(void) {
    json_t *schema = json_pack("{ss ss}", "$schema", "http://json-schema.org/draft-07/schema#",
                               "title", "Baton's run.json");
    json_object_update_new(schema, section_schema(config_keys));
    char *dump = json_dumps(schema, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    char *text = text_format("%s\n", dump);
    free(dump);
    json_decref(schema);
    return text;
}

// The tables that have been written, with the key that each was first met under.
struct reference {
    struct buffer text;
    ARRAY(struct listed {
        const struct key *key;
        char *path;
    })
    listed;
};

static void write_tasks(struct buffer *text, unsigned tasks) {
    const char *separator = " For ";
    for (enum task task = 0; task < TASK_COUNT; task++) {
        if (!(tasks & BIT(task)) || (task_is_rl(task) && task != TASK_PPO))
            continue;
        buffer_printf(text, task == TASK_PPO ? "%sRL" : "%s`%s`", separator, task_name(task));
        separator = ", ";
    }
    buffer_printf(text, ".");
}

static void write_row(struct buffer *text, const struct key *key, const char *path,
                      bool free_section) {
    static const char *const changes[] = {
        [CHANGE_NEVER] = "", [CHANGE_UPWARD] = "upward", [CHANGE_FREELY] = "yes"};
    buffer_printf(text, "| `%s` | ", path);
    key_describe(key, text);
    if (key->required)
        buffer_printf(text, " | required | ");
    else if (preset_of(key))
        buffer_printf(text, " | [by task](#presets) | ");
    else if (key->usual || !key->fallback)
        buffer_printf(text, " | %s | ", key->usual ? key->usual : "");
    else
        buffer_printf(text, " | `%s` | ", key->fallback);
    buffer_printf(text, "%s", key->help);
    if (key->tasks)
        write_tasks(text, key->tasks);
    buffer_printf(text, " | %s |\n", changes[free_section ? CHANGE_FREELY : key->change]);
}

// Tables that share rows, as the models' do, share all those from some row to their end.
static bool is_same_key(const struct key *one, const struct key *other) {
    return strcmp(one->name, other->name) == 0 && strcmp(one->help, other->help) == 0;
}

static void write_rows(struct reference *reference, const struct key *keys, const char *section,
                       bool free_section) {
    for (const struct key *key = keys; key->name; key++) {
        for (size_t i = 0; i < reference->listed.count; i++) {
            if (is_same_key(reference->listed.items[i].key, key)) {
                buffer_printf(
                    &reference->text, "| `%s.*` | | | The keys of `%s`, from `%s` on. | %s |\n",
                    section, reference->listed.items[i].path, key->name, free_section ? "yes" : "");
                return;
            }
        }
        ARRAY_PUSH(&reference->listed, (struct listed){key, text_copy(section)});
        char *path = key_join(section, key->name);
        write_row(&reference->text, key, path, free_section);
        const char *item = key->type == KEY_ROWS ? ".N" : key->type == KEY_SETS ? ".NAME" : "";
        char *inner = text_format("%s%s", path, item);
        if (key->keys)
            write_rows(reference, key->keys, inner, free_section);
        free(inner);
        free(path);
    }
}

static void write_heading(struct buffer *text) {
    buffer_printf(text, "\n| key | takes | default | meaning | may change on resuming |\n"
                        "| --- | --- | --- | --- | --- |\n");
}

static void write_presets(struct buffer *text) {
    buffer_printf(text, "\n### Presets\n\nThe RL tasks differ only in these defaults.\n\n| key |");
    for (int i = 0; i < PRESET_TASKS; i++)
        buffer_printf(text, " `%s` |", task_name(TASK_PPO + i));
    buffer_printf(text, "\n| --- |");
    for (int i = 0; i < PRESET_TASKS; i++)
        buffer_printf(text, " --- |");
    for (const struct preset *preset = config_presets; preset->key; preset++) {
        buffer_printf(text, "\n| `%s` |", preset->key);
        for (int i = 0; i < PRESET_TASKS; i++)
            buffer_printf(text, " `%s` |", preset->values[i]);
    }
    buffer_printf(text, "\n\nTwo losses have defaults of their own, whatever the task.\n\n"
                        "| `algorithm.loss` | key | default |\n| --- | --- | --- |\n");
    const struct key *loss = key_find(key_find(config_keys, "algorithm")->keys, "loss");
    for (const struct loss_preset *preset = config_loss_presets; preset->key; preset++)
        buffer_printf(text, "| `%s` | `%s` | `%s` |\n", loss->choices[preset->loss], preset->key,
                      preset->value);
}

char *config_reference(void) {
    struct reference reference = {0};
    struct buffer *text = &reference.text;
    buffer_printf(text, "## Reference\n");
    write_heading(text);
    for (const struct key *key = config_keys; key->name; key++)
        if (key->type != KEY_SECTION)
            write_row(text, key, key->name, false);
    for (const struct key *key = config_keys; key->name; key++) {
        if (!key->keys)
            continue;
        buffer_printf(text, "\n### `%s`\n\n%s", key->name, key->help);
        if (key->tasks)
            write_tasks(text, key->tasks);
        buffer_printf(text, "\n");
        write_heading(text);
        char *section = text_format(key_lists_objects(key) ? "%s.N" : "%s", key->name);
        write_rows(&reference, key->keys, section, key->change == CHANGE_FREELY);
        free(section);
    }
    write_presets(text);
    for (size_t i = 0; i < reference.listed.count; i++)
        free(reference.listed.items[i].path);
    ARRAY_FREE(&reference.listed);
    return text->data;
}
