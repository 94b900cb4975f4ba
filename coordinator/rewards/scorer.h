// What each form of reward provides. A scorer belongs to one thread, and may block it.
#pragma once

#include "coordinator/config/config.h"

enum { REPLY_MAX_BYTES = 16 << 20 };

struct scorer {
    const struct config_reward *reward;
    int stop; // a descriptor that becomes readable when all waits should end
    // Filled in by `open`:
    void *state;
    bool takes_groups; // wants all the samples of a prompt in one call, rather than each alone
    json_t *needs;     // an array of the columns that rows must have, or NULL
    // Set for each call of `score`, which may append an object for each sample, of what the reward
    // said beside its value.
    json_t *extras;
};

struct scorer_form {
    bool (*open)(struct scorer *scorer, struct error *error);
    // Each of `samples` is an object, only to be read: "prompt", "completion", "full_prompt",
    // "full_completion", "completion_ids" (for Python only), "completion_tokens", "row", "answer"
    // (maybe null), "step" and "steps".
    bool (*score)(struct scorer *scorer, const json_t *samples, double *values,
                  struct error *error);
    void (*close)(struct scorer *scorer); // called even if `open` failed
};

extern const struct scorer_form builtin_form, python_form, command_form, url_form;
