// Starts a user's Python on modules that are embedded in this program.
#pragma once

#include "coordinator/config/config.h"
#include "coordinator/rewards/process.h"

// Importing a large package from a network disk can take minutes, however quick each call is.
#define IMPORT_SECONDS 300.0

struct python_module {
    const char *name; // NULL ends a list
    const char *source;
};

struct python_program {
    const char *interpreter, *directory;
    const char *argument; // in sys.argv, which shows in process listings
    // In the order of their imports. They follow user_code.py and bridge.py, and may be none.
    const struct python_module *modules;
};

// Calls main(setup) of the last module, which owes one line. Takes the reference to `setup`.
bool interpreter_start(struct child_process *process, const struct python_program *program,
                       json_t *setup, int stop, struct error *error);

// How to load a Python reward: {"name", "python", "style", "kwargs", "timeout_seconds"}.
json_t *interpreter_describe_reward(const struct config_reward *reward);

// Any line may be {"error", "hint"}, which becomes the error. So does one that is no object.
bool interpreter_check_reply(const struct child_process *process, json_t *reply,
                             struct error *error);
bool interpreter_refuse_line(const struct child_process *process, struct error *error);
