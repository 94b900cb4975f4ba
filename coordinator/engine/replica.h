// An attachment's copy of the generator, and the shardd and gend round it.
//
// It has a state machine of its own, which follows the job's and is never waited for. While the job
// has lent its weights for generation, the replica is sent the pieces that it lacks, and then lends
// its copy under the job's cycle id. When the job's cycle ends, so does the replica's.
#pragma once

#include "common/job/pieces.h"
#include "coordinator/engine/worker_group.h"

struct replica {
    struct remote *remote; // NULL once it has been given up
    uint64_t name;         // in its READs
    struct job job;
    struct worker_group workers;
    struct machine machine;
    struct copied asked;
    int32_t unstored;        // pieces on their way
    struct pieces_path ring; // the file through which they go; empty if they go in messages
    int64_t sent;            // of any version

    uint64_t followed;        // the id of the job's cycle of generation, or 0 outside one
    double opened, granted;   // when that was lent, and when the replica's lease followed
    bool punctual, kept_pace; // in the last such cycle; else a share kept for it could cost time
};

// `leader` and `machine` are the job's.
void replica_follow(struct replica *replica, const struct worker_group *leader,
                    const struct machine *machine);

void replica_step(struct replica *replica, struct event event);

// Whether its gend holds a lease on the weights that the job is generating with.
bool replica_serves(const struct replica *replica);
