// What `shardd`, `gend` and `traind` have in common: how they start, wait, report and end.
//
// The `gend`s of a group are sent the same messages, at different moments. Each holds a message
// back until all have it, so they take it between the same two steps, and schedule alike.
//
// Each is `worker_main` with a table of its own handlers. A worker that fails leaves its error on
// the status board and exits; what happens next is the coordinator's decision.
#pragma once

#include "common/control/board.h"
#include "common/control/channel.h"
#include "common/control/regions.h"

struct worker {
    struct process_id id;
    struct rendezvous rendezvous;
    struct channel channel;
    struct board *board;
    struct board_slot *slot;
    struct job job;
    struct backend *backend;
    struct regions regions;
    int listener; // shardd's, for borrowers; otherwise -1

    // The lease that a borrower holds.
    bool leased;
    uint64_t cycle_id;
    struct cycle cycle;
};

struct daemon {
    enum role role;
    const char *summary; // for --help

    // Makes the daemon's state, once the job, the back end and the regions are there.
    void *(*start)(struct worker *worker, struct error *error);
    // Gets every message but those of start-up. A GRANT comes after its lease is taken, and a
    // RECALL before it is returned.
    bool (*handle)(void *state, const struct message *message, struct error *error);
    // For work that goes on between messages: `work` is called while `has_work`. May be NULL.
    bool (*has_work)(const void *state);
    bool (*work)(void *state, struct error *error);
    void (*stop)(void *state);
};

int worker_main(const struct daemon *daemon, int argc, char **argv);

// How many neighbouring ranks of the role share their collectives, and so start again together.
int32_t worker_group_size(const struct job *job, enum role role);

void worker_send(struct worker *worker, struct message message);
bool worker_refuse(const struct message *message, const char *reason, struct error *error);

// Tells the supervisor that work is getting done. Call it at least once for each unit.
void worker_progress(struct worker *worker);
