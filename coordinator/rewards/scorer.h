// What each form of reward provides. A scorer belongs to one thread, and may block it.
#pragma once

#include "coordinator/config/config.h"

enum { REPLY_MAX_BYTES = 16 << 20 };

// One sample, or all those of a prompt if the scorer takes groups.
struct call {
    int64_t id; // unique in the job
    // An array of objects, only to be read: "prompt", "completion", "full_prompt",
    // "full_completion", "completion_tokens", "row", "answer" (maybe null) and "label" (the answer,
    // or "" if no row has one); and for Python "completion_ids", "columns" (the names that any row
    // has) and "trainer_state". An episode also has "turns", "last_turn" (its text), and maybe
    // "messages" (those after the prompt) and "tool_rewards".
    json_t *samples;
    double *values; // to be filled in, for each sample
    json_t *extras; // an array, which may get an object for each: what came beside its value
    struct call *next;

    // For a scorer that works on several calls at once.
    bool pending; // `score` has returned without its values
    bool sent;
    int deaths; // of processes that were working on it alone
};

struct scorer {
    const struct config_reward *reward;
    int stop;              // a descriptor that becomes readable when all waits should end
    bool has_environments; // a TRL function gets `environments`, and is called where they live

    // Filled in by `open`:
    void *state;
    bool takes_groups;      // wants all the samples of a prompt in one call, rather than each alone
    json_t *needs;          // an array of the columns that some row must have, or NULL
    uint64_t source_digest; // of a Python function's file, or 0
    int capacity;           // calls that it takes at once: 1, unless it changes that

    // Set before each `score`:
    int more;                  // becomes readable when a call waits that there is room for, or -1
    const struct call *failed; // the call to blame for a failure: the first, unless it changes that
};

struct scorer_form {
    bool (*open)(struct scorer *scorer, struct error *error);
    // `calls` is a list, oldest first, and of one unless `capacity` has been raised. It may return
    // with some marked as pending, once one is finished or `more` is readable.
    bool (*score)(struct scorer *scorer, struct call *calls, struct error *error);
    void (*close)(struct scorer *scorer); // called even if `open` failed
    int open_files;                       // the most that one scorer has at a time
};

#define DECLARE_FORM(constant, key, concurrency, extras) extern const struct scorer_form key##_form;
REWARD_FORMS(DECLARE_FORM)
