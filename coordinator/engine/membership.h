// The engine's dealings with remotes: it admits them, posts nodes to their ranks and attachments
// to replicas, takes their reports, and notes their loss.
#pragma once

#include "coordinator/engine/engine.h"

// Admits, watches and drops remotes.
void membership_attend(struct engine *engine);

// The first node that has no remote, or NONE.
int32_t membership_missing_node(const struct engine *engine);

// The binding of the job's rank 0, once every node has come.
struct device_binding membership_binding(const struct engine *engine);

// Takes a message from a remote. Returns whether it is a worker's, for the caller to deal with.
bool membership_receive(struct engine *engine, const struct remote *remote,
                        const struct message *message);

// Takes a message from a replica's worker, or a PIECE for one. Returns whether it is work.
bool membership_route(struct engine *engine, struct process_id sender,
                      const struct message *message);

// Notes that a replica's worker has been reaped. That is the end of the replica.
void membership_handle_death(struct engine *engine, const struct worker_process *process,
                             const struct error *cause);

// Has every replica catch up with the job's state.
void membership_follow(struct engine *engine);

void membership_free(struct engine *engine);
