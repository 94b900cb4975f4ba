// The moves of the world, and its rules.
#include "tests/core/world.h"

#include <string.h>

static const model_set TRAINED = 1 << POLICY | 1 << CRITIC;

static void require(struct trial *trial, bool holds, const char *otherwise) {
    if (!holds && !trial->broken)
        trial->broken = otherwise;
}

static struct process *process_of(struct trial *trial, enum role role, int32_t rank) {
    return &trial->world.processes[worker_number(role, rank)];
}

void world_load(struct trial *trial, const struct world *world) {
    trial->world = *world;
    memcpy(&trial->machine, world->machine, sizeof world->machine);
}

static void save_machine(struct trial *trial) {
    memcpy(trial->world.machine, &trial->machine, sizeof trial->world.machine);
}

void world_begin(struct trial *trial) {
    trial->world = (struct world){0};
    machine_init(&trial->machine, RANKS, trial->degree, (const int64_t[MAX_MODELS]){0});
    save_machine(trial);
    for (int32_t rank = 0; rank < RANKS; rank++)
        process_of(trial, ROLE_SHARDD, rank)->life = SERVING;
}

// What a borrower holds, or will when it has read its messages.
static model_set lease_of(const struct process *process) {
    model_set models = process->holds;
    for (int i = 0; i < process->queued; i++)
        models |= process->inbox[i].kind == COMMAND_GRANT ? process->inbox[i].models : 0;
    return models;
}

static void send_command(struct trial *trial, struct command command) {
    const struct machine *machine = &trial->machine;
    for (int32_t rank = 0; rank < RANKS; rank++) {
        if (command.kind == COMMAND_GRANT)
            require(trial, process_of(trial, ROLE_SHARDD, rank)->holds,
                    "a lease is granted while a shardd has no cycle open");
        if (command.kind == COMMAND_CLOSE)
            require(trial,
                    !lease_of(process_of(trial, ROLE_GEND, rank)) &&
                        !lease_of(process_of(trial, ROLE_TRAIND, rank)),
                    "a cycle is closed while a lease is out");
    }
    struct process *process = process_of(trial, command.role, command.rank);
    if (process->life == ABSENT)
        return;
    INVARIANT(process->queued < INBOX);
    struct queued_command *queued = &process->inbox[process->queued++];
    *queued = (struct queued_command){command.kind,
                                      machine->cycle_id,
                                      command.kind == COMMAND_CLOSE ? machine->commit
                                                                    : machine->cycle.models,
                                      {0}};
    for (int model = 0; model < MODELS; model++)
        queued->versions[model] = machine->cycle.versions[model];
}

static void end_cycle(struct trial *trial) {
    struct world *world = &trial->world;
    for (int model = 0; model < MODELS; model++) {
        int64_t *version = &trial->machine.cycle.versions[model];
        for (int32_t rank = 0; rank < RANKS; rank++) {
            struct process *shardd = process_of(trial, ROLE_SHARDD, rank);
            require(trial, !shardd->holds && shardd->versions[model] == *version,
                    "a cycle ends with a rank at another version");
            shardd->versions[model] = 0;
        }
        require(trial, *version || !(world->owed & model_bit(model)), "a sound update is lost");
        *version = 0;
    }
    for (struct process *each = world->processes; each < world->processes + PROCESSES; each++)
        each->replies[0] = each->replies[1] = each->cycle_id = 0;
    trial->machine.cycle_id = world->gradients = world->abandoned = world->owed = 0;
}

static void happen(struct trial *trial, struct event event) {
    const struct machine *machine = &trial->machine;
    enum cycle_state before = machine->state;
    trial->functions.step(&trial->machine, event, &trial->commands);
    for (int32_t i = 0; i < trial->commands.count; i++) {
        struct command command = trial->commands.items[i];
        require(trial,
                command.kind != COMMAND_GRANT || command.role != ROLE_TRAIND ||
                    before != CYCLE_LENT,
                "a traind enters a cycle that its peers have begun");
        send_command(trial, command);
    }
    int gend_grants = 0;
    for (int32_t i = 0; i < trial->commands.count; i++)
        gend_grants += trial->commands.items[i].kind == COMMAND_GRANT &&
                       trial->commands.items[i].role == ROLE_GEND;
    require(trial, gend_grants % trial->degree == 0, "a part of a group is granted its leases");
    bool training = machine->state == CYCLE_LENT && machine->cycle.purpose == PURPOSE_TRAIN;
    for (int32_t rank = 0; training && rank < RANKS; rank++)
        trial->world.abandoned |= process_of(trial, ROLE_TRAIND, rank)->life == ABSENT;
    if (before != CYCLE_IDLE && machine->state == CYCLE_IDLE)
        end_cycle(trial);
    save_machine(trial);
}

// As shardd/main.c does, refusals included.
static void shardd_handles(struct trial *trial, struct process *shardd,
                           struct queued_command queued) {
    if (queued.kind == COMMAND_OPEN) {
        require(trial, !shardd->holds && memcmp(queued.versions, shardd->versions, MODELS) == 0,
                "a shardd refuses to open");
        shardd->holds = queued.models;
        shardd->cycle_id = queued.cycle_id;
        shardd->replies[0] = IN_FLIGHT;
        return;
    }
    require(trial,
            queued.kind == COMMAND_CLOSE && shardd->holds && queued.cycle_id == shardd->cycle_id &&
                !(queued.models & ~shardd->holds),
            "a shardd refuses to close");
    require(trial, !queued.models || trial->world.gradients == (1 << RANKS) - 1,
            "an unfinished gradient is applied");
    for (int model = 0; model < MODELS; model++)
        shardd->versions[model] += (queued.models & model_bit(model)) != 0;
    shardd->holds = 0;
    shardd->replies[1] = IN_FLIGHT;
}

// As common/control/worker.c does.
static void borrower_handles(struct trial *trial, struct process *borrower,
                             struct queued_command queued) {
    require(trial, queued.kind == (borrower->holds ? COMMAND_RECALL : COMMAND_GRANT),
            "a borrower refuses a command");
    borrower->holds = queued.kind == COMMAND_GRANT ? queued.models : 0;
    if (queued.kind == COMMAND_GRANT)
        borrower->cycle_id = queued.cycle_id;
    else
        borrower->replies[0] = IN_FLIGHT;
}

// The other gend of its group, or NULL.
static struct process *peer_of(struct trial *trial, struct process_id id) {
    return id.role == ROLE_GEND && trial->degree > 1 ? process_of(trial, id.role, 1 - id.rank)
                                                     : NULL;
}

static void handle_command(struct trial *trial, struct process *process, struct process_id id) {
    struct queued_command queued = process->inbox[0];
    memmove(process->inbox, process->inbox + 1, (INBOX - 1) * sizeof queued);
    process->inbox[INBOX - 1] = (struct queued_command){0};
    process->queued--;
    (id.role == ROLE_SHARDD ? shardd_handles : borrower_handles)(trial, process, queued);
}

// Under a lease, a group takes each command together, and waits until it can.
static bool read_command(struct trial *trial, struct process *process, struct process_id id) {
    struct process *peer = process->holds ? peer_of(trial, id) : NULL;
    if (process->life != SERVING || !process->queued ||
        (peer && (peer->life != SERVING || !peer->holds || !peer->queued)))
        return false;
    handle_command(trial, process, id);
    if (peer)
        handle_command(trial, peer, id);
    return true;
}

// As coordinator/engine/worker_group.c does.
static void lose(struct trial *trial, struct process_id id) {
    struct process *peer = peer_of(trial, id);
    if (peer && peer->life == SERVING)
        peer->life = DEAD;
    happen(trial, (struct event){.kind = EVENT_REAPED, .role = id.role, .rank = id.rank});
}

static struct event reply_of(struct process_id id, int which, uint64_t cycle_id) {
    enum event_kind kind = which ? EVENT_CLOSED : EVENT_OPENED;
    return (struct event){.kind = id.role == ROLE_SHARDD ? kind : EVENT_RETURNED,
                          .role = id.role,
                          .rank = id.rank,
                          .cycle_id = cycle_id};
}

static bool deliver_reply(struct trial *trial, struct process *process, struct process_id id) {
    int which = process->replies[0] != IN_FLIGHT;
    if (process->replies[which] != IN_FLIGHT)
        return false;
    process->replies[which] = DELIVERED;
    happen(trial, reply_of(id, which, process->cycle_id));
    return true;
}

static bool finish_gradient(struct trial *trial, struct process *process, struct process_id id) {
    if (id.role != ROLE_TRAIND || process->life != SERVING || !(process->holds & TRAINED) ||
        trial->world.gradients & 1 << id.rank)
        return false;
    trial->world.gradients |= 1 << id.rank;
    return true;
}

// Its messages are lost, but for a reply, which may yet come as a late one.
static bool reap(struct trial *trial, struct process *process, struct process_id id) {
    if (process->life != DEAD)
        return false;
    *process = (struct process){.replies = {process->replies[0] ? DELIVERED : UNSENT},
                                .cycle_id = process->replies[0] ? process->cycle_id : 0};
    lose(trial, id);
    return true;
}

static bool die(struct trial *trial, struct process *process, struct process_id id) {
    (void)trial;
    if (id.role == ROLE_SHARDD || process->life != SERVING)
        return false;
    process->life = DEAD;
    return true;
}

static bool die_while_starting(struct trial *trial, struct process *process, struct process_id id) {
    if (process->life != ABSENT)
        return false;
    lose(trial, id);
    return true;
}

static bool join(struct trial *trial, struct process *process, struct process_id id) {
    // A group starts again only once all of it has been reaped.
    const struct process *peer = peer_of(trial, id);
    if (process->life != ABSENT || (peer && peer->life == DEAD))
        return false;
    process->life = SERVING;
    happen(trial, (struct event){.kind = EVENT_JOINED, .role = id.role, .rank = id.rank});
    return true;
}

// The job is as careless as it may be: it asks for the update in a cycle of any kind, and as soon
// as it has no one left to wait for.
static bool close_cycle(struct trial *trial, model_set models) {
    const struct cycle *cycle = &trial->machine.cycle;
    struct world *world = &trial->world;
    bool updating = models && cycle->purpose == PURPOSE_TRAIN && cycle->models == TRAINED;
    if (trial->machine.state != CYCLE_LENT ||
        (updating && !world->abandoned && world->gradients != (1 << RANKS) - 1))
        return false;
    world->owed = updating && !world->abandoned ? TRAINED : 0;
    happen(trial, (struct event){.kind = EVENT_CLOSE, .models = models});
    return true;
}

static bool open_cycle(struct trial *trial, enum purpose purpose, model_set models) {
    if (trial->machine.state != CYCLE_IDLE)
        return false;
    happen(trial, (struct event){.kind = EVENT_OPEN, .purpose = purpose, .models = models});
    return true;
}

static bool make_process_move(struct trial *trial, int move) {
    static bool (*const moves[])(struct trial *, struct process *, struct process_id) = {
        read_command, deliver_reply, finish_gradient, reap, die, die_while_starting, join};
    int number = move % PROCESSES;
    return moves[move / PROCESSES](trial, &trial->world.processes[number], worker_numbered(number));
}

bool world_move(struct trial *trial, int move) {
    switch (move) {
    case 0:
        return close_cycle(trial, 0);
    case MOVES - 4:
        return close_cycle(trial, TRAINED);
    case MOVES - 3:
        return open_cycle(trial, PURPOSE_GENERATE, model_bit(POLICY));
    case MOVES - 2:
        return open_cycle(trial, PURPOSE_TRAIN, model_bit(REFERENCE));
    case MOVES - 1:
        return open_cycle(trial, PURPOSE_TRAIN, TRAINED);
    default:
        return make_process_move(trial, move - 1);
    }
}

static void require_no_effect(struct trial *trial, struct event event, const char *otherwise) {
    uint8_t before[sizeof trial->world.machine];
    memcpy(before, &trial->machine, sizeof before);
    trial->functions.step(&trial->machine, event, &trial->commands);
    require(trial,
            !trial->commands.count &&
                memcmp(before, (const uint8_t *)&trial->machine, sizeof before) == 0,
            otherwise);
    memcpy(&trial->machine, before, sizeof before);
}

static void check_process(struct trial *trial, const struct process *process,
                          struct process_id id) {
    const struct machine *machine = &trial->machine;
    const char *repeated = "a repeated or stale message has an effect";
    for (int which = 0; which < 2; which++) {
        require_no_effect(trial, reply_of(id, which, 0), repeated);
        if (process->replies[which] == DELIVERED)
            require_no_effect(trial, reply_of(id, which, process->cycle_id), repeated);
    }
    if (id.role == ROLE_SHARDD)
        return;
    enum model_state lent = id.role == ROLE_GEND ? STATE_AVAILABLE : STATE_TRAINING;
    for (int model = 0; model < MODELS; model++)
        if (lease_of(process) & model_bit(model))
            require(trial, trial->functions.state(machine, model) == lent,
                    "a lease is live outside available and training");
    if (process->life != SERVING)
        return;
    require_no_effect(trial, (struct event){.kind = EVENT_JOINED, .role = id.role, .rank = id.rank},
                      repeated);
    const struct process *peer = peer_of(trial, id);
    if (id.role == ROLE_GEND && trial->functions.state(machine, POLICY) == STATE_AVAILABLE &&
        (!peer || peer->life == SERVING))
        require(trial, machine->state != CYCLE_LENT || lease_of(process),
                "a gend stands idle through a cycle");
}

static void check_loss(struct trial *trial, int32_t rank) {
    trial->functions.step(&trial->machine,
                          (struct event){.kind = EVENT_REAPED, .role = ROLE_SHARDD, .rank = rank},
                          &trial->commands);
    require(trial, trial->machine.lost && !trial->commands.count, "a shardd's death goes unseen");
    for (enum event_kind kind = EVENT_OPEN; kind <= EVENT_REAPED; kind++) {
        bool from_shardd = kind == EVENT_OPENED || kind == EVENT_CLOSED;
        struct event event = {.kind = kind,
                              .models = TRAINED,
                              .role = from_shardd ? ROLE_SHARDD
                                                  : machine_borrower(trial->machine.cycle.purpose),
                              .rank = 1 - rank,
                              .cycle_id = trial->machine.cycle_id};
        require_no_effect(trial, event, "the machine moves after a shardd has died");
    }
    memcpy(&trial->machine, trial->world.machine, sizeof trial->world.machine);
}

void world_check(struct trial *trial) {
    const struct machine *machine = &trial->machine;
    for (int number = 0; number < PROCESSES; number++)
        check_process(trial, &trial->world.processes[number], worker_numbered(number));
    for (int model = 0; model < MODELS; model++)
        require(trial, machine->cycle.versions[model] == 0, "a version goes up within a cycle");
    const char *untimely = "an untimely request has an effect";
    if (machine->state != CYCLE_IDLE)
        require_no_effect(trial, (struct event){.kind = EVENT_OPEN, .models = TRAINED}, untimely);
    if (machine->state != CYCLE_LENT)
        require_no_effect(trial, (struct event){.kind = EVENT_CLOSE, .models = TRAINED}, untimely);
    for (int32_t rank = 0; rank < RANKS; rank++)
        check_loss(trial, rank);
}
