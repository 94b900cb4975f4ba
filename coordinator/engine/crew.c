// The start-up handshake, and who restarts with whom.
#include "coordinator/engine/crew.h"

static enum standing *standing_of(const struct crew *crew, enum role role, int32_t rank) {
    return &crew->standings[worker_number(role, rank)];
}

static struct child *child_of(const struct crew *crew, enum role role, int32_t rank) {
    return &crew->supervisor->children[worker_number(role, crew->first_rank + rank)];
}

static bool forms_group(const struct crew *crew, enum role role) {
    return role != ROLE_GEND && crew->job->ranks > 1;
}

void crew_init(struct crew *crew, const struct job *job, int32_t first_rank, bool needs_traind,
               struct supervisor *supervisor) {
    *crew = (struct crew){.job = job,
                          .first_rank = first_rank,
                          .supervisor = supervisor,
                          .standings = NEW(enum standing, job->ranks * WORKER_ROLES)};
    bool needed[ROLE_COUNT] = {
        [ROLE_SHARDD] = true, [ROLE_GEND] = job->generator != NONE, [ROLE_TRAIND] = needs_traind};
    for (int32_t i = 0; i < job->ranks * WORKER_ROLES; i++)
        crew->standings[i] = needed[worker_numbered(i).role] ? STANDING_ABSENT : STANDING_UNUSED;
}

void crew_free(struct crew *crew) {
    free(crew->standings);
    crew->standings = NULL;
}

void crew_send(const struct crew *crew, enum role role, int32_t rank,
               const struct message *message) {
    supervisor_send(crew->supervisor, child_of(crew, role, rank), message);
}

enum message_type crew_command(const struct crew *crew, const struct machine *machine,
                               const struct closing *closing, struct command command) {
    static const enum message_type types[] = {[COMMAND_OPEN] = MESSAGE_OPEN,
                                              [COMMAND_GRANT] = MESSAGE_GRANT,
                                              [COMMAND_RECALL] = MESSAGE_RECALL,
                                              [COMMAND_CLOSE] = MESSAGE_CLOSE};
    struct message message = {.type = types[command.kind], .request = machine->ticket};
    if (command.kind == COMMAND_CLOSE)
        message.parts[0] = ONE(closing);
    else if (command.kind != COMMAND_RECALL)
        message.parts[0] = ONE(&machine->turn);
    crew_send(crew, command.role, command.rank, &message);
    return message.type;
}

// Returns whether the message has made the sender SERVING.
static bool take_greeting(struct crew *crew, struct process_id sender,
                          const struct message *message) {
    enum standing *standing = standing_of(crew, sender.role, sender.rank);
    if (message->type == MESSAGE_HELLO && *standing == STANDING_STARTED) {
        *standing = STANDING_GREETED;
    } else if (message->type == MESSAGE_READY && *standing == STANDING_CONFIGURED) {
        if (sender.rank == 0)
            crew->groups[sender.role] = *(const struct group_id *)message->parts[0].items;
        *standing = forms_group(crew, sender.role) ? STANDING_READY : STANDING_SERVING;
    } else if (message->type == MESSAGE_JOINED && *standing == STANDING_JOINING) {
        *standing = STANDING_SERVING;
    } else {
        return false;
    }
    return *standing == STANDING_SERVING;
}

bool crew_receive(struct crew *crew, struct process_id sender, const struct message *message,
                  struct event *event) {
    sender.rank -= crew->first_rank;
    *event = (struct event){.role = sender.role, .rank = sender.rank, .ticket = message->request};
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
        return take_greeting(crew, sender, message);
    }
}

void crew_lose(struct crew *crew, struct process_id id) {
    *standing_of(crew, id.role, id.rank) = STANDING_ABSENT;
    for (int32_t rank = 0; forms_group(crew, id.role) && rank < crew->job->ranks; rank++) {
        supervisor_kill(child_of(crew, id.role, rank), "was stopped with the rest of its group");
        *standing_of(crew, id.role, rank) = STANDING_ABSENT;
    }
}

static bool all_stand(const struct crew *crew, enum role role, enum standing standing) {
    for (int32_t rank = 0; rank < crew->job->ranks; rank++)
        if (*standing_of(crew, role, rank) != standing)
            return false;
    return true;
}

static bool all_reaped(const struct crew *crew, enum role role) {
    for (int32_t rank = 0; rank < crew->job->ranks; rank++)
        if (child_of(crew, role, rank)->running)
            return false;
    return true;
}

static void configure(const struct crew *crew, enum role role, int32_t rank) {
    struct seat seat = crew->seat;
    seat.device += job_device(crew->job, rank);
    crew_send(crew, role, rank,
              &(struct message){.type = MESSAGE_CONFIGURE, .parts = {ONE(crew->job), ONE(&seat)}});
}

bool crew_advance(struct crew *crew, struct error *error) {
    for (enum role role = ROLE_SHARDD; role < ROLE_COUNT; role++) {
        bool may_start = !forms_group(crew, role) || all_reaped(crew, role);
        bool may_join = all_stand(crew, role, STANDING_READY);
        for (int32_t rank = 0; rank < crew->job->ranks; rank++) {
            enum standing *standing = standing_of(crew, role, rank);
            if (*standing == STANDING_ABSENT && may_start) {
                if (!supervisor_start(crew->supervisor, child_of(crew, role, rank), error))
                    return false;
                *standing = STANDING_STARTED;
            } else if (*standing == STANDING_GREETED &&
                       *standing_of(crew, ROLE_SHARDD, rank) >= STANDING_GREETED) {
                configure(crew, role, rank);
                *standing = STANDING_CONFIGURED;
            } else if (may_join) {
                crew_send(
                    crew, role, rank,
                    &(struct message){.type = MESSAGE_JOIN, .parts = {ONE(&crew->groups[role])}});
                *standing = STANDING_JOINING;
            }
        }
    }
    return true;
}

bool crew_is_whole(const struct crew *crew, enum role role) {
    return all_stand(crew, role, STANDING_SERVING) || all_stand(crew, role, STANDING_UNUSED);
}
