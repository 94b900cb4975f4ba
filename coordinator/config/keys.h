// The table of run.json's keys, from which come the checks, the defaults, the resolved file, the
// rules of resuming, the JSON Schema and the reference page.
#pragma once

#include "coordinator/config/config.h"

// What a key takes, and the field that holds it.
enum key_type {
    KEY_INTEGER,  // int64_t
    KEY_REAL,     // double
    KEY_PAIR,     // double[2]
    KEY_COUNTS,   // struct config_counts
    KEY_BOOLEAN,  // bool
    KEY_SWITCH,   // enum config_switch
    KEY_CHOICE,   // an enum that counts through `choices` and then "auto"
    KEY_TEXT,     // const char *
    KEY_PATH,     // ... made absolute
    KEY_SOURCE,   // ... a path that exists, or else a hub name
    KEY_PROGRAM,  // ... a path if it has a slash, or else a name to look for
    KEY_FUNCTION, // ... FILE.py:NAME or MODULE:NAME
    KEY_TEMPLATE, // ... Jinja text, or the contents of the file that it names
    KEY_TEXTS,    // struct config_texts, from a list or from one string; of `choices`, if any
    KEY_FILES,    // ... of paths and hub addresses
    KEY_ROWS,     // ... or a list of objects of `keys`, for the whole struct config_data
    KEY_SETS,     // ... or an object of them or of `keys`, by name, for the same
    KEY_WORDS,    // ... from a list only
    KEY_OBJECT,   // json_t *
    KEY_NAMES,    // ... whose values are strings
    KEY_SECTION,  // a struct of `keys`
    KEY_MODEL,    // ... for which a string stands for {"path": string}
    KEY_REWARDS,  // struct config_rewards, each of `keys`
    KEY_TOOLS,    // struct config_tools, each of `keys`
    KEY_IMPORT,   // no field: an object, or the path of a file that holds one
    KEY_JOBS,     // no field: the pipeline
    KEY_REMARK,   // no field: a string for other programs
};

// What may happen to a key between a job and its resumption. A section's rule covers its keys.
enum key_change { CHANGE_NEVER, CHANGE_UPWARD, CHANGE_FREELY };

#define BIT(index) (1U << (index))

struct key {
    const char *name; // NULL ends a table
    enum key_type type;
    size_t offset;        // within its section's struct
    const char *fallback; // the default, as `--set` would spell it
    const char *help;
    const char *usual;   // the default in words, where `fallback` does not tell it
    const char *aliases; // other programs' names for it, between spaces: suggested, never accepted

    double low, high; // a `high` of 0 is the type's own limit
    bool above_low, below_high;
    bool takes_all;
    bool takes_auto; // though that is not its default
    bool required;   // where its section is given
    const char *const *choices;
    const struct key *keys;

    unsigned tasks; // BIT(task) for those that use it; 0 for all
    unsigned forms; // in a reward, BIT(form) for those that take it; 0 for all
    enum key_change change;
};

extern const struct key config_keys[];
extern const char *const reward_form_names[]; // by enum config_reward_form, then NULL
extern const char *const builtin_names[];     // by enum config_builtin, then NULL

// The defaults that differ between the RL tasks.
enum { PRESET_TASKS = TASK_DISTILL - TASK_PPO + 1 };
struct preset {
    const char *key; // NULL ends the table
    const char *values[PRESET_TASKS];
};
extern const struct preset config_presets[];

// The defaults that a loss has in place of the task's, since it gives these keys another meaning.
struct loss_preset {
    const char *key; // NULL ends the table
    enum config_loss loss;
    const char *value;
};
extern const struct loss_preset config_loss_presets[];

const struct key *key_find(const struct key *keys, const char *name);
bool key_takes_auto(const struct key *key);
double key_high(const struct key *key);

static inline bool key_serves(const struct key *key, enum task task) {
    return !key->tasks || key->tasks & BIT(task);
}

static inline bool key_lists_objects(const struct key *key) {
    return key->type == KEY_REWARDS || key->type == KEY_TOOLS;
}

static inline bool key_fits(const struct key *key, enum config_reward_form form) {
    return !key->forms || key->forms & BIT(form);
}

// Appends what the key takes, such as: a whole number from 0 to 3, or "auto".
void key_describe(const struct key *key, struct buffer *text);

// The full name of the key most like `name`, which is unknown in `section`; NULL if none is close.
// The caller frees it.
char *key_nearest(const char *section, const char *name);

// "SECTION.NAME", or NAME at the top. The caller frees it.
char *key_join(const char *section, const char *name);

// Edits from one word to the other, letter case aside; SIZE_MAX if too many for a slip.
size_t spelling_distance(const char *typed, const char *known);
