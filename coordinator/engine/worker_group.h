// Keeps the workers of a job or a replica there: takes each through its start-up, and replaces
// those that die.
//
//          hello        configure          ready      join        joined
//   STARTED --> GREETED ---------> CONFIGURED --> READY --> JOINING --> SERVING
//
// A worker is configured once its rank's shardd has greeted, and so is listening for it. Ranks that
// share collectives join when all are ready, and start again together when one dies.
#pragma once

#include "coordinator/engine/machine.h"
#include "coordinator/engine/supervisor.h"

enum worker_state {
    WORKER_UNUSED, // the job has no work for this role
    WORKER_ABSENT,
    WORKER_STARTED,
    WORKER_GREETED,
    WORKER_CONFIGURED,
    WORKER_READY,
    WORKER_JOINING,
    WORKER_SERVING
};

struct worker_group {
    const struct job *job;
    int32_t first_rank;            // what the supervisor calls its rank 0
    struct device_binding binding; // of that rank
    struct supervisor *supervisor;
    enum worker_state *states; // by worker_number
    struct group_id *groups;   // likewise, at the first rank of each
};

void worker_group_init(struct worker_group *workers, const struct job *job, int32_t first_rank,
                       bool needs_traind, struct supervisor *supervisor);
void worker_group_free(struct worker_group *workers);

// Takes a start-up message or a reply. Returns whether that makes an event for the state machine.
bool worker_group_receive(struct worker_group *workers, struct process_id sender,
                          const struct message *message, struct event *event);

// Sends one of the state machine's commands, and returns the type of its message.
enum message_type worker_group_command(const struct worker_group *workers,
                                       const struct machine *machine,
                                       const struct close_request *request, struct command command);

// Notes that a worker has been reaped, and kills those that cannot go on without it.
void worker_group_lose(struct worker_group *workers, struct process_id id);

// Starts, configures and joins whoever is due for it.
bool worker_group_advance(struct worker_group *workers, struct error *error);

// Whether every worker of the role is SERVING, or none is needed.
bool worker_group_is_whole(const struct worker_group *workers, enum role role);

void worker_group_send(const struct worker_group *workers, enum role role, int32_t rank,
                       const struct message *message);
