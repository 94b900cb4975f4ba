// Fills a config's fields from JSON, checking each value against its row of the table.
#include <float.h>
#include <math.h>
#include <string.h>

#include "coordinator/config/loader.h"

// A key as it stands in one document.
struct slot {
    const struct key *key;
    const char *path;
    json_t *value;
    void *field;
};

static bool read_value(struct loader *loader, const struct slot *slot, struct error *error);

static const char *nearest_choice(const struct key *key, const char *text) {
    const char *best = NULL;
    size_t best_distance = SIZE_MAX;
    for (const char *const *choice = key->choices; choice && *choice; choice++) {
        size_t distance = spelling_distance(text, *choice);
        if (distance == SIZE_MAX && strcasestr(text, *choice)) // such as "grpo " or "cuda:0"
            distance = strlen(text) - strlen(*choice);
        if (distance < best_distance) {
            best = *choice;
            best_distance = distance;
        }
    }
    return best;
}

// Kernels get a number in fp32, where one that is near 0 or an open bound must not land on it.
static bool is_lost_in_fp32(const struct key *key, const json_t *value) {
    double number = json_number_value(value);
    return (number != 0 && fabs(number) < FLT_MIN) ||
           (key->below_high && number < key->high && (float)fmax(number, 0) == key->high);
}

static bool refuse_value(struct loader *loader, const struct slot *slot, struct error *error) {
    const struct key *key = slot->key;
    struct buffer takes = {0};
    key_describe(key, &takes);
    if (key->type <= KEY_REAL && key->high == 0 && json_number_value(slot->value) > key_high(key))
        buffer_printf(&takes, ", at most %.10g", key_high(key));
    error_set(error, "%s must be %s, not %s", loader_name(loader, slot->path, slot->value),
              takes.data, document_excerpt(slot->value).text);
    buffer_free(&takes);

    const json_t *numbers[] = {slot->value, json_array_get(slot->value, 0),
                               json_array_get(slot->value, 1)};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (is_lost_in_fp32(key, numbers[i]))
            return error_hint(error,
                              "in fp32, %.15g is as good as %g: choose a number further from that",
                              json_number_value(numbers[i]),
                              json_number_value(numbers[i]) < FLT_MIN ? 0 : key->high);
    const char *text = json_string_value(slot->value);
    if (text && !text[0])
        return error_hint(error, "it cannot be empty; null stands for the default");
    if (text && nearest_choice(key, text))
        return error_hint(error, "did you mean \"%s\"?", nearest_choice(key, text));
    json_t *unquoted = text ? loader_keep_json(loader, document_value(text)) : NULL;
    if (unquoted && !json_is_string(unquoted))
        return error_hint(error, "write it without the quotes");
    if (key->type == KEY_SECTION)
        return error_hint(error, "write {\"%s\": ...}", key->keys[0].name);
    return error_hint(error, "%s: %s", key->name, key->help);
}

static bool is_in_range(const struct key *key, const json_t *value, bool whole) {
    double number = json_number_value(value), high = key_high(key);
    return json_is_number(value) && !is_lost_in_fp32(key, value) &&
           (!whole || number == floor(number)) &&
           (key->above_low ? number > key->low : number >= key->low) &&
           (key->below_high ? number < high : number <= high);
}

static bool is_auto(const struct slot *slot) {
    return key_takes_auto(slot->key) && document_is_word(slot->value, "auto");
}

// Each take_ function stores a value of the right kind, and returns false for any other.

static bool take_integer(const struct slot *slot) {
    int64_t *field = slot->field;
    if (is_auto(slot))
        *field = CONFIG_AUTO;
    else if (slot->key->takes_all && document_is_word(slot->value, "all"))
        *field = CONFIG_ALL;
    else if (is_in_range(slot->key, slot->value, true))
        *field = (int64_t)json_number_value(slot->value);
    else
        return false;
    return true;
}

static bool take_real(const struct slot *slot) {
    *(double *)slot->field = is_auto(slot) ? CONFIG_AUTO : json_number_value(slot->value);
    return is_auto(slot) || is_in_range(slot->key, slot->value, false);
}

static bool take_pair(const struct slot *slot) {
    bool ok = json_array_size(slot->value) == 2;
    for (size_t i = 0; ok && i < 2; i++) {
        ok = is_in_range(slot->key, json_array_get(slot->value, i), false);
        ((double *)slot->field)[i] = json_number_value(json_array_get(slot->value, i));
    }
    return ok;
}

static bool take_counts(struct loader *loader, const struct slot *slot) {
    size_t count = json_array_size(slot->value);
    int64_t *items = loader_keep(loader, NEW(int64_t, count));
    for (size_t i = 0; i < count; i++) {
        if (!is_in_range(slot->key, json_array_get(slot->value, i), true))
            return false;
        items[i] = (int64_t)json_number_value(json_array_get(slot->value, i));
    }
    *(struct config_counts *)slot->field = (struct config_counts){items, count};
    return json_is_array(slot->value);
}

static bool take_boolean(const struct slot *slot) {
    *(bool *)slot->field = json_is_true(slot->value);
    return json_is_boolean(slot->value);
}

static bool take_switch(const struct slot *slot) {
    enum config_switch given = json_is_true(slot->value) ? SWITCH_ON : SWITCH_OFF;
    *(enum config_switch *)slot->field = is_auto(slot) ? SWITCH_AUTO : given;
    return is_auto(slot) || json_is_boolean(slot->value);
}

// That of the NULL at their end, if it is none of them.
static unsigned choice_index(const char *const *choices, const json_t *value) {
    unsigned index = 0;
    while (choices[index] && !document_is_word(value, choices[index]))
        index++;
    return index;
}

static bool take_choice(const struct slot *slot) {
    const char *const *choices = slot->key->choices;
    unsigned index = choice_index(choices, slot->value);
    _Static_assert(sizeof(enum task) == sizeof index, "enums are stored as unsigned");
    memcpy(slot->field, &index, sizeof index);
    return choices[index] || is_auto(slot);
}

static bool take_object(const struct slot *slot) {
    const char *name;
    json_t *value;
    json_object_foreach(slot->value, name, value) {
        if (slot->key->type == KEY_NAMES && !json_string_length(value))
            return false;
    }
    *(json_t **)slot->field = slot->value;
    return json_is_object(slot->value);
}

static bool read_text(struct loader *loader, const struct slot *slot, json_t *value,
                      const char **text, struct error *error) {
    const char *const *choices = slot->key->choices;
    if (choices && !choices[choice_index(choices, value)])
        return refuse_value(loader, &(struct slot){slot->key, slot->path, value, NULL}, error);
    if (!json_is_string(value) || (!json_string_length(value) && slot->key->type != KEY_WORDS))
        return refuse_value(loader, slot, error);
    return paths_resolve(loader, slot->key->type, value, text, error) ||
           error_context(error, "%s", loader_name(loader, slot->path, value));
}

static bool read_texts(struct loader *loader, const struct slot *slot, struct error *error) {
    bool is_list = json_is_array(slot->value);
    if (!is_list && slot->key->type == KEY_WORDS)
        return refuse_value(loader, slot, error);
    size_t count = is_list ? json_array_size(slot->value) : 1;
    const char **items = loader_keep(loader, NEW(const char *, count + 1));
    for (size_t i = 0; i < count; i++)
        if (!read_text(loader, slot, is_list ? json_array_get(slot->value, i) : slot->value,
                       &items[i], error))
            return false;
    *(struct config_texts *)slot->field = (struct config_texts){items, count};
    return true;
}

static struct slot slot_within(struct loader *loader, const struct slot *section,
                               const struct key *key) {
    json_t *value = json_object_get(section->value, key->name);
    return (struct slot){key, loader_keep(loader, key_join(section->path, key->name)),
                         json_is_null(value) ? NULL : value, (char *)section->field + key->offset};
}

static void read_defaults(struct loader *loader, const struct slot *section) {
    for (const struct key *key = section->key->keys; key->name; key++) {
        struct slot slot = slot_within(loader, section, key);
        if (key->type == KEY_SECTION || key->type == KEY_MODEL) {
            read_defaults(loader, &slot);
        } else if (key->fallback && key->type != KEY_PATH) {
            struct error error;
            slot.value = loader_keep_json(loader, document_value(key->fallback));
            bool default_is_valid = read_value(loader, &slot, &error);
            INVARIANT(default_is_valid);
        }
    }
}

static bool refuse_key(struct loader *loader, const struct slot *section, const char *name,
                       struct error *error) {
    const char *path = loader_keep(loader, key_join(section->path, name));
    loader->unknown_key = path;
    error_set(error, "unknown key %s",
              loader_name(loader, path, json_object_get(section->value, name)));
    const char *nearest = loader_keep(loader, key_nearest(section->path, name));
    if (nearest && strcmp(nearest, path) == 0)
        return error_hint(error, "a dot stands for nesting: write {\"a\": {\"b\": ...}} for a.b");
    if (nearest)
        return error_hint(error, "did you mean %s?", nearest);
    struct buffer names = {0};
    for (const struct key *key = section->key->keys; key->name; key++)
        buffer_printf(&names, "%s%s", names.bytes ? ", " : "", key->name);
    return error_hint(error, "the keys here are %s", (char *)loader_keep(loader, names.data));
}

// Checks a value that the task has no use for, and leaves its field as it is. One file may serve
// several tasks, so this is no error.
static bool read_unused(struct loader *loader, struct slot slot, struct error *error) {
    if (document_get(loader->own, slot.path))
        loader_notice(loader, "%s has no effect in the task %s", slot.path,
                      task_name(loader->config->task));
    struct config dropped; // has room for any field
    slot.field = &dropped;
    loader->unused = true;
    bool ok = read_value(loader, &slot, error);
    loader->unused = false;
    return ok;
}

// Unknown keys come first: a misspelt one is the likely cause of a missing one.
static bool check_names(struct loader *loader, const struct slot *section, struct error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(section->value, name, value) {
        if (!key_find(section->key->keys, name))
            return refuse_key(loader, section, name, error);
    }
    return true;
}

static bool read_section(struct loader *loader, const struct slot *section, struct error *error) {
    if (!json_is_object(section->value))
        return refuse_value(loader, section, error);
    bool ok = check_names(loader, section, error);
    for (const struct key *key = section->key->keys; ok && key->name; key++) {
        struct slot slot = slot_within(loader, section, key);
        if (!slot.value && key->required) {
            struct buffer takes = {0};
            key_describe(key, &takes);
            error_set(error, "%s is missing", slot.path);
            return error_hint(error, "add it: %s", (char *)loader_keep(loader, takes.data));
        }
        if (slot.value)
            ok = loader->unused || key_serves(key, loader->config->task)
                     ? read_value(loader, &slot, error)
                     : read_unused(loader, slot, error);
    }
    return ok;
}

static bool read_model(struct loader *loader, const struct slot *slot, struct error *error) {
    if (!json_is_string(slot->value))
        return read_section(loader, slot, error);
    struct slot path = slot_within(loader, slot, key_find(slot->key->keys, "path"));
    path.path = slot->path;
    path.value = slot->value;
    return read_value(loader, &path, error);
}

static bool has_object(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_object(json_array_get(list, i)))
            return true;
    return false;
}

// From an object of the key's `keys`, or from the files alone.
static bool read_part(struct loader *loader, struct slot part, struct error *error) {
    struct key key = *part.key;
    key.type = KEY_SECTION;
    struct config_part *field = part.field;
    struct slot files = {key_find(key.keys, "path"), part.path, part.value, &field->path};
    bool is_bare = field->name && !json_is_object(part.value);
    part.key = &key;
    if (!(is_bare ? read_texts(loader, &files, error) : read_section(loader, &part, error)))
        return false;
    if (field->path.count)
        return true;
    error_set(error, "%s.path is empty", part.path);
    return error_hint(error, "name the part's files, or remove it");
}

static bool read_rows(struct loader *loader, const struct slot *slot, struct error *error) {
    if (!has_object(slot->value))
        return read_texts(loader, slot, error);
    struct config_data *data = slot->field;
    size_t count = json_array_size(slot->value);
    data->mixture =
        (struct config_mixture){loader_keep(loader, NEW(struct config_part, count)), count};
    for (size_t i = 0; i < count; i++) {
        struct slot part = {slot->key, loader_keep(loader, text_format("%s.%zu", slot->path, i)),
                            json_array_get(slot->value, i), &data->mixture.items[i]};
        if (!read_part(loader, part, error))
            return false;
    }
    data->train = config_mixture_paths(&data->mixture);
    loader_keep(loader, (void *)data->train.items);
    return true;
}

// A set that is null is left out, so that --set can remove one.
static bool read_sets(struct loader *loader, const struct slot *slot, struct error *error) {
    struct config_data *data = slot->field;
    if (!json_is_object(slot->value))
        return read_texts(loader, &(struct slot){slot->key, slot->path, slot->value, &data->eval},
                          error);
    struct config_part *items =
        loader_keep(loader, NEW(struct config_part, json_object_size(slot->value)));
    data->sets = (struct config_mixture){items, 0};
    const char *name;
    json_t *value;
    json_object_foreach(slot->value, name, value) {
        if (!name[0] || name[strspn(name, NAME_CHARACTERS)] || key_find(slot->key->keys, name)) {
            error_set(error, "%s cannot have a set called \"%s\"", slot->path, name);
            return error_hint(error,
                              "name each set with letters, digits and _-+., and put its keys "
                              "within it: {\"math\": {\"path\": \"math.jsonl\"}}");
        }
        if (json_is_null(value))
            continue;
        struct config_part *set = &items[data->sets.count++];
        set->name = name;
        const char *path = loader_keep(loader, key_join(slot->path, name));
        if (!read_part(loader, (struct slot){slot->key, path, value, set}, error))
            return false;
    }
    data->eval = config_mixture_paths(&data->sets);
    loader_keep(loader, (void *)data->eval.items);
    return true;
}

static const char *list_forms(struct loader *loader) {
    struct buffer list = {0};
    for (const char *const *form = reward_form_names; *form; form++)
        buffer_printf(&list, "%s%s", !list.bytes ? "" : form[1] ? ", " : " and ", *form);
    return loader_keep(loader, list.data);
}

static bool read_reward(struct loader *loader, const struct slot *slot, struct error *error) {
    struct config_reward *reward = slot->field;
    if (!check_names(loader, slot, error))
        return false;
    const json_t *chosen = NULL;
    size_t forms = 0;
    for (enum config_reward_form form = 0; reward_form_names[form]; form++) {
        if (document_get(slot->value, reward_form_names[form])) {
            chosen = document_get(slot->value, reward_form_names[form]);
            reward->form = form;
            forms++;
        }
    }
    if (forms != 1) {
        error_set(error, "%s must be an object with exactly one of %s, not %s", slot->path,
                  list_forms(loader), document_excerpt(slot->value).text);
        return error_hint(error, "list each reward by itself: [{\"builtin\": \"number\"}, ...]");
    }
    for (const struct key *key = slot->key->keys; key->name; key++) {
        if (!key_fits(key, reward->form) && document_get(slot->value, key->name)) {
            error_set(error, "%s.%s does not go with a %s reward", slot->path, key->name,
                      reward_form_names[reward->form]);
            return error_hint(error, "remove it");
        }
    }
    read_defaults(loader, slot);
    const struct origin *origin = loader_origin(loader, chosen);
    reward->directory = origin ? origin->folder : loader->folder;
    return read_section(loader, slot, error);
}

static bool read_rewards(struct loader *loader, const struct slot *slot, struct error *error) {
    size_t count = json_array_size(slot->value);
    if (!json_is_array(slot->value))
        return refuse_value(loader, slot, error);
    if (count > CONFIG_MAX_REWARDS) {
        error_set(error, "%s has %zu items, and the limit is %d", slot->path, count,
                  CONFIG_MAX_REWARDS);
        return error_hint(error, "combine some in one function");
    }
    struct config_reward *items = loader_keep(loader, NEW(struct config_reward, count));
    *(struct config_rewards *)slot->field = (struct config_rewards){items, count};
    for (size_t i = 0; i < count; i++) {
        struct slot item = {slot->key, loader_keep(loader, text_format("%s.%zu", slot->path, i)),
                            json_array_get(slot->value, i), &items[i]};
        if (!read_reward(loader, &item, error))
            return false;
    }
    return true;
}

static bool read_tools(struct loader *loader, const struct slot *slot, struct error *error) {
    size_t count = json_array_size(slot->value);
    if (!json_is_array(slot->value))
        return refuse_value(loader, slot, error);
    struct config_tool *items = loader_keep(loader, NEW(struct config_tool, count));
    *(struct config_tools *)slot->field = (struct config_tools){items, count};
    struct key item_key = {.name = "tool", .type = KEY_SECTION, .keys = slot->key->keys};
    for (size_t i = 0; i < count; i++) {
        struct slot item = {&item_key, loader_keep(loader, text_format("%s.%zu", slot->path, i)),
                            json_array_get(slot->value, i), &items[i]};
        read_defaults(loader, &item);
        if (!read_section(loader, &item, error))
            return false;
    }
    return true;
}

static bool read_value(struct loader *loader, const struct slot *slot, struct error *error) {
    bool taken = true;
    switch (slot->key->type) {
    case KEY_INTEGER:
        taken = take_integer(slot);
        break;
    case KEY_REAL:
        taken = take_real(slot);
        break;
    case KEY_PAIR:
        taken = take_pair(slot);
        break;
    case KEY_COUNTS:
        taken = take_counts(loader, slot);
        break;
    case KEY_BOOLEAN:
        taken = take_boolean(slot);
        break;
    case KEY_SWITCH:
        taken = take_switch(slot);
        break;
    case KEY_CHOICE:
        taken = take_choice(slot);
        break;
    case KEY_OBJECT:
    case KEY_NAMES:
        taken = take_object(slot);
        break;
    case KEY_TEXT:
    case KEY_PATH:
    case KEY_SOURCE:
    case KEY_PROGRAM:
    case KEY_FUNCTION:
    case KEY_TEMPLATE:
        return read_text(loader, slot, slot->value, slot->field, error);
    case KEY_TEXTS:
    case KEY_FILES:
    case KEY_WORDS:
        return read_texts(loader, slot, error);
    case KEY_ROWS:
        return read_rows(loader, slot, error);
    case KEY_SETS:
        return read_sets(loader, slot, error);
    case KEY_SECTION:
        return read_section(loader, slot, error);
    case KEY_MODEL:
        return read_model(loader, slot, error);
    case KEY_REWARDS:
        return read_rewards(loader, slot, error);
    case KEY_TOOLS:
        return read_tools(loader, slot, error);
    case KEY_IMPORT:
    case KEY_JOBS:
    case KEY_REMARK:
        break;
    }
    return taken || refuse_value(loader, slot, error);
}

// The slot of a dotted key that the table is known to have.
static struct slot slot_at(struct loader *loader, struct slot slot, const char *path) {
    char *rest = loader_keep(loader, text_copy(path));
    while (rest)
        slot = slot_within(loader, &slot, key_find(slot.key->keys, strsep(&rest, ".")));
    return slot;
}

static bool read_default(struct loader *loader, struct slot top, const char *path, const char *text,
                         struct error *error) {
    struct slot slot = slot_at(loader, top, path);
    slot.value = loader_keep_json(loader, document_value(text));
    return read_value(loader, &slot, error);
}

// The task's defaults, and over them those of its loss.
static bool read_presets(struct loader *loader, struct slot top, struct error *error) {
    const struct config *config = loader->config;
    if (!task_is_rl(config->task))
        return true;
    for (const struct preset *preset = config_presets; preset->key; preset++)
        if (!read_default(loader, top, preset->key, preset->values[config->task - TASK_PPO], error))
            return false;
    struct slot loss = slot_at(loader, top, "algorithm.loss");
    if (loss.value && !read_value(loader, &loss, error))
        return false;
    for (const struct loss_preset *preset = config_loss_presets; preset->key; preset++)
        if (preset->loss == config->algorithm.loss &&
            !read_default(loader, top, preset->key, preset->value, error))
            return false;
    return true;
}

// The defaults of eval.generation are the values of generation, so it is read again over those.
static bool read_eval_generation(struct loader *loader, struct slot top, struct error *error) {
    struct config *config = loader->config;
    struct slot slot = slot_at(loader, top, "eval.generation");
    config->eval.generation = config->generation;
    config->eval.generation.samples_per_prompt = CONFIG_AUTO;
    config->eval.generation.max_staleness = 0;
    return !slot.value || !key_serves(slot.key, config->task) || read_value(loader, &slot, error);
}

bool read_job(struct loader *loader, json_t *document, struct error *error) {
    static const struct key top_key = {.name = "", .type = KEY_SECTION, .keys = config_keys};
    struct slot top = {&top_key, "", document, loader->config};
    struct slot task = slot_at(loader, top, "task");
    read_defaults(loader, &top);
    if (task.value && !(read_value(loader, &task, error) && read_presets(loader, top, error)))
        return false;
    return read_section(loader, &top, error) && read_eval_generation(loader, top, error);
}
