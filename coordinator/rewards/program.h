// What the forms that run in a process of their own share: they give a protocol, and this keeps the
// process alive and its calls moving.
#pragma once

#include "coordinator/rewards/process.h"
#include "coordinator/rewards/scorer.h"

struct protocol {
    // Starts the process, and fills in the scorer as `open` does. Called again after each death.
    bool (*start)(struct scorer *scorer, struct child_process *process, struct error *error);
    bool (*send)(struct child_process *process, const struct call *call, struct error *error);
    // Reads the process's line into the one of `calls` that it answers, and points `call` at that.
    bool (*receive)(struct child_process *process, struct call *calls, struct call **call,
                    struct error *error);
    const char *timeout_hint;
};

bool program_open(struct scorer *scorer, const struct protocol *protocol, struct error *error);
bool program_score(struct scorer *scorer, struct call *calls, struct error *error);
void program_close(struct scorer *scorer);
