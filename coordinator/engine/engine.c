// Turns messages and deaths into events, and the state machine's commands into messages.
#include "coordinator/engine/engine.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/control/fault.h"
#include "common/job/partition.h"
#include "coordinator/engine/signals.h"

static const double CHECK_SECONDS = 0.05, GOODBYE_SECONDS = 10;

static void show_states(struct engine *engine) {
    const struct job *job = engine->options.job;
    for (int32_t model = 0; model < job->model_count; model++) {
        struct board_model *shown = &engine->board->overview.models[model];
        enum model_state state = machine_state(&engine->machine, model);
        shown->version = engine->machine.turn.versions[model];
        snprintf(shown->state, sizeof shown->state, "%s", model_state_name(state));
        if (state != engine->shown[model])
            journal_event(engine->options.journal, "state",
                          json_pack("{ss ss sI}", "model", shown->name, "state", shown->state,
                                    "version", (json_int_t)shown->version));
        engine->shown[model] = state;
    }
}

// Each message of a turn is a fault point of the worker that gets or sends it.
static void pass_point(const struct engine *engine, enum role role, int32_t rank,
                       const struct message *message) {
    fault_point(engine->supervisor.children[worker_number(role, rank)].pid, "turn-%llu.%s",
                (unsigned long long)message->request, message_name(message->type));
}

static void step_machine(struct engine *engine, struct event event) {
    static const enum message_type types[] = {[COMMAND_OPEN] = MESSAGE_OPEN,
                                              [COMMAND_GRANT] = MESSAGE_GRANT,
                                              [COMMAND_RECALL] = MESSAGE_RECALL,
                                              [COMMAND_CLOSE] = MESSAGE_CLOSE};
    struct machine *machine = &engine->machine;
    struct commands commands;
    machine_step(machine, event, &commands);
    show_states(engine);
    engine->closing.commit = machine->commit;
    for (int32_t i = 0; i < commands.count; i++) {
        struct command command = commands.items[i];
        struct message message = {.type = types[command.kind], .request = machine->ticket};
        if (command.kind == COMMAND_CLOSE)
            message.parts[0] = ONE(&engine->closing);
        else if (command.kind != COMMAND_RECALL)
            message.parts[0] = ONE(&machine->turn);
        crew_send(&engine->crew, command.role, command.rank, &message);
        pass_point(engine, command.role, command.rank, &message);
    }
}

static json_t *describe(const struct engine *engine, struct process_id id) {
    return json_pack("{ss si}", "process", process_name(id.role, id.rank).text, "restarts",
                     engine->board->workers[worker_number(id.role, id.rank)].process.restarts);
}

// Returns whether the message is work, for the caller.
static bool route(struct engine *engine, struct process_id sender, const struct message *message) {
    struct event event = {.role = sender.role, .rank = sender.rank, .ticket = message->request};
    switch (message->type) {
    case MESSAGE_HELLO:
    case MESSAGE_READY:
    case MESSAGE_JOINED:
        if (!crew_receive(&engine->crew, sender, message))
            return false;
        journal_event(engine->options.journal, "join", describe(engine, sender));
        event.kind = EVENT_JOINED;
        break;
    case MESSAGE_OPENED:
        event.kind = EVENT_OPENED;
        break;
    case MESSAGE_RETURNED:
        event.kind = EVENT_RETURNED;
        break;
    case MESSAGE_CLOSED:
        event.kind = EVENT_CLOSED;
        break;
    default:
        return true;
    }
    pass_point(engine, sender.role, sender.rank, message);
    step_machine(engine, event);
    return false;
}

// `cause` becomes the job's error if this death is the end of it. A shardd that refuses to load at
// the first start would only refuse again; any other error may just follow from a peer's death.
static bool mourn(struct engine *engine, const struct child *child, const struct error *cause) {
    struct process_id id = child->id;
    enum standing standing = engine->crew.standings[worker_number(id.role, id.rank)];
    bool expected = standing == STANDING_ABSENT;
    bool hopeless = child->gave_up && standing < STANDING_READY && !engine->options.earlier_starts;
    json_t *details = describe(engine, id);
    json_object_set_new(details, "cause", json_string(cause->message));
    journal_event(engine->options.journal, "death", details);
    crew_lose(&engine->crew, id);
    step_machine(engine, (struct event){.kind = EVENT_REAPED, .role = id.role, .rank = id.rank});
    if (!expected &&
        (engine->machine.lost || ++engine->failures[id.role] > engine->options.restarts)) {
        engine->broken = true;
        engine->restartable = engine->machine.lost && !hopeless;
        return false;
    }
    if (!expected)
        journal_warning(engine->options.journal, "%s; starting it again", cause->message);
    journal_event(engine->options.journal, "restart", describe(engine, id));
    return true;
}

static bool watch_workers(struct engine *engine, struct error *error) {
    if (clock_now() - engine->supervisor.checked < CHECK_SECONDS)
        return true;
    supervisor_check(&engine->supervisor);
    for (struct child *child; (child = supervisor_reap(&engine->supervisor, error));)
        if (!mourn(engine, child, error))
            return false;
    return true;
}

static bool take_written(struct engine *engine, const struct arrival *arrival,
                         struct error *error) {
    const struct message *message = &arrival->message;
    if (!arrival->came || message->type != MESSAGE_WRITTEN ||
        message->request != engine->shardd_request)
        return true;
    engine->awaited_shardds--;
    if (message->parts[0].count == 0)
        return true;
    *error = *(const struct error *)message->parts[0].items;
    engine->broken = true;
    return false;
}

bool engine_poll(struct engine *engine, int descriptor, struct arrival *arrival,
                 struct error *error) {
    *arrival = (struct arrival){0};
    if (signals_stop() && !engine->steadfast)
        return error_set(error, "stopped by signal %d", signals_stop());
    if (!watch_workers(engine, error) || !crew_advance(&engine->crew, error))
        return false;
    channel_wait(&engine->channel, &descriptor, 1, CHECK_SECONDS);
    enum receipt receipt =
        channel_receive(&engine->channel, &arrival->sender, &arrival->message, error);
    arrival->came = receipt == RECEIVED_MESSAGE && crew_knows(&engine->crew, arrival->sender) &&
                    route(engine, arrival->sender, &arrival->message);
    bool ok = receipt != RECEIVED_ERROR && take_written(engine, arrival, error) &&
              engine->options.attend(engine->options.context, error);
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

static bool wait_for_stage(struct engine *engine, enum stage stage, struct error *error) {
    while (engine->machine.stage != stage)
        if (!poll_idly(engine, error))
            return false;
    return true;
}

static bool wait_for_role(struct engine *engine, enum role role, struct error *error) {
    while (!crew_is_whole(&engine->crew, role))
        if (!poll_idly(engine, error))
            return false;
    return true;
}

bool engine_open(struct engine *engine, enum purpose purpose, model_set models,
                 struct error *error) {
    INVARIANT(engine->machine.stage == STAGE_IDLE);
    if (purpose == PURPOSE_TRAIN && !wait_for_role(engine, ROLE_TRAIND, error))
        return false;
    step_machine(engine, (struct event){.kind = EVENT_OPEN, .purpose = purpose, .models = models});
    return wait_for_stage(engine, STAGE_LENT, error);
}

bool engine_close(struct engine *engine, const struct closing *closing, struct error *error) {
    INVARIANT(engine->machine.stage == STAGE_LENT);
    if (!engine->machine.spoilt)
        engine->failures[machine_borrower(engine->machine.turn.purpose)] = 0;
    engine->closing = closing ? *closing : (struct closing){0};
    engine->steadfast |= engine->closing.commit != 0;
    step_machine(engine, (struct event){.kind = EVENT_CLOSE, .models = engine->closing.commit});
    if (!wait_for_stage(engine, STAGE_IDLE, error))
        return false;
    if (closing && closing->commit)
        fault_point(getpid(), "version-%lld.applied", (long long)engine->machine.turn.versions[0]);
    return true;
}

void engine_ask_shardds(struct engine *engine, struct message request) {
    INVARIANT(engine->awaited_shardds == 0);
    engine->awaited_shardds = engine->options.job->ranks;
    request.request = ++engine->shardd_request;
    for (int32_t rank = 0; rank < engine->awaited_shardds; rank++)
        crew_send(&engine->crew, ROLE_SHARDD, rank, &request);
}

bool engine_await_shardds(struct engine *engine, struct error *error) {
    for (uint64_t request = engine->shardd_request;
         engine->awaited_shardds && engine->shardd_request == request;)
        if (!poll_idly(engine, error))
            return false;
    return true;
}

int32_t engine_holder(const struct engine *engine, int32_t rank) {
    enum role role = machine_borrower(engine->machine.turn.purpose);
    if (!engine->machine.ranks[rank].leased)
        return NONE;
    return engine->supervisor.children[worker_number(role, rank)].id.incarnation;
}

static void show_job(struct board_overview *overview, const struct job *job) {
    overview->pid = getpid();
    overview->ranks = job->ranks;
    overview->devices = job->devices;
    overview->device = job->device;
    overview->model_count = job->model_count;
    memcpy(overview->region_bytes, job->plan.region_bytes, sizeof overview->region_bytes);
    for (int32_t i = 0; i < job->model_count; i++) {
        struct board_model *shown = &overview->models[i];
        int32_t stores[] = {job->models[i].base, job->models[i].adapters};
        memcpy(shown->name, job->models[i].name, sizeof shown->name);
        for (int part = 0; part < 2 && stores[part] != NONE; part++) {
            const struct store *store = &job->stores[stores[part]];
            struct partition partition = partition_of(store, job->ranks, 0);
            int64_t size = dtype_bytes(job->dtype);
            shown->bytes += partition_held(&partition, store->weights.sharded) * size;
            shown->gathered_bytes += partition_held(&partition, false) * size;
            shown->on_host = region_place(store->weights.region) == PLACE_HOST;
        }
    }
}

bool engine_create(struct engine *engine, const struct engine_options *options,
                   struct error *error) {
    const struct job *job = options->job;
    *engine =
        (struct engine){.options = *options, .log_folder = path_join(options->output_dir, "logs")};
    if (!folder_make(engine->log_folder, error) || !rendezvous_create(&engine->rendezvous, error))
        return false;
    engine->board = board_create(engine->rendezvous.board, job->ranks, error);
    if (!engine->board || !channel_listen(&engine->channel, engine->rendezvous.control, error))
        return false;
    machine_init(&engine->machine, job->ranks, job->versions);
    show_job(&engine->board->overview, job);
    show_states(engine);
    supervisor_init(&engine->supervisor, &engine->rendezvous, engine->board, engine->log_folder,
                    options->timeout_seconds, options->earlier_starts);
    crew_init(&engine->crew, job, options->needs_traind, &engine->channel, &engine->supervisor);
    return true;
}

bool engine_start(struct engine *engine, struct error *error) {
    for (enum role role = ROLE_SHARDD; role < ROLE_COUNT; role++)
        if (!wait_for_role(engine, role, error))
            return false;
    return true;
}

void engine_stop(struct engine *engine, bool healthy) {
    for (int32_t i = 0; healthy && i < engine->board->worker_count; i++) {
        struct child *child = &engine->supervisor.children[i];
        if (engine->crew.standings[i] == STANDING_SERVING)
            channel_send(&engine->channel, &child->id, &(struct message){.type = MESSAGE_STOP});
        else
            supervisor_kill(child, "was still starting when the job ended");
    }
    supervisor_close(&engine->supervisor,
                     healthy ? fmin(GOODBYE_SECONDS, engine->options.timeout_seconds) : 0);
    crew_free(&engine->crew);
    channel_close(&engine->channel);
    board_close(engine->board);
    if (engine->rendezvous.folder[0])
        rendezvous_remove(&engine->rendezvous);
    free(engine->log_folder);
    *engine = (struct engine){0};
}
