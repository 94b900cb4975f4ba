// Keeps the job's workers there: takes each through its start-up, and replaces those that die.
//
//   STARTED -hello-> GREETED -configure-> CONFIGURED -ready-> READY -join-> JOINING -joined->
//   SERVING
//
// A worker is configured once its rank's shardd has greeted, and so is listening for it. The ranks
// of a role that has collectives join when all are ready, and start again together when one dies.
#pragma once

#include "common/control/channel.h"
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
    struct channel *channel;
    struct supervisor *supervisor;
    enum standing *standings; // by worker_number
    struct group_id groups[ROLE_COUNT];
};

void crew_init(struct crew *crew, const struct job *job, bool needs_traind, struct channel *channel,
               struct supervisor *supervisor);
void crew_free(struct crew *crew);

// Whether the sender is the living incarnation of a worker.
bool crew_knows(const struct crew *crew, struct process_id sender);

// Takes a start-up message. Returns whether it has made the sender SERVING.
bool crew_receive(struct crew *crew, struct process_id sender, const struct message *message);

// Notes that a worker has been reaped, and kills those that cannot go on without it.
void crew_lose(struct crew *crew, struct process_id id);

// Starts, configures and joins whoever is due for it.
bool crew_advance(struct crew *crew, struct error *error);

// Whether every worker of the role is SERVING, or none is needed.
bool crew_is_whole(const struct crew *crew, enum role role);

void crew_send(const struct crew *crew, enum role role, int32_t rank,
               const struct message *message);
