// The state machine among models of the processes of two ranks: what each really holds, and which
// messages are on their way. A move changes the world by one indivisible step, and notes the first
// rule that it sees broken.
//
// Cycle ids and versions are counted from the start of the cycle, so that any number of cycles pass
// through finitely many worlds.
#pragma once

#include <stddef.h>

#include "coordinator/engine/machine.h"

enum { RANKS = 2, POLICY = 0, CRITIC = 1, REFERENCE = 2, MODELS = 3, INBOX = 3 };

// The machine under test: the real one, or a mutant.
struct machine_functions {
    __typeof__(machine_step) *step;
    __typeof__(machine_state) *state;
};

struct queued_command {
    uint8_t kind, cycle_id, models, versions[MODELS];
};

enum life { ABSENT, SERVING, DEAD }; // the dead hold their memory until they are reaped
enum reply { UNSENT, IN_FLIGHT, DELIVERED };

struct process {
    uint8_t life;
    uint8_t holds; // the models of a shardd's open cycle, or of a borrower's lease
    uint8_t queued;
    struct queued_command inbox[INBOX];
    uint8_t replies[2]; // of this cycle: OPENED and CLOSED, or a borrower's RETURNED
    uint8_t cycle_id;   // which they carry
    uint8_t versions[MODELS];
};

// Bytes only, so that two worlds are the same if their memory is.
struct world {
    uint8_t machine[offsetof(struct machine, ranks) + RANKS * sizeof(struct machine_rank)];
    struct process processes[RANKS * WORKER_ROLES]; // by worker_number
    uint8_t gradients;                              // a bit for each rank that has finished its own
    uint8_t abandoned;                              // a traind has been missing from the cycle
    uint8_t owed;                                   // the updates that the cycle must end with
};

struct trial {
    struct machine_functions functions;
    int32_t degree; // of tensor parallelism
    struct world world;
    const char *broken; // the rule, or NULL
    struct machine machine;
    struct commands commands;
};

// The first PROGRESS_MOVES are what happens when nothing more goes wrong.
enum {
    PROCESSES = RANKS * WORKER_ROLES,
    PROGRESS_MOVES = 4 * PROCESSES + 1,
    MOVES = PROGRESS_MOVES + 3 * PROCESSES + 4
};

void world_begin(struct trial *trial);
void world_load(struct trial *trial, const struct world *world);
// Returns false, and changes nothing, if the move cannot happen now.
bool world_move(struct trial *trial, int move);
// Checks the present world, and tries on it every event that must have no effect.
void world_check(struct trial *trial);
