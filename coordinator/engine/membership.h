// Nodes and attachments, as they come and go: admits them, assigns nodes to their ranks and
// attachments to replicas, takes their reports, and notes their loss.
#pragma once

#include "coordinator/engine/state.h"

// Admits, watches and drops remotes.
void membership_check(struct engine *engine);

// The first node that has no remote, or NONE.
int32_t membership_missing_node(const struct engine *engine);

// The binding of the job's rank 0, once every node has come.
struct device_binding membership_binding(const struct engine *engine);

// Takes a remote's report on its workers. Returns false if the message is not one.
bool membership_take_report(struct engine *engine, const struct remote *remote,
                            const struct message *message);

// Takes any message of a replica's worker but its work.
void membership_take_from_replica(struct engine *engine, struct process_id sender,
                                  const struct message *message);

// Passes a PIECE on to the replica that asked for it.
void membership_forward_piece(const struct engine *engine, const struct message *piece);

// Notes that a replica's worker has been reaped. That is the end of the replica.
void membership_handle_death(struct engine *engine, const struct worker_process *process,
                             const struct error *cause);

// Has every replica catch up with the job's state.
void membership_advance_replicas(struct engine *engine);

void membership_free(struct engine *engine);
