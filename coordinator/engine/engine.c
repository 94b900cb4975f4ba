// Turns messages and deaths into events, and the state machine's commands into messages.
#include "coordinator/engine/engine.h"

#include <math.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/control/fault.h"
#include "common/terminal/terminal.h"
#include "coordinator/engine/membership.h"
#include "coordinator/engine/overview.h"
#include "coordinator/engine/signals.h"

static const double CHECK_SECONDS = 0.05, PROMPT_SECONDS = 1, GOODBYE_SECONDS = 10;

static struct worker_process *process_of(const struct engine *engine, enum role role,
                                         int32_t rank) {
    return &engine->supervisor.processes[worker_number(role, rank)];
}

// Each message of a cycle is a fault point of the worker that gets or sends it, if that is a child.
static void pass_point(const struct engine *engine, enum role role, int32_t rank, uint64_t cycle_id,
                       enum message_type type) {
    pid_t pid = process_of(engine, role, rank)->pid;
    if (pid)
        fault_point(pid, "turn-%llu.%s", (unsigned long long)cycle_id, message_name(type));
}

static void step_machine(struct engine *engine, struct event event) {
    struct machine *machine = &engine->machine;
    struct commands commands;
    machine_step(machine, event, &commands);
    overview_show_states(&engine->board->overview, machine, engine->options.journal);
    engine->closing.commit = machine->commit;
    for (int32_t i = 0; i < commands.count; i++) {
        struct command command = commands.items[i];
        enum message_type type =
            worker_group_command(&engine->workers, machine, &engine->closing, command);
        pass_point(engine, command.role, command.rank, machine->cycle_id, type);
    }
}

// Returns whether the message is work, for the caller.
static bool route(struct engine *engine, struct process_id sender, const struct message *message) {
    if (sender.rank >= engine->options.job->ranks || message->type == MESSAGE_PIECE)
        return membership_route(engine, sender, message);
    struct event event;
    if (!worker_group_receive(&engine->workers, sender, message, &event))
        return message->type > MESSAGE_CLOSED;
    if (event.kind == EVENT_JOINED)
        journal_event(engine->options.journal, "join",
                      supervisor_describe(&engine->supervisor, sender));
    pass_point(engine, sender.role, sender.rank, message->request, message->type);
    step_machine(engine, event);
    return false;
}

// `cause` becomes the job's error if this death is the end of it. A shardd that refuses to load at
// the first start would only refuse again; any other error may just follow from a peer's death.
static bool handle_death(struct engine *engine, const struct worker_process *process,
                         const struct error *cause) {
    struct process_id id = process->id;
    enum worker_state state = engine->workers.states[worker_number(id.role, id.rank)];
    bool expected = state == WORKER_ABSENT;
    bool hopeless =
        WIFEXITED(process->status) && state < WORKER_READY && !engine->options.earlier_starts;
    worker_group_lose(&engine->workers, id);
    step_machine(engine, (struct event){.kind = EVENT_REAPED, .role = id.role, .rank = id.rank});
    if (!expected &&
        (engine->machine.lost || ++engine->failures[id.role] > engine->options.restarts)) {
        engine->broken = true;
        engine->restartable = engine->machine.lost && !hopeless;
        return false;
    }
    if (!expected)
        journal_warning(engine->options.journal, "%s; starting it again", cause->message);
    journal_event(engine->options.journal, "restart", supervisor_describe(&engine->supervisor, id));
    return true;
}

static bool watch_workers(struct engine *engine, struct error *error) {
    if (clock_now() - engine->supervisor.checked < CHECK_SECONDS)
        return true;
    supervisor_check(&engine->supervisor);
    membership_attend(engine);
    for (struct worker_process *process; (process = supervisor_reap(&engine->supervisor, error));) {
        json_t *details = supervisor_describe(&engine->supervisor, process->id);
        json_object_set_new(details, "cause", json_string(error->message));
        journal_event(engine->options.journal, "death", details);
        if (process->id.rank >= engine->options.job->ranks)
            membership_handle_death(engine, process, error);
        else if (!handle_death(engine, process, error))
            return false;
    }
    return true;
}

static bool take_written(struct engine *engine, const struct arrival *arrival,
                         struct error *error) {
    const struct message *message = &arrival->message;
    if (!arrival->came || message->type != MESSAGE_WRITTEN ||
        message->request != engine->shardd_request)
        return true;
    engine->awaited_shardds--;
    if (message->failures.count == 0)
        return true;
    *error = message->failures.items[0];
    engine->broken = true;
    return false;
}

// Only a worker of this host's can end the job with a message that is unreadable.
static bool receive(struct engine *engine, struct channel *channel, struct arrival *arrival,
                    struct error *error) {
    struct message *message = &arrival->message;
    struct remotes *remotes = engine->options.remotes;
    enum receipt receipt = channel_receive(channel, &arrival->sender, message, error);
    if (receipt == RECEIVED_NOTHING)
        return true;
    const struct remote *remote = NULL;
    if (channel == &remotes->listener || arrival->sender.role == ROLE_REMOTE) {
        remote = remotes_receive(remotes, channel, arrival->sender,
                                 receipt == RECEIVED_MESSAGE ? message : NULL);
        if (!remote || !membership_receive(engine, remote, message))
            return true;
        arrival->sender = message->worker;
    } else if (receipt == RECEIVED_ERROR) {
        return false;
    }
    arrival->came = supervisor_knows(&engine->supervisor, remote, arrival->sender) &&
                    route(engine, arrival->sender, message);
    return true;
}

bool engine_poll(struct engine *engine, int descriptor, struct arrival *arrival,
                 struct error *error) {
    *arrival = (struct arrival){0};
    if (signals_stop() && !engine->uninterruptible)
        return error_set(error, "stopped by signal %d", signals_stop());
    if (!watch_workers(engine, error) ||
        (engine->assembled && !worker_group_advance(&engine->workers, error)))
        return false;
    struct channel *door = &engine->options.remotes->listener;
    channel_wait(&engine->channel, door, descriptor, CHECK_SECONDS);
    engine->door_next = door->socket && !engine->door_next;
    bool ok = receive(engine, engine->door_next ? door : &engine->channel, arrival, error) &&
              take_written(engine, arrival, error) &&
              engine->options.attend(engine->options.context, error);
    membership_follow(engine);
    arrival->came &= ok;
    if (!arrival->came)
        message_free(&arrival->message);
    return ok;
}

// For waits in which any work that comes is left over from before.
static bool poll_idly(struct engine *engine, struct error *error) {
    struct arrival arrival;
    bool ok = engine_poll(engine, -1, &arrival, error);
    message_free(&arrival.message);
    return ok;
}

static bool wait_for_state(struct engine *engine, enum cycle_state state, struct error *error) {
    while (engine->machine.state != state)
        if (!poll_idly(engine, error))
            return false;
    return true;
}

static bool wait_for_role(struct engine *engine, enum role role, struct error *error) {
    while (!worker_group_is_whole(&engine->workers, role))
        if (!poll_idly(engine, error))
            return false;
    return true;
}

bool engine_open(struct engine *engine, enum purpose purpose, model_set models,
                 struct error *error) {
    INVARIANT(engine->machine.state == CYCLE_IDLE);
    if (purpose == PURPOSE_TRAIN && !wait_for_role(engine, ROLE_TRAIND, error))
        return false;
    step_machine(engine, (struct event){.kind = EVENT_OPEN, .purpose = purpose, .models = models});
    return wait_for_state(engine, CYCLE_LENT, error);
}

bool engine_close(struct engine *engine, const struct close_request *closing, struct error *error) {
    INVARIANT(engine->machine.state == CYCLE_LENT);
    if (!engine->machine.aborted)
        engine->failures[machine_borrower(engine->machine.cycle.purpose)] = 0;
    engine->closing = closing ? *closing : (struct close_request){0};
    engine->uninterruptible |= engine->closing.commit != 0;
    step_machine(engine, (struct event){.kind = EVENT_CLOSE, .models = engine->closing.commit});
    if (!wait_for_state(engine, CYCLE_IDLE, error))
        return false;
    if (closing && closing->commit)
        fault_point(getpid(), "version-%lld.applied", (long long)engine->machine.cycle.versions[0]);
    return true;
}

void engine_ask_shardds(struct engine *engine, struct message request) {
    INVARIANT(engine->awaited_shardds == 0);
    engine->awaited_shardds = engine->options.job->ranks;
    request.request = ++engine->shardd_request;
    for (int32_t rank = 0; rank < engine->awaited_shardds; rank++)
        worker_group_send(&engine->workers, ROLE_SHARDD, rank, &request);
}

bool engine_await_shardds(struct engine *engine, struct error *error) {
    for (uint64_t request = engine->shardd_request;
         engine->awaited_shardds && engine->shardd_request == request;)
        if (!poll_idly(engine, error))
            return false;
    return true;
}

struct sampler engine_sampler(const struct engine *engine, int32_t rank) {
    const struct job *job = engine->options.job;
    bool leased, expected = true;
    if (rank < job->ranks) {
        leased = engine->machine.ranks[rank].leased;
    } else {
        const struct replica *replica = engine->replicas[rank - job->ranks];
        if (!replica || !replica->remote)
            return (struct sampler){.holder = NONE};
        job = &replica->job;
        leased = replica_serves(replica);
        expected = replica->punctual && replica->kept_pace;
    }
    return (struct sampler){leased ? process_of(engine, ROLE_GEND, rank)->id.incarnation : NONE,
                            expected, job->plan.decode_rows};
}

void engine_send(const struct engine *engine, enum role role, int32_t rank,
                 const struct message *message) {
    supervisor_send(&engine->supervisor, process_of(engine, role, rank), message);
}

void engine_note_pace(struct engine *engine, int32_t rank, bool kept_pace) {
    struct replica *replica = engine->replicas[rank - engine->options.job->ranks];
    if (replica)
        replica->kept_pace = kept_pace;
}

bool engine_reject(struct engine *engine, int32_t rank, const struct error *cause) {
    if (rank < engine->options.job->ranks)
        return false;
    remote_dismiss(process_of(engine, ROLE_GEND, rank)->remote, EXIT_FAILURE, cause);
    return true;
}

bool engine_create(struct engine *engine, const struct engine_options *options,
                   struct error *error) {
    const struct job *job = options->job;
    *engine =
        (struct engine){.options = *options, .log_folder = path_join(options->output_dir, "logs")};
    if (!folder_make(engine->log_folder, error) || !rendezvous_create(&engine->rendezvous, error))
        return false;
    engine->board = board_create(engine->rendezvous.board,
                                 job->ranks + (job->generator == NONE ? 0 : MAX_REPLICAS), error);
    if (!engine->board ||
        !channel_listen(&engine->channel, engine->rendezvous.control, NULL, error))
        return false;
    machine_init(&engine->machine, job->ranks, job->versions);
    overview_show_job(&engine->board->overview, job);
    engine->supervisor = (struct supervisor){.rendezvous = &engine->rendezvous,
                                             .board = engine->board,
                                             .channel = &engine->channel,
                                             .log_folder = engine->log_folder,
                                             .timeout_seconds = options->timeout_seconds};
    supervisor_init(&engine->supervisor, options->earlier_starts);
    worker_group_init(&engine->workers, job, 0, options->request->demand.passes,
                      &engine->supervisor);
    return true;
}

static bool wait_for_nodes(struct engine *engine, struct error *error) {
    double patience = NODE_PATIENCE * engine->options.timeout_seconds, began = clock_now();
    for (int32_t node, named = NONE; (node = membership_missing_node(engine)) != NONE;) {
        if (node != named && clock_now() - began > PROMPT_SECONDS)
            terminal_line("waiting for node %d", named = node);
        if (clock_now() - began > patience) {
            error_set(error,
                      "node %d has not come in %g seconds (%d times cluster.timeout_seconds)", node,
                      patience, NODE_PATIENCE);
            return error_hint(error, "run the same command on every node, each with its own "
                                     "cluster.node, and see what that one says");
        }
        if (!poll_idly(engine, error))
            return false;
    }
    engine->workers.binding = membership_binding(engine);
    engine->assembled = true;
    return worker_group_advance(&engine->workers,
                                error); // before a node can be lost with no worker to show it
}

bool engine_start(struct engine *engine, struct error *error) {
    bool ok = wait_for_nodes(engine, error);
    for (enum role role = ROLE_SHARDD; ok && role < ROLE_COUNT; role++)
        ok = wait_for_role(engine, role, error);
    engine->started = ok;
    membership_attend(engine);
    return ok;
}

void engine_stop(struct engine *engine, bool healthy) {
    for (int32_t i = 0; healthy && i < engine->board->worker_count; i++) {
        struct worker_process *process = &engine->supervisor.processes[i];
        if (process->id.rank < engine->options.job->ranks &&
            engine->workers.states[i] == WORKER_SERVING)
            supervisor_send(&engine->supervisor, process, &(struct message){.type = MESSAGE_STOP});
        else
            supervisor_kill(process, "was not needed to the end");
    }
    double seconds = healthy ? fmin(GOODBYE_SECONDS, engine->options.timeout_seconds) : 0;
    remotes_unassign(engine->options.remotes, seconds);
    supervisor_close(&engine->supervisor, seconds);
    membership_free(engine);
    worker_group_free(&engine->workers);
    channel_close(&engine->channel);
    board_close(engine->board);
    if (engine->rendezvous.folder[0])
        rendezvous_remove(&engine->rendezvous);
    free(engine->log_folder);
    *engine = (struct engine){0};
}
