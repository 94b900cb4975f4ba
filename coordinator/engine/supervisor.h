// Starts the workers, and notices when one dies or falls silent. It knows nothing of what they do.
#pragma once

#include <sys/types.h>

#include "common/control/board.h"
#include "common/control/rendezvous.h"

struct child {
    struct process_id id;
    pid_t pid; // 0 when none is running
    uint64_t beats, progress;
    double silent_seconds;
    bool gave_up;      // it ended with an error of its own
    char verdict[128]; // why the supervisor killed it, if it did
};

struct supervisor {
    const struct rendezvous *rendezvous;
    struct board *board;
    const char *log_folder;
    double timeout_seconds;
    struct child *children; // by worker_number
    double checked, stalled_seconds;
};

void supervisor_init(struct supervisor *supervisor, const struct rendezvous *rendezvous,
                     struct board *board, const char *log_folder, double timeout_seconds,
                     int32_t first_incarnation);

// Each start of a worker is a new incarnation of it.
bool supervisor_start(struct supervisor *supervisor, struct child *child, struct error *error);
// It is gone only once supervisor_reap has returned it.
void supervisor_kill(struct child *child, const char *verdict);

// Kills any child whose beats have stopped for the time-out. One that is waiting for another still
// beats, so it is not blamed, unless nothing in the whole job has moved for twice as long.
void supervisor_check(struct supervisor *supervisor);

// Returns a child that has ended, with the reason in `cause`, or NULL.
struct child *supervisor_reap(struct supervisor *supervisor, struct error *cause);

// Gives the children `seconds` to exit, kills the rest, and waits for all.
void supervisor_close(struct supervisor *supervisor, double seconds);
