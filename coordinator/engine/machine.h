// The state machine that lends the weights: a pure function from a state and an event to the next
// state and some commands. It has no I/O and no clock.
//
// A rank's memory is lent for one cycle at a time, and every cycle goes through the same states:
//
//   state     IDLE ----> OPENING ----> LENT ----> RECALLING ----> CLOSING ----> IDLE
//   waits for            each shardd   the job    each holder     each shardd
//   generate  released   gathering     available  available       releasing     released
//   train     released   training      training   training        updating      released
//
// The last two rows are the states of the cycle's models. An update ends in a new version; a model
// that has none skips `updating`.
//
// Invariants, which tests/core/test_machine.c checks in every reachable state:
//   1. A lease is granted only after every shardd has opened the cycle.
//   2. No shardd is told to close a cycle until each lease is back, or its holder dead and reaped.
//   3. A gradient that a dying traind may have left unfinished is never applied.
//   4. The models of an update go up a version together, and only once every rank has applied it.
//   5. The gends of a group are granted their leases together, or not at all.
//   6. A reply that is repeated, late or from another cycle changes nothing.
#pragma once

#include "common/control/process.h"
#include "common/job/requests.h"

enum cycle_state { CYCLE_IDLE, CYCLE_OPENING, CYCLE_LENT, CYCLE_RECALLING, CYCLE_CLOSING };

enum model_state {
    STATE_RELEASED,
    STATE_GATHERING,
    STATE_AVAILABLE,
    STATE_RELEASING,
    STATE_TRAINING,
    STATE_UPDATING
};

struct machine_rank {
    bool present[ROLE_COUNT]; // the borrower has joined, and not died since
    bool awaited;             // shardd's reply is
    bool leased;
};

struct machine {
    enum cycle_state state;
    uint64_t cycle_id; // counts up from 1
    struct cycle cycle;
    model_set commit;
    bool aborted; // a traind was missing for part of this cycle
    bool lost;    // a shardd has died with its share of the weights, and nothing moves again
    int32_t rank_count;
    int32_t degree; // neighbouring gends that form a group
    struct machine_rank ranks[MAX_RANKS];
};

enum event_kind {
    // From the job. OPEN is for the state IDLE and CLOSE for LENT; at others they are ignored.
    EVENT_OPEN,
    EVENT_CLOSE,
    // Replies.
    EVENT_OPENED,
    EVENT_RETURNED,
    EVENT_CLOSED,
    // From the supervisor.
    EVENT_JOINED,
    EVENT_REAPED
};

struct event {
    enum event_kind kind;
    enum purpose purpose; // OPEN
    model_set models;     // OPEN: the cycle's. CLOSE: those to update
    enum role role;
    int32_t rank;
    uint64_t cycle_id;
};

enum command_kind { COMMAND_OPEN, COMMAND_GRANT, COMMAND_RECALL, COMMAND_CLOSE };

// Each carries the machine's cycle_id, and its cycle or its `commit`.
struct command {
    enum command_kind kind;
    enum role role;
    int32_t rank;
};

struct commands {
    int32_t count;
    struct command items[MAX_RANKS];
};

void machine_init(struct machine *machine, int32_t ranks, int32_t degree,
                  const int64_t versions[MAX_MODELS]);
void machine_step(struct machine *machine, struct event event, struct commands *commands);

// The id of the cycle, if it is LENT for this purpose; else 0.
uint64_t machine_lent_cycle(const struct machine *machine, enum purpose purpose);

enum role machine_borrower(enum purpose purpose);
enum model_state machine_state(const struct machine *machine, int32_t model);
const char *model_state_name(enum model_state state);
