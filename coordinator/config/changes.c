// Compares a job with an earlier start of it, and finds the key to blame if it is another job.
#include <string.h>

#include "coordinator/config/document.h"
#include "coordinator/config/keys.h"

// One change brings others after it. Each of these can follow from those before it.
enum suspect {
    SUSPECT_TYPED, // a key that the user has changed
    SUSPECT_OTHER, // a model's files, or a default that is worked out
    SUSPECT_ROWS,
    SUSPECT_LENGTH,
    SUSPECT_NONE
};

struct comparison {
    const struct config_start *before, *now;
    struct buffer harmless; // the keys that the user has changed, and was free to
    enum suspect suspect;
    bool is_default; // the key in `error` is one whose value was worked out
    struct error *error;
};

static bool is_typed_anew(const struct comparison *comparison, const char *path) {
    const json_t *before = document_get(comparison->before->given, path);
    const json_t *now = document_get(comparison->now->given, path);
    if (!now)
        return before != NULL;
    return !document_same(before, now) &&
           !document_same(document_get(comparison->before->resolved, path), now);
}

static void blame_contents(struct comparison *comparison, const struct key *key, const char *path,
                           const json_t *now) {
    enum suspect suspect =
        key->type == KEY_FILES || key->type == KEY_ROWS ? SUSPECT_ROWS : SUSPECT_OTHER;
    if (suspect >= comparison->suspect)
        return;
    comparison->suspect = suspect;
    comparison->is_default = false;
    error_set(comparison->error, "%s has changed since the job ran: %s holds other %s", path,
              json_is_string(now) ? json_string_value(now) : "it",
              json_is_object(json_array_get(now, 0)) ? "rows or weights, or they give other tokens"
              : suspect == SUSPECT_ROWS              ? "rows, or they give other tokens"
                                                     : "weights or settings");
    error_hint(comparison->error, "that would be another experiment; restore the files to resume, "
                                  "or choose another output_dir");
}

static void blame_value(struct comparison *comparison, const struct key *key, const char *path,
                        const json_t *before, const json_t *now) {
    bool is_length = key->change == CHANGE_UPWARD, typed = is_typed_anew(comparison, path);
    enum suspect suspect = typed ? SUSPECT_TYPED : is_length ? SUSPECT_LENGTH : SUSPECT_OTHER;
    if (suspect >= comparison->suspect)
        return;
    comparison->suspect = suspect;
    comparison->is_default = !typed && !json_is_array(now) && key->type != KEY_SOURCE;
    if (key_lists_objects(key))
        error_set(comparison->error, "the job was started with %zu %s, and now has %zu",
                  json_array_size(before), path, json_array_size(now));
    else
        error_set(comparison->error, "the job was started with %s %s, and it is now %s", path,
                  document_excerpt(before).text, document_excerpt(now).text);
    error_hint(comparison->error, "%s; restore it to resume, or choose another output_dir",
               is_length ? "a job can only be made longer" : "that would be another experiment");
}

static void compare_section(struct comparison *comparison, const struct key *keys, const char *path,
                            const json_t *before, const json_t *now, bool is_free);

// A part's files may move, and are compared by the digest of all of data.train.
static void compare_parts(struct comparison *comparison, const struct key *key, const char *path,
                          const json_t *before, const json_t *now) {
    for (size_t i = 0; i < json_array_size(now); i++) {
        json_t *part = json_deep_copy(json_array_get(before, i));
        char *item = text_format("%s.%zu", path, i);
        if (json_object_set(part, "path", json_object_get(json_array_get(now, i), "path")) == 0)
            compare_section(comparison, key->keys, item, part, json_array_get(now, i), false);
        free(item);
        json_decref(part);
    }
}

static void compare_value(struct comparison *comparison, const struct key *key, const char *path,
                          const json_t *before, const json_t *now, bool is_free) {
    const json_t *old_digest = json_object_get(comparison->before->digests, path);
    const json_t *new_digest = json_object_get(comparison->now->digests, path);
    if (key->change == CHANGE_UPWARD) // the other of steps and epochs is "auto"
        is_free = !json_is_number(now) || json_number_value(now) >= json_number_value(before);
    if (key->type == KEY_ROWS)
        compare_parts(comparison, key, path, before, now);

    if (key->keys && key->type != KEY_SETS && json_is_object(before) && json_is_object(now)) {
        compare_section(comparison, key->keys, path, before, now, is_free);
    } else if (key_lists_objects(key) && json_array_size(before) == json_array_size(now)) {
        for (size_t i = 0; i < json_array_size(now); i++) {
            char *item = text_format("%s.%zu", path, i);
            compare_section(comparison, key->keys, item, json_array_get(before, i),
                            json_array_get(now, i), is_free);
            free(item);
        }
    } else if (old_digest && new_digest) {
        if (!json_equal(old_digest, new_digest))
            blame_contents(comparison, key, path, now);
    } else if (is_free) {
        if (is_typed_anew(comparison, path))
            buffer_printf(&comparison->harmless, "%s%s", comparison->harmless.bytes ? ", " : "",
                          path);
    } else if (!document_same(before, now)) {
        blame_value(comparison, key, path, before, now);
    }
}

// As `--set` would spell it, or NULL.
static const char *default_of(const struct key *key, const char *path, const json_t *task) {
    for (const struct preset *preset = config_presets; preset->key; preset++)
        for (int i = 0; strcmp(preset->key, path) == 0 && i < PRESET_TASKS; i++)
            if (document_is_word(task, task_name(TASK_PPO + i)))
                return preset->values[i];
    return key->fallback;
}

// A key that the earlier start lacks came with a later release, so that start had its default. One
// whose default is worked out cannot be compared.
static void compare_later_key(struct comparison *comparison, const struct key *key,
                              const char *path, const json_t *now) {
    if (key->forms || key->keys || key_takes_auto(key) ||
        !document_get(comparison->now->given, path))
        return;
    const char *usual = default_of(key, path, document_get(comparison->before->resolved, "task"));
    json_t *before = usual ? document_value(usual) : json_null();
    if (!document_same(before, now))
        blame_value(comparison, key, path, before, now);
    json_decref(before);
}

// A reward's form shows in which keys there are.
static void compare_section(struct comparison *comparison, const struct key *keys, const char *path,
                            const json_t *before, const json_t *now, bool is_free) {
    for (const struct key *key = keys; key->name; key++) {
        const json_t *old = json_object_get(before, key->name),
                     *new = json_object_get(now, key->name);
        bool may_change = is_free || key->change == CHANGE_FREELY;
        char *name = key_join(path, key->name);
        if (old && new)
            compare_value(comparison, key, name, old, new, may_change);
        else if (old && key->forms)
            blame_value(comparison, key, name, old, json_null());
        else if (new && !may_change)
            compare_later_key(comparison, key, name, new);
        free(name);
    }
}

bool config_check_resume(const struct config_start *before, const struct config_start *now,
                         struct error *error) {
    struct comparison comparison = {before, now, .suspect = SUSPECT_NONE, .error = error};
    compare_section(&comparison, config_keys, "", before->resolved, now->resolved, false);
    if (comparison.is_default && comparison.harmless.bytes) {
        struct error effect = *error;
        error_set(error, "%s, after a change to %s", effect.message, comparison.harmless.data);
        error_hint(error, "%s", effect.hint);
    }
    buffer_free(&comparison.harmless);
    return comparison.suspect == SUSPECT_NONE;
}
