// The workers that a remote runs during one assignment, and the place where they meet it.
#pragma once

#include <sys/types.h>

#include "common/control/channel.h"
#include "common/control/rendezvous.h"

struct local_worker {
    struct process_id id;
    pid_t pid; // 0 when none is running
};

// All zero between assignments.
struct local_workers {
    struct assignment assignment;
    struct rendezvous rendezvous;
    struct board *board;
    struct channel channel;
    struct local_worker *items; // by worker_number
};

bool local_workers_take(struct local_workers *workers, const struct assignment *assignment,
                        struct error *error);
// Gives the workers `seconds` to exit, kills the rest, and waits for all.
void local_workers_close(struct local_workers *workers, double seconds);

bool local_workers_start(struct local_workers *workers, struct process_id id, struct error *error);
void local_workers_kill(const struct local_workers *workers, struct process_id id);

// Sends the leader the running workers' heartbeats.
void local_workers_report(const struct local_workers *workers, struct channel *leader);
// Sends the leader what the workers have said, and then which of them have ended.
void local_workers_forward(struct local_workers *workers, struct channel *leader);
