// Starts the workers, here or through a remote, and notices when one dies or falls silent. It
// knows nothing of what they do.
#pragma once

#include <sys/types.h>

#include "common/control/rendezvous.h"
#include "coordinator/engine/remotes.h"

struct worker_process {
    struct process_id id;
    bool running;          // from its start until it is reaped
    struct remote *remote; // that runs it, if one does
    pid_t pid;             // if it runs on this host, as a child of this process
    bool ended;            // and `status` says how
    int status;
    uint64_t beats, progress;
    double silent_seconds;
    double dying_seconds;  // since it was killed
    char kill_reason[256]; // why the supervisor killed it or gave it up, if it did
};

struct supervisor {
    const struct rendezvous *rendezvous;
    struct board *board;
    struct channel *channel;
    const char *log_folder;
    double timeout_seconds;
    struct worker_process *processes; // by worker_number
    double checked, stalled_seconds;
};

// The first five fields must be set.
void supervisor_init(struct supervisor *supervisor, int32_t first_incarnation);

static inline struct worker_process *supervisor_process(const struct supervisor *supervisor,
                                                        enum role role, int32_t rank) {
    return &supervisor->processes[worker_number(role, rank)];
}

// Has a remote run the workers of these ranks.
void supervisor_assign(struct supervisor *supervisor, int32_t first_rank, int32_t ranks,
                       struct remote *remote);
// Its workers count as ended.
void supervisor_lose(struct supervisor *supervisor, const struct remote *remote);
// Forgets a replica's workers, unless one has yet to be reaped.
bool supervisor_vacate(struct supervisor *supervisor, int32_t rank);

// Each start of a worker is a new incarnation of it.
bool supervisor_start(struct supervisor *supervisor, struct worker_process *process,
                      struct error *error);
void supervisor_send(const struct supervisor *supervisor, const struct worker_process *process,
                     const struct message *message);
// It is gone only once supervisor_reap has returned it.
void supervisor_kill(struct worker_process *process, const char *kill_reason);

// Whether the sender is the living incarnation of a worker of that remote, or of none.
bool supervisor_knows(const struct supervisor *supervisor, const struct remote *remote,
                      struct process_id sender);
void supervisor_take_heartbeat(struct supervisor *supervisor, const struct remote *remote,
                               const struct heartbeat *heartbeat);
void supervisor_take_exit(struct supervisor *supervisor, const struct remote *remote,
                          struct process_id id, const struct worker_exit *exited);

// Kills any worker whose beats have stopped for the time-out. One that is waiting for another still
// beats, so it is not blamed. If nothing in the whole job has moved for twice as long, all that are
// waiting are killed and named, since the one at fault is among them.
//
// Fails if a worker of the job's own has outlived its killing by the time-out: it may still hold
// its lease, so nothing can go on.
bool supervisor_check(struct supervisor *supervisor, struct error *error);

// Returns a worker that has ended, with the reason in `cause`, or NULL.
struct worker_process *supervisor_reap(struct supervisor *supervisor, struct error *cause);

// What events.jsonl says of a worker.
json_t *supervisor_describe(const struct supervisor *supervisor, struct process_id id);

// Gives this host's children `seconds` to exit, kills the rest, and reaps them.
void supervisor_close(struct supervisor *supervisor, double seconds);
