// The running job as the training loop sees it: open a cycle, exchange work with its borrowers,
// close it. This is the thin layer of I/O round the state machine, the workers and the supervisor.
//
// Every wait goes through engine_poll, which keeps watching the workers, so none can hang.
#pragma once

#include "coordinator/engine/replica.h"
#include "coordinator/output/journal.h"
#include "coordinator/plan/planner.h"

enum { NODE_PATIENCE = 5 }; // time-outs for which a leader and a node wait for each other

struct engine_options {
    const struct job *job;
    const struct plan_request *request;
    struct remotes *remotes;
    bool allow_mixed;
    const char *output_dir;
    struct journal *journal;
    double timeout_seconds;
    int64_t restarts; // in a row, with no cycle completed between them, before the job gives up
    int32_t earlier_starts; // of the whole job, in this process
    // Called at the end of each engine_poll. It must not wait on the engine itself.
    bool (*attend)(void *context, struct error *);
    void *context;
};

struct engine {
    struct engine_options options;
    char *log_folder;
    struct rendezvous rendezvous;
    struct board *board;
    struct channel channel;
    bool door_next; // the two sockets are read in turn
    struct supervisor supervisor;
    struct worker_group workers;
    bool assembled; // every node has come, and the workers may start
    bool started;   // they all have, and attachments may
    struct replica *replicas[MAX_REPLICAS];

    struct machine machine;
    struct close_request closing;
    uint64_t requests; // numbers the work that is sent
    int64_t failures[ROLE_COUNT];

    uint64_t shardd_request;
    int32_t awaited_shardds;
    bool uninterruptible; // no signal ends a wait. Every update sets it, and the caller clears it
    bool broken;          // nothing more can be asked of the workers
    bool restartable;     // it broke with the loss of a shardd, and a new engine may do better
};

// Makes the meeting place and the board. Whatever it returns, call engine_stop.
bool engine_create(struct engine *engine, const struct engine_options *options,
                   struct error *error);
// Returns when all nodes have come and all workers are serving.
bool engine_start(struct engine *engine, struct error *error);
// Ends the workers, politely if the job is `healthy`, and removes all but the output.
void engine_stop(struct engine *engine, bool healthy);

// Returns when the leases are granted.
bool engine_open(struct engine *engine, enum purpose purpose, model_set models,
                 struct error *error);
// Returns when the models are released. `closing` may be NULL.
bool engine_close(struct engine *engine, const struct close_request *closing, struct error *error);

// A message of work, if one came. The caller frees it.
struct arrival {
    bool came;
    struct process_id sender;
    struct message message;
};

// Waits a short while at most for something to happen, or for `descriptor` (which may be -1) to be
// readable, and deals with all but work. Fails if the job cannot go on or is told to stop.
bool engine_poll(struct engine *engine, int descriptor, struct arrival *arrival,
                 struct error *error);

// Asks every shardd to write files, once the last such request has been answered. A failure comes
// out of whichever wait meets it.
void engine_ask_shardds(struct engine *engine, struct message request);
bool engine_await_shardds(struct engine *engine, struct error *error);

// A gend, during a cycle of generation. Replicas count as ranks after the job's own.
struct sampler {
    int32_t holder; // the incarnation that holds the lease, or NONE
    bool expected;  // it is worth an even share of the work
    int32_t decode_rows;
};

struct sampler engine_sampler(const struct engine *engine, int32_t rank);
void engine_send(const struct engine *engine, enum role role, int32_t rank,
                 const struct message *message);

// Whether a replica drew its tokens about as fast as the job's own ranks, in the cycle that is
// ending.
void engine_note_pace(struct engine *engine, int32_t rank, bool kept_pace);

// For a worker that has said something impossible. A replica is dismissed; a worker of the job's
// own is the end of it, and then this returns false.
bool engine_reject(struct engine *engine, int32_t rank, const struct error *cause);
