// Loads configurations written inline, with ' standing for ". Each replaces the one before.
#pragma once

#include "coordinator/config/config.h"
#include "tests/support/support.h"

// The keys that make a job valid, to which a test adds its own.
#define BASE "'output_dir': 'out', 'model': 'owner/name', 'data': {'train': 'rows.jsonl'}"
#define SFT "'task': 'sft', " BASE
#define RULE "'rewards': [{'builtin': 'number'}]"
#define GRPO "'task': 'grpo', " RULE ", " BASE

#define SETTINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

// Writes the scratch file `name`, and returns its path.
const char *json_file(const char *name, const char *text);

// NULL on failure. `settings` ends with a NULL, or is NULL.
struct config_jobs *try_load_file(const char *path, const char *const *settings,
                                  struct error *error);
struct config_jobs *try_load(const char *text, const char *const *settings, struct error *error);

// These assert success. `load` gives the first job.
struct config_jobs *load_jobs(const char *text, const char *const *settings);
struct config *load(const char *text, const char *const *settings);

// A path in the scratch folder, as the loader spells it.
const char *resolved_path(const char *relative);

struct mistake {
    const char *text, *message, *hint;
};
void assert_mistakes(const struct mistake *mistakes, size_t count);
