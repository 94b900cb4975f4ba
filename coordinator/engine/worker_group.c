// The start-up handshake, and who restarts with whom.
#include "coordinator/engine/worker_group.h"

#include "common/control/worker.h"

static enum worker_state *state_of(const struct worker_group *workers, enum role role,
                                   int32_t rank) {
    return &workers->states[worker_number(role, rank)];
}

static struct worker_process *process_of(const struct worker_group *workers, enum role role,
                                         int32_t rank) {
    return supervisor_process(workers->supervisor, role, workers->first_rank + rank);
}

// Those of one role that share their collectives: [first, end).
struct peers {
    enum role role;
    int32_t first, end;
};

static struct peers peers_of(const struct worker_group *workers, enum role role, int32_t rank) {
    int32_t size = worker_group_size(workers->job, role), first = rank - rank % size;
    return (struct peers){role, first, first + size};
}

static bool is_alone(struct peers peers) {
    return peers.end == peers.first + 1;
}

void worker_group_init(struct worker_group *workers, const struct job *job, int32_t first_rank,
                       bool needs_traind, struct supervisor *supervisor) {
    *workers = (struct worker_group){.job = job,
                                     .first_rank = first_rank,
                                     .supervisor = supervisor,
                                     .states = NEW(enum worker_state, job->ranks * WORKER_ROLES),
                                     .groups = NEW(struct group_id, job->ranks * WORKER_ROLES)};
    bool needed[ROLE_COUNT] = {
        [ROLE_SHARDD] = true, [ROLE_GEND] = job->generator != NONE, [ROLE_TRAIND] = needs_traind};
    for (int32_t i = 0; i < job->ranks * WORKER_ROLES; i++)
        workers->states[i] = needed[worker_numbered(i).role] ? WORKER_ABSENT : WORKER_UNUSED;
}

void worker_group_free(struct worker_group *workers) {
    free(workers->states);
    free(workers->groups);
    *workers = (struct worker_group){0};
}

void worker_group_send(const struct worker_group *workers, enum role role, int32_t rank,
                       const struct message *message) {
    supervisor_send(workers->supervisor, process_of(workers, role, rank), message);
}

enum message_type worker_group_command(const struct worker_group *workers,
                                       const struct machine *machine,
                                       const struct close_request *request,
                                       struct command command) {
    static const enum message_type types[] = {[COMMAND_OPEN] = MESSAGE_OPEN,
                                              [COMMAND_GRANT] = MESSAGE_GRANT,
                                              [COMMAND_RECALL] = MESSAGE_RECALL,
                                              [COMMAND_CLOSE] = MESSAGE_CLOSE};
    struct message message = {.type = types[command.kind], .request = machine->cycle_id};
    if (command.kind == COMMAND_CLOSE)
        message.close = request;
    else if (command.kind != COMMAND_RECALL)
        message.cycle = &machine->cycle;
    worker_group_send(workers, command.role, command.rank, &message);
    return message.type;
}

// Returns whether the message has made the sender SERVING.
static bool take_greeting(struct worker_group *workers, struct process_id sender,
                          const struct message *message) {
    enum worker_state *state = state_of(workers, sender.role, sender.rank);
    if (message->type == MESSAGE_HELLO && *state == WORKER_STARTED) {
        *state = WORKER_GREETED;
    } else if (message->type == MESSAGE_READY && *state == WORKER_CONFIGURED) {
        workers->groups[worker_number(sender.role, sender.rank)] = *message->group;
        bool alone = is_alone(peers_of(workers, sender.role, sender.rank));
        *state = alone ? WORKER_SERVING : WORKER_READY;
    } else if (message->type == MESSAGE_JOINED && *state == WORKER_JOINING) {
        *state = WORKER_SERVING;
    } else {
        return false;
    }
    return *state == WORKER_SERVING;
}

bool worker_group_receive(struct worker_group *workers, struct process_id sender,
                          const struct message *message, struct event *event) {
    sender.rank -= workers->first_rank;
    *event = (struct event){.role = sender.role, .rank = sender.rank, .cycle_id = message->request};
    switch (message->type) {
    case MESSAGE_OPENED:
        event->kind = EVENT_OPENED;
        return true;
    case MESSAGE_RETURNED:
        event->kind = EVENT_RETURNED;
        return true;
    case MESSAGE_CLOSED:
        event->kind = EVENT_CLOSED;
        return true;
    default:
        event->kind = EVENT_JOINED;
        return take_greeting(workers, sender, message);
    }
}

void worker_group_lose(struct worker_group *workers, struct process_id id) {
    *state_of(workers, id.role, id.rank) = WORKER_ABSENT;
    struct peers peers = peers_of(workers, id.role, id.rank);
    for (int32_t rank = peers.first; !is_alone(peers) && rank < peers.end; rank++) {
        supervisor_kill(process_of(workers, id.role, rank),
                        "was stopped with the rest of its group");
        *state_of(workers, id.role, rank) = WORKER_ABSENT;
    }
}

static bool all_in_state(const struct worker_group *workers, struct peers peers,
                         enum worker_state state) {
    for (int32_t rank = peers.first; rank < peers.end; rank++)
        if (*state_of(workers, peers.role, rank) != state)
            return false;
    return true;
}

static bool all_reaped(const struct worker_group *workers, struct peers peers) {
    for (int32_t rank = peers.first; rank < peers.end; rank++)
        if (process_of(workers, peers.role, rank)->running)
            return false;
    return true;
}

static void configure(const struct worker_group *workers, enum role role, int32_t rank) {
    struct device_binding binding = workers->binding;
    binding.device += job_device(workers->job, rank);
    worker_group_send(
        workers, role, rank,
        &(struct message){.type = MESSAGE_CONFIGURE, .configure = {workers->job, &binding}});
}

static bool advance_peers(struct worker_group *workers, struct peers peers, struct error *error) {
    enum role role = peers.role;
    bool may_start = is_alone(peers) || all_reaped(workers, peers);
    bool may_join = all_in_state(workers, peers, WORKER_READY);
    const struct group_id *group = &workers->groups[worker_number(role, peers.first)];
    for (int32_t rank = peers.first; rank < peers.end; rank++) {
        enum worker_state *state = state_of(workers, role, rank);
        if (*state == WORKER_ABSENT && may_start) {
            if (!supervisor_start(workers->supervisor, process_of(workers, role, rank), error))
                return false;
            *state = WORKER_STARTED;
        } else if (*state == WORKER_GREETED &&
                   *state_of(workers, ROLE_SHARDD, rank) >= WORKER_GREETED) {
            configure(workers, role, rank);
            *state = WORKER_CONFIGURED;
        } else if (may_join) {
            worker_group_send(workers, role, rank,
                              &(struct message){.type = MESSAGE_JOIN, .group = group});
            *state = WORKER_JOINING;
        }
    }
    return true;
}

bool worker_group_advance(struct worker_group *workers, struct error *error) {
    const struct job *job = workers->job;
    for (enum role role = ROLE_SHARDD; role < ROLE_COUNT; role++)
        for (int32_t first = 0; first < job->ranks; first += worker_group_size(job, role))
            if (!advance_peers(workers, peers_of(workers, role, first), error))
                return false;
    return true;
}

bool worker_group_is_whole(const struct worker_group *workers, enum role role) {
    struct peers all = {role, 0, workers->job->ranks};
    return all_in_state(workers, all, WORKER_SERVING) || all_in_state(workers, all, WORKER_UNUSED);
}
