// The transitions of the state machine.
#include "coordinator/engine/machine.h"

#include <string.h>

void machine_init(struct machine *machine, int32_t ranks, int32_t degree,
                  const int64_t versions[MAX_MODELS]) {
    *machine = (struct machine){.rank_count = ranks, .degree = degree};
    memcpy(machine->cycle.versions, versions, sizeof machine->cycle.versions);
}

uint64_t machine_lent_cycle(const struct machine *machine, enum purpose purpose) {
    return machine->state == CYCLE_LENT && machine->cycle.purpose == purpose ? machine->cycle_id
                                                                             : 0;
}

enum role machine_borrower(enum purpose purpose) {
    return purpose == PURPOSE_GENERATE ? ROLE_GEND : ROLE_TRAIND;
}

static void command(struct commands *commands, enum command_kind kind, enum role role,
                    int32_t rank) {
    commands->items[commands->count++] = (struct command){kind, role, rank};
}

static void ask_every_shardd(struct machine *machine, enum command_kind kind,
                             struct commands *commands) {
    for (int32_t rank = 0; rank < machine->rank_count; rank++) {
        machine->ranks[rank].awaited = true;
        command(commands, kind, ROLE_SHARDD, rank);
    }
}

// Grants the leases of the borrower's group, if all of it is there and waiting. Each traind counts
// as a group of its own.
static void grant_group(struct machine *machine, int32_t rank, struct commands *commands) {
    enum role borrower = machine_borrower(machine->cycle.purpose);
    int32_t size = borrower == ROLE_GEND ? machine->degree : 1, first = rank - rank % size;
    for (int32_t each = first; each < first + size; each++)
        if (!machine->ranks[each].present[borrower] || machine->ranks[each].leased)
            return;
    for (int32_t each = first; each < first + size; each++) {
        machine->ranks[each].leased = true;
        command(commands, COMMAND_GRANT, borrower, each);
    }
}

// What is done on entering each state.
static void enter(struct machine *machine, enum cycle_state state, struct commands *commands) {
    enum role borrower = machine_borrower(machine->cycle.purpose);
    machine->state = state;
    switch (state) {
    case CYCLE_OPENING:
        ask_every_shardd(machine, COMMAND_OPEN, commands);
        break;
    case CYCLE_LENT:
        for (int32_t rank = 0; rank < machine->rank_count; rank++) {
            if (machine->ranks[rank].present[borrower])
                grant_group(machine, rank, commands);
            else
                machine->aborted |= borrower == ROLE_TRAIND;
        }
        break;
    case CYCLE_RECALLING:
        for (int32_t rank = 0; rank < machine->rank_count; rank++)
            if (machine->ranks[rank].leased)
                command(commands, COMMAND_RECALL, borrower, rank);
        break;
    case CYCLE_CLOSING:
        ask_every_shardd(machine, COMMAND_CLOSE, commands);
        break;
    case CYCLE_IDLE:
        for (int32_t model = 0; model < MAX_MODELS; model++)
            machine->cycle.versions[model] += (machine->commit & model_bit(model)) != 0;
        machine->cycle.models = machine->commit = 0;
        machine->aborted = false;
        break;
    }
}

// The three states that wait on others end by themselves, when no one is left to wait for.
static void advance(struct machine *machine, struct commands *commands) {
    bool awaited = false, leased = false;
    for (int32_t rank = 0; rank < machine->rank_count; rank++) {
        awaited |= machine->ranks[rank].awaited;
        leased |= machine->ranks[rank].leased;
    }
    if (machine->state == CYCLE_OPENING && !awaited)
        enter(machine, CYCLE_LENT, commands);
    else if (machine->state == CYCLE_RECALLING && !leased)
        enter(machine, CYCLE_CLOSING, commands);
    else if (machine->state == CYCLE_CLOSING && !awaited)
        enter(machine, CYCLE_IDLE, commands);
}

void machine_step(struct machine *machine, struct event event, struct commands *commands) {
    struct machine_rank *rank = &machine->ranks[event.rank];
    enum cycle_state state = machine->state;
    bool training = machine->cycle.purpose == PURPOSE_TRAIN;
    bool from_borrower = event.role == machine_borrower(machine->cycle.purpose);
    bool current = event.cycle_id == machine->cycle_id;
    commands->count = 0;
    machine->lost |= event.kind == EVENT_REAPED && event.role == ROLE_SHARDD;
    if (machine->lost)
        return;

    switch (event.kind) {
    case EVENT_OPEN:
        if (state != CYCLE_IDLE)
            break;
        machine->cycle_id++;
        machine->cycle.purpose = event.purpose;
        machine->cycle.models = event.models;
        enter(machine, CYCLE_OPENING, commands);
        break;
    case EVENT_CLOSE:
        if (state != CYCLE_LENT)
            break;
        machine->commit = training && !machine->aborted ? event.models & machine->cycle.models : 0;
        enter(machine, CYCLE_RECALLING, commands);
        break;
    case EVENT_OPENED:
    case EVENT_CLOSED:
        if (current && state == (event.kind == EVENT_OPENED ? CYCLE_OPENING : CYCLE_CLOSING))
            rank->awaited = false;
        break;
    case EVENT_RETURNED:
        if (current && state == CYCLE_RECALLING && from_borrower)
            rank->leased = false;
        break;
    case EVENT_JOINED:
        // Generation takes whoever comes. A traind cannot enter a cycle that its peers have begun.
        rank->present[event.role] = true;
        if (state == CYCLE_LENT && from_borrower && !training)
            grant_group(machine, event.rank, commands);
        break;
    case EVENT_REAPED:
        rank->present[event.role] = false;
        rank->leased &= !from_borrower;
        machine->aborted |= state == CYCLE_LENT && from_borrower && training;
        break;
    }
    advance(machine, commands);
}

enum model_state machine_state(const struct machine *machine, int32_t model) {
    // clang-format off
    static const enum model_state states[][2] = {
        //                   generation       training
        [CYCLE_IDLE]      = {STATE_RELEASED,  STATE_RELEASED},
        [CYCLE_OPENING]   = {STATE_GATHERING, STATE_TRAINING},
        [CYCLE_LENT]      = {STATE_AVAILABLE, STATE_TRAINING},
        [CYCLE_RECALLING] = {STATE_AVAILABLE, STATE_TRAINING},
        [CYCLE_CLOSING]   = {STATE_RELEASING, STATE_TRAINING},
    };
    // clang-format on
    if (!(machine->cycle.models & model_bit(model)))
        return STATE_RELEASED;
    if (machine->state == CYCLE_CLOSING && machine->commit & model_bit(model))
        return STATE_UPDATING;
    return states[machine->state][machine->cycle.purpose];
}

const char *model_state_name(enum model_state state) {
    static const char *const names[] = {"released",  "gathering", "available",
                                        "releasing", "training",  "updating"};
    return names[state];
}
