// Where each message goes, and what follows each death.
#include "coordinator/engine/router.h"

#include <string.h>
#include <sys/wait.h>

#include "common/base/clock.h"
#include "common/base/number.h"
#include "common/control/build.h"
#include "common/control/fault.h"
#include "coordinator/engine/membership.h"
#include "coordinator/engine/overview.h"

// Each message of a cycle is a fault point of the worker that gets or sends it, if that is a child.
static void pass_point(const struct engine *engine, enum role role, int32_t rank, uint64_t cycle_id,
                       enum message_type type) {
    pid_t pid = supervisor_process(&engine->supervisor, role, rank)->pid;
    if (pid && !engine->fault_points_off)
        fault_point(pid, "turn-%llu.%s", (unsigned long long)(cycle_id - engine->uncounted_cycles),
                    message_name(type));
}

void router_step(struct engine *engine, struct event event) {
    struct machine *machine = &engine->machine;
    struct commands commands;
    machine_step(machine, event, &commands);
    overview_show_states(&engine->board->overview, machine, engine->options.journal);
    engine->close_request.commit = machine->commit;
    for (int32_t i = 0; i < commands.count; i++) {
        struct command command = commands.items[i];
        enum message_type type =
            worker_group_command(&engine->workers, machine, &engine->close_request, command);
        pass_point(engine, command.role, command.rank, machine->cycle_id, type);
    }
}

static bool is_attached(const struct engine *engine, struct process_id id) {
    return id.rank >= engine->options.job->ranks;
}

// A message of start-up, or a reply to the state machine.
static void take_control(struct engine *engine, struct process_id sender,
                         const struct message *message) {
    struct event event;
    if (!worker_group_receive(&engine->workers, sender, message, &event))
        return;
    if (event.kind == EVENT_JOINED)
        journal_event(engine->options.journal, "join",
                      supervisor_describe(&engine->supervisor, sender));
    pass_point(engine, sender.role, sender.rank, message->request, message->type);
    router_step(engine, event);
}

static bool take_written(struct engine *engine, const struct message *message,
                         struct error *error) {
    struct file_request *files = &engine->files;
    if (message->request != files->number)
        return true;
    if (message->failures.count) {
        *error = message->failures.items[0];
        engine->health = ENGINE_FAILED;
        return false;
    }
    if (--files->awaited > 0 || !files->on_written.handle)
        return true;
    return files->on_written.handle(files->on_written.context, error);
}

// A worker has done the impossible. That is the end of its replica, or else of the job.
static bool reject(struct engine *engine, struct process_id sender, const struct error *cause) {
    if (!is_attached(engine, sender))
        return false;
    remote_dismiss(supervisor_process(&engine->supervisor, sender.role, sender.rank)->remote,
                   EXIT_FAILURE, cause);
    return true;
}

static bool check_build(const struct engine *engine, struct process_id sender,
                        const struct message *hello, struct error *error) {
    bool same = hello->build.count == (int64_t)strlen(baton_build) &&
                memcmp(hello->build.items, baton_build, hello->build.count) == 0;
    if (same || engine->options.config->cluster.allow_mixed)
        return true;
    error_set(error, "%s is of Baton's build %.*s, and the job of %s",
              process_name(sender.role, sender.rank).text,
              (int)smaller(hello->build.count, BUILD_BYTES), hello->build.items, baton_build);
    return error_hint(error, "Baton has been rebuilt or upgraded: once all its programs are of one "
                             "build, the same command resumes the job");
}

static bool take_work(struct engine *engine, struct process_id sender,
                      const struct message *message, struct error *error) {
    struct message_handler handler = engine->handlers[message->type];
    if (!handler.handle)
        error_set(error, "%s sent the message \"%s\", which nothing asked for",
                  process_name(sender.role, sender.rank).text, message_name(message->type));
    else if (handler.handle(handler.context, sender.rank, message, error))
        return true;
    return reject(engine, sender, error);
}

static bool route(struct engine *engine, struct process_id sender, const struct message *message,
                  struct error *error) {
    if (message->type == MESSAGE_HELLO && !check_build(engine, sender, message, error))
        return reject(engine, sender, error);
    if (message->type == MESSAGE_PROGRESS) {
        int32_t degree = is_attached(engine, sender) ? 0 : engine->machine.degree;
        for (int32_t i = 0; i < degree; i++)
            engine->failures[worker_number(ROLE_GEND, sender.rank - sender.rank % degree + i)] = 0;
        return take_work(engine, sender, message, error);
    }
    if (is_attached(engine, sender))
        membership_take_from_replica(engine, sender, message);
    else if (message->type == MESSAGE_PIECE)
        membership_forward_piece(engine, message);
    else if (message->type <= MESSAGE_CLOSED)
        take_control(engine, sender, message);
    else if (message->type == MESSAGE_WRITTEN)
        return take_written(engine, message, error);
    else
        return take_work(engine, sender, message, error);
    return true;
}

// Takes one message. Only a worker of this host's can end the job with one that is unreadable.
static bool receive(struct engine *engine, struct channel *channel, struct error *error) {
    struct remotes *remotes = engine->options.remotes;
    struct process_id peer;
    struct message message = {0};
    enum receipt receipt = channel_receive(channel, &peer, &message, error);
    if (receipt == RECEIVED_NOTHING)
        return true;

    bool ok = true;
    if (channel == &remotes->listener || peer.role == ROLE_REMOTE) {
        const struct remote *remote =
            remotes_receive(remotes, channel, peer, receipt == RECEIVED_MESSAGE ? &message : NULL);
        if (remote && !membership_take_report(engine, remote, &message) &&
            supervisor_knows(&engine->supervisor, remote, message.worker))
            ok = route(engine, message.worker, &message, error);
    } else if (receipt == RECEIVED_ERROR) {
        ok = false;
    } else if (supervisor_knows(&engine->supervisor, NULL, peer)) {
        ok = route(engine, peer, &message, error);
    }
    message_free(&message);
    membership_advance_replicas(engine);
    return ok;
}

static bool receive_local(void *context, struct error *error) {
    struct engine *engine = context;
    return receive(engine, &engine->channel, error);
}

static bool receive_remote(void *context, struct error *error) {
    struct engine *engine = context;
    return receive(engine, &engine->options.remotes->listener, error);
}

// `cause` becomes the job's error if this death is the end of it. A shardd that refuses to load at
// the first start would only refuse again; any other error may just follow from a peer's death.
static bool handle_death(struct engine *engine, const struct worker_process *process,
                         const struct error *cause) {
    struct process_id id = process->id;
    int32_t number = worker_number(id.role, id.rank);
    enum worker_state state = engine->workers.states[number];
    bool expected = state == WORKER_ABSENT;
    bool hopeless =
        WIFEXITED(process->status) && state < WORKER_READY && !engine->options.earlier_starts;
    worker_group_lose(&engine->workers, id);
    router_step(engine, (struct event){.kind = EVENT_REAPED, .role = id.role, .rank = id.rank});
    if (!expected) {
        bool lost = engine->machine.lost;
        if (lost || ++engine->failures[number] > engine->options.config->cluster.restarts) {
            engine->health = lost && !hopeless ? ENGINE_RESTARTABLE : ENGINE_FAILED;
            return false;
        }
        journal_warning(engine->options.journal, "%s; starting it again", cause->message);
    }
    journal_event(engine->options.journal, "restart", supervisor_describe(&engine->supervisor, id));
    return true;
}

static bool check_workers(struct engine *engine, struct error *error) {
    struct supervisor *supervisor = &engine->supervisor;
    if (!supervisor_check(supervisor, error)) {
        engine->health = ENGINE_FAILED;
        return false;
    }
    membership_check(engine);
    for (struct worker_process *process; (process = supervisor_reap(supervisor, error));) {
        json_t *details = supervisor_describe(supervisor, process->id);
        json_object_set_new(details, "cause", json_string(error->message));
        journal_event(engine->options.journal, "death", details);
        if (is_attached(engine, process->id))
            membership_handle_death(engine, process, error);
        else if (!handle_death(engine, process, error))
            return false;
    }
    return true;
}

static bool supervise(void *context, struct error *error) {
    struct engine *engine = context;
    bool due = clock_now() - engine->supervisor.checked >= EVENT_LOOP_TICK_SECONDS;
    if (due && !check_workers(engine, error))
        return false;
    membership_advance_replicas(engine);
    return !engine->assembled || worker_group_advance(&engine->workers, error);
}

void router_register(struct engine *engine) {
    struct event_loop *loop = engine->options.loop;
    struct channel *listener = &engine->options.remotes->listener;
    event_loop_add_hook(loop, (struct event_handler){supervise, engine});
    event_loop_add_channel(loop, &engine->channel, (struct event_handler){receive_local, engine});
    if (listener->socket)
        event_loop_add_channel(loop, listener, (struct event_handler){receive_remote, engine});
}
