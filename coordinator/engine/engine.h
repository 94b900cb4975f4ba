// A job's workers, as the rest of the coordinator sees them: open a cycle, exchange work with the
// holders of its leases, close it. This is the thin layer of I/O round the state machine and the
// supervisor.
//
// The engine watches its workers from the event loop, so no wait on that loop can hang.
#pragma once

#include "coordinator/engine/remotes.h"
#include "coordinator/events/event_loop.h"
#include "coordinator/output/journal.h"
#include "coordinator/plan/planner.h"

enum { NODE_TIMEOUTS = 5 }; // for which a leader and a node wait for each other

// All that these point to must outlive the engine.
struct engine_options {
    const struct config *config; // for its `task`, `output_dir` and `cluster`
    const struct job *job;
    const struct plan_request *request;
    struct event_loop *loop;
    struct remotes *remotes;
    struct journal *journal;
    int64_t steps;          // of the job, for the status board
    int32_t earlier_starts; // of the whole job, in this process
};

struct engine;

// Makes the rendezvous and the status board, and starts nothing.
struct engine *engine_create(const struct engine_options *options, struct error *error);
// Returns when all nodes have come and all workers are serving.
bool engine_start(struct engine *engine, struct error *error);
// Ends the workers, with time to exit if the job is `healthy`, and removes all but the output.
// Takes NULL.
void engine_destroy(struct engine *engine, bool healthy);

const struct job *engine_job(const struct engine *engine);
struct event_loop *engine_loop(const struct engine *engine);
const int64_t *engine_versions(const struct engine *engine); // [MAX_MODELS]

enum engine_health {
    ENGINE_SOUND,
    ENGINE_RESTARTABLE, // a shardd is lost, and a new engine may do better
    ENGINE_FAILED       // nothing more can be asked of the workers
};

enum engine_health engine_health(const struct engine *engine);

// For `inspect`: the live board, and status.json.
void engine_show_phase(struct engine *engine, int64_t step, const char *phase);
bool engine_write_status(const struct engine *engine, bool running, struct error *error);

// Cycles.

// Returns when the leases are granted.
bool engine_open(struct engine *engine, enum purpose purpose, model_set models,
                 struct error *error);
// Returns when the models are released. `request` is NULL for no update.
bool engine_close(struct engine *engine, const struct close_request *request, struct error *error);
// The id of the cycle whose leases are out for this purpose, or 0.
uint64_t engine_cycle(const struct engine *engine, enum purpose purpose);
// Whether a traind has been missing for part of the cycle, whose work must then be done again.
bool engine_cycle_is_aborted(const struct engine *engine);

// While they are off, cycles are no fault points, and do not count in the numbers of later ones.
void engine_set_fault_points(struct engine *engine, bool on);

// Work. Replicas count as ranks after the job's own. A group of gends counts as its first rank.

void engine_send(const struct engine *engine, enum role role, int32_t rank,
                 const struct message *message);

struct message_handler {
    // Fails for a message that is impossible. That is the end of the replica that sent it, or else
    // of the job.
    bool (*handle)(void *context, int32_t rank, const struct message *, struct error *);
    void *context;
};

// Replies of this type go to the handler, from living workers only. A zero handler ends that.
void engine_subscribe(struct engine *engine, enum message_type type,
                      struct message_handler handler);

struct gend_status {
    int32_t holder; // the incarnation that holds a lease and may be sent work, or NONE
    bool expected;  // it is worth an even share of the work
    int32_t decode_rows;
};

struct gend_status engine_gend(const struct engine *engine, int32_t rank);

// Whether a replica drew its tokens about as fast as the job's own ranks, in the last cycle.
void engine_note_pace(struct engine *engine, int32_t rank, bool kept_pace);

// Files.

// Sends every shardd a SAVE or an EXPORT, of which one may be in hand at a time. `on_written`,
// unless it is zero, is called once all have succeeded. A failure ends whichever wait meets it.
void engine_write_files(struct engine *engine, struct message request,
                        struct event_handler on_written);
// Has the shardds do nothing else until those files are written, and waits for that.
bool engine_await_files(struct engine *engine, struct error *error);
