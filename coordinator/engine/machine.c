// The transitions of the state machine.
#include "coordinator/engine/machine.h"

#include <string.h>

void machine_init(struct machine *machine, int32_t ranks, const int64_t versions[MAX_MODELS]) {
    *machine = (struct machine){.rank_count = ranks};
    memcpy(machine->turn.versions, versions, sizeof machine->turn.versions);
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

static void grant(struct machine *machine, int32_t rank, struct commands *commands) {
    machine->ranks[rank].leased = true;
    command(commands, COMMAND_GRANT, machine_borrower(machine->turn.purpose), rank);
}

// What is done on entering each stage.
static void enter(struct machine *machine, enum stage stage, struct commands *commands) {
    enum role borrower = machine_borrower(machine->turn.purpose);
    machine->stage = stage;
    switch (stage) {
    case STAGE_OPENING:
        ask_every_shardd(machine, COMMAND_OPEN, commands);
        break;
    case STAGE_LENT:
        for (int32_t rank = 0; rank < machine->rank_count; rank++) {
            if (machine->ranks[rank].present[borrower])
                grant(machine, rank, commands);
            else
                machine->spoilt |= borrower == ROLE_TRAIND;
        }
        break;
    case STAGE_RECALLING:
        for (int32_t rank = 0; rank < machine->rank_count; rank++)
            if (machine->ranks[rank].leased)
                command(commands, COMMAND_RECALL, borrower, rank);
        break;
    case STAGE_CLOSING:
        ask_every_shardd(machine, COMMAND_CLOSE, commands);
        break;
    case STAGE_IDLE:
        for (int32_t model = 0; model < MAX_MODELS; model++)
            machine->turn.versions[model] += (machine->commit & model_bit(model)) != 0;
        machine->turn.models = machine->commit = 0;
        machine->spoilt = false;
        break;
    }
}

// The three stages that wait on others end by themselves, when no one is left to wait for.
static void advance(struct machine *machine, struct commands *commands) {
    bool awaited = false, leased = false;
    for (int32_t rank = 0; rank < machine->rank_count; rank++) {
        awaited |= machine->ranks[rank].awaited;
        leased |= machine->ranks[rank].leased;
    }
    if (machine->stage == STAGE_OPENING && !awaited)
        enter(machine, STAGE_LENT, commands);
    else if (machine->stage == STAGE_RECALLING && !leased)
        enter(machine, STAGE_CLOSING, commands);
    else if (machine->stage == STAGE_CLOSING && !awaited)
        enter(machine, STAGE_IDLE, commands);
}

void machine_step(struct machine *machine, struct event event, struct commands *commands) {
    struct machine_rank *rank = &machine->ranks[event.rank];
    enum stage stage = machine->stage;
    bool training = machine->turn.purpose == PURPOSE_TRAIN;
    bool from_borrower = event.role == machine_borrower(machine->turn.purpose);
    bool current = event.ticket == machine->ticket;
    commands->count = 0;
    machine->lost |= event.kind == EVENT_REAPED && event.role == ROLE_SHARDD;
    if (machine->lost)
        return;

    switch (event.kind) {
    case EVENT_OPEN:
        if (stage != STAGE_IDLE)
            break;
        machine->ticket++;
        machine->turn.purpose = event.purpose;
        machine->turn.models = event.models;
        enter(machine, STAGE_OPENING, commands);
        break;
    case EVENT_CLOSE:
        if (stage != STAGE_LENT)
            break;
        machine->commit = training && !machine->spoilt ? event.models & machine->turn.models : 0;
        enter(machine, STAGE_RECALLING, commands);
        break;
    case EVENT_OPENED:
    case EVENT_CLOSED:
        if (current && stage == (event.kind == EVENT_OPENED ? STAGE_OPENING : STAGE_CLOSING))
            rank->awaited = false;
        break;
    case EVENT_RETURNED:
        if (current && stage == STAGE_RECALLING && from_borrower)
            rank->leased = false;
        break;
    case EVENT_JOINED:
        // Generation takes whoever comes. A traind cannot enter a turn that its peers have begun.
        rank->present[event.role] = true;
        if (stage == STAGE_LENT && from_borrower && !training && !rank->leased)
            grant(machine, event.rank, commands);
        break;
    case EVENT_REAPED:
        rank->present[event.role] = false;
        rank->leased &= !from_borrower;
        machine->spoilt |= stage == STAGE_LENT && from_borrower && training;
        break;
    }
    advance(machine, commands);
}

enum model_state machine_state(const struct machine *machine, int32_t model) {
    // clang-format off
    static const enum model_state states[][2] = {
        //                   generation       training
        [STAGE_IDLE]      = {STATE_RELEASED,  STATE_RELEASED},
        [STAGE_OPENING]   = {STATE_GATHERING, STATE_TRAINING},
        [STAGE_LENT]      = {STATE_AVAILABLE, STATE_TRAINING},
        [STAGE_RECALLING] = {STATE_AVAILABLE, STATE_TRAINING},
        [STAGE_CLOSING]   = {STATE_RELEASING, STATE_TRAINING},
    };
    // clang-format on
    if (!(machine->turn.models & model_bit(model)))
        return STATE_RELEASED;
    if (machine->stage == STAGE_CLOSING && machine->commit & model_bit(model))
        return STATE_UPDATING;
    return states[machine->stage][machine->turn.purpose];
}

const char *model_state_name(enum model_state state) {
    static const char *const names[] = {"released",  "gathering", "available",
                                        "releasing", "training",  "updating"};
    return names[state];
}
