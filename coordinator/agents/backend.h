// The two ways to run tasks: Python's pool of workers, and a command for each episode.
#pragma once

#include "coordinator/agents/agents.h"
#include "coordinator/rewards/process.h"

struct agents {
    const struct config *config;
    int (*stop_signal)(void);
    const struct agent_backend *backend;
    void *state; // the back end's
    struct agent_traits traits;
    int epoll;
    int64_t next_id;
    json_t *ended;   // an array, as agents_next gives them
    bool has_failed; // in a function that could not say so; agents_poll will
    struct error failure;
};

struct agent_backend {
    bool (*open)(struct agents *agents, struct error *error); // fills in `state` and `traits`
    bool (*start)(struct agents *agents, int64_t id, json_t *task, struct error *error);
    void (*cancel)(struct agents *agents, int64_t id);
    // `ready` has the tags of the processes that have something to read or room to write.
    bool (*poll)(struct agents *agents, const int64_t *ready, size_t count, struct error *error);
    void (*close)(struct agents *agents); // called even if `open` failed
};

extern const struct agent_backend pool_backend, command_backend;

// From now on, and until its pipes close, the process makes agents_descriptor readable.
void agents_watch(struct agents *agents, const struct child_process *process, int64_t tag);

void agents_fail_task(struct agents *agents, int64_t id, const char *cause);
