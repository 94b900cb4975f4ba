// The state that the steps of loading share. For each job, load.c merges its document, deepspeed.c
// translates, read.c fills the fields (with paths.c), and settle.c relates them to one another.
#pragma once

#include "coordinator/config/document.h"
#include "coordinator/config/keys.h"

// Of a pipeline's job, and of an evaluation set.
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+."

enum { CONFIG_MAX_JOBS = 64, CONFIG_MAX_REWARDS = 64 };

// A value that the file does not hold, known by its address, which merging keeps.
struct origin {
    const json_t *value;
    const char *label;  // for messages
    const char *folder; // where its relative paths start
};

struct loader {
    struct config_jobs *jobs; // those before this one; it owns all memory
    struct config *config;    // the job in hand
    const json_t *own;        // its keys, without those that it inherits
    const char *where;        // the file, and in a pipeline the job
    const char *folder;       // the file's, absolute
    json_t *lines;            // of the keys of a YAML file; NULL for JSON
    const char *unknown_key;  // the one that was refused, which unlike the others may hold spaces
    ARRAY(struct origin) origins;
    bool may_lack_rows; // the jobs are only to be planned
    bool unused; // the key in hand is checked and then dropped, as the task has no use for it
};

// Each hands its argument over to the jobs, and returns it.
void *loader_keep(struct loader *loader, void *block);
json_t *loader_keep_json(struct loader *loader, json_t *value);

// Notes where `value`, and all within it, came from.
void loader_mark(struct loader *loader, json_t *value, const char *label, const char *folder);
const struct origin *loader_origin(const struct loader *loader, const json_t *value);

// `key`, with the origin of its value if that is not the file.
const char *loader_name(struct loader *loader, const char *key, const json_t *value);

// Puts the file before the message, and in YAML the line of the first key that the message names.
// `section` is where those keys start in `document`: "" but for DeepSpeed's.
bool loader_locate(struct loader *loader, const json_t *document, const char *section,
                   struct error *error);

// Adds a line to the notices.
void loader_notice(struct loader *loader, const char *format, ...) PRINTF_LIKE(2);

// paths.c. `value` is a string for a key of one of the types from KEY_TEXT to KEY_WORDS.
bool paths_resolve(struct loader *loader, enum key_type type, const json_t *value,
                   const char **text, struct error *error);

// deepspeed.c. Adds to `document` the keys that its `deepspeed` key stands for.
bool deepspeed_translate(struct loader *loader, json_t *document, struct error *error);

// read.c. Fills loader->config with the defaults, the task's preset and then `document`.
bool read_job(struct loader *loader, json_t *document, struct error *error);

// data_keys.c. Checks the keys of mixtures and of named data sets against the others.
bool settle_data(struct loader *loader, struct error *error);

// settle.c. Works out the defaults that depend on other keys, and checks keys against each other.
bool settle_job(struct loader *loader, struct error *error);
bool settle_batches(const struct config *config, struct error *error);
