// The engine's dealings with outposts: it admits them, posts nodes to their ranks and attachments
// to replicas, takes their reports, and notes their loss.
#pragma once

#include "coordinator/engine/engine.h"

// Admits, watches and drops outposts.
void guests_attend(struct engine *engine);

// The first node that has no outpost, or NONE.
int32_t guests_missing_node(const struct engine *engine);

// The seat of the job's rank 0, once every node has come.
struct seat guests_seat(const struct engine *engine);

// Takes a message from an outpost. Returns whether it is a worker's, for the caller to deal with.
bool guests_receive(struct engine *engine, const struct outpost *outpost,
                    const struct message *message);

// Takes a message from a replica's worker, or a PIECE for one. Returns whether it is work.
bool guests_route(struct engine *engine, struct process_id sender, const struct message *message);

// Notes that a replica's worker has been reaped. That is the end of the replica.
void guests_mourn(struct engine *engine, const struct child *child, const struct error *cause);

// Has every replica catch up with the job's state.
void guests_follow(struct engine *engine);

void guests_free(struct engine *engine);
