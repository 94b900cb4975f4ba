// Keeps the workers of a job or a replica there: takes each through its start-up, and replaces
// those that die.
//
//          hello        configure          ready      join        joined
//   STARTED --> GREETED ---------> CONFIGURED --> READY --> JOINING --> SERVING
//
// A worker is configured once its rank's shardd has greeted, and so is listening for it. The ranks
// of a role that has collectives join when all are ready, and start again together when one dies.
#pragma once

#include "coordinator/engine/machine.h"
#include "coordinator/engine/supervisor.h"

enum standing {
    STANDING_UNUSED, // the job has no work for this role
    STANDING_ABSENT,
    STANDING_STARTED,
    STANDING_GREETED,
    STANDING_CONFIGURED,
    STANDING_READY,
    STANDING_JOINING,
    STANDING_SERVING
};

struct crew {
    const struct job *job;
    int32_t first_rank; // what the supervisor calls its rank 0
    struct seat seat;   // of that rank
    struct supervisor *supervisor;
    enum standing *standings; // by worker_number
    struct group_id groups[ROLE_COUNT];
};

void crew_init(struct crew *crew, const struct job *job, int32_t first_rank, bool needs_traind,
               struct supervisor *supervisor);
void crew_free(struct crew *crew);

// Takes a start-up message or a reply. Returns whether that makes an event for the state machine.
bool crew_receive(struct crew *crew, struct process_id sender, const struct message *message,
                  struct event *event);

// Sends one of the state machine's commands, and returns the type of its message.
enum message_type crew_command(const struct crew *crew, const struct machine *machine,
                               const struct closing *closing, struct command command);

// Notes that a worker has been reaped, and kills those that cannot go on without it.
void crew_lose(struct crew *crew, struct process_id id);

// Starts, configures and joins whoever is due for it.
bool crew_advance(struct crew *crew, struct error *error);

// Whether every worker of the role is SERVING, or none is needed.
bool crew_is_whole(const struct crew *crew, enum role role);

void crew_send(const struct crew *crew, enum role role, int32_t rank,
               const struct message *message);
