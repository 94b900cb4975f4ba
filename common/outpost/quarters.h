// The workers that an outpost runs during one posting, and the place where they meet it.
#pragma once

#include <sys/types.h>

#include "common/control/channel.h"
#include "common/control/rendezvous.h"

struct lodger {
    struct process_id id;
    pid_t pid; // 0 when none is running
};

// All zero between postings.
struct quarters {
    struct posting posting;
    struct rendezvous rendezvous;
    struct board *board;
    struct channel channel;
    struct lodger *lodgers; // by worker_number
};

bool quarters_take(struct quarters *quarters, const struct posting *posting, struct error *error);
// Gives the workers `seconds` to exit, kills the rest, and waits for all.
void quarters_close(struct quarters *quarters, double seconds);

bool quarters_start(struct quarters *quarters, struct process_id id, struct error *error);
void quarters_kill(const struct quarters *quarters, struct process_id id);

// Sends the leader the running workers' vitals.
void quarters_report(const struct quarters *quarters, struct channel *leader);
// Sends the leader what the workers have said, and then which of them have ended.
void quarters_forward(struct quarters *quarters, struct channel *leader);
