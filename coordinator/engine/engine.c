// The engine's life, and the waits of a cycle.
#include "coordinator/engine/engine.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/control/fault.h"
#include "common/control/status.h"
#include "common/terminal/terminal.h"
#include "coordinator/engine/membership.h"
#include "coordinator/engine/overview.h"
#include "coordinator/engine/router.h"

static const double QUIET_SECONDS = 1; // before a wait for a node is announced
static const double EXIT_SECONDS = 10;

static bool open_rendezvous(struct engine *engine, struct error *error) {
    const struct job *job = engine->options.job;
    if (!folder_make(engine->log_folder, error) || !rendezvous_create(&engine->rendezvous, error))
        return false;
    engine->board = board_create(engine->rendezvous.board,
                                 job->ranks + (job->generator == NONE ? 0 : MAX_REPLICAS), error);
    return engine->board &&
           channel_listen(&engine->channel, engine->rendezvous.control, NULL, error);
}

struct engine *engine_create(const struct engine_options *options, struct error *error) {
    const struct config *config = options->config;
    const struct job *job = options->job;
    struct engine *engine = NEW(struct engine, 1);
    engine->options = *options;
    engine->log_folder = path_join(config->output_dir, "logs");
    engine->failures = NEW(int64_t, job->ranks * WORKER_ROLES);
    if (!open_rendezvous(engine, error)) {
        engine_destroy(engine, false);
        return NULL;
    }
    machine_init(&engine->machine, job->ranks, job_tensor_parallel(job), job->versions);
    overview_show_job(&engine->board->overview, job, task_name(config->task), options->steps);
    engine->supervisor = (struct supervisor){.rendezvous = &engine->rendezvous,
                                             .board = engine->board,
                                             .channel = &engine->channel,
                                             .log_folder = engine->log_folder,
                                             .timeout_seconds = config->cluster.timeout_seconds};
    supervisor_init(&engine->supervisor, options->earlier_starts);
    worker_group_init(&engine->workers, job, 0, options->request->demand.passes,
                      &engine->supervisor);
    router_register(engine);
    return engine;
}

static bool wait_for_nodes(struct engine *engine, struct error *error) {
    double timeout = NODE_TIMEOUTS * engine->supervisor.timeout_seconds, began = clock_now();
    for (int32_t node, named = NONE; (node = membership_missing_node(engine)) != NONE;) {
        if (node != named && clock_now() - began > QUIET_SECONDS) {
            terminal_line("waiting for node %d", node);
            named = node;
        }
        if (clock_now() - began > timeout) {
            error_set(error,
                      "node %d has not come in %g seconds (%d times cluster.timeout_seconds)", node,
                      timeout, NODE_TIMEOUTS);
            return error_hint(error, "run the same command on every node, each with its own "
                                     "cluster.node, and see what that one says");
        }
        if (!event_loop_run_once(engine->options.loop, error))
            return false;
    }
    engine->workers.binding = membership_binding(engine);
    engine->assembled = true;
    // At once, before a node can be lost with no worker to show it.
    return worker_group_advance(&engine->workers, error);
}

static bool wait_for_role(struct engine *engine, enum role role, struct error *error) {
    while (!worker_group_is_whole(&engine->workers, role))
        if (!event_loop_run_once(engine->options.loop, error))
            return false;
    return true;
}

bool engine_start(struct engine *engine, struct error *error) {
    bool ok = wait_for_nodes(engine, error);
    for (enum role role = ROLE_SHARDD; ok && role < ROLE_COUNT; role++)
        ok = wait_for_role(engine, role, error);
    engine->started = ok;
    membership_check(engine);
    return ok;
}

static void ask_workers_to_stop(struct engine *engine) {
    for (int32_t i = 0; i < engine->board->worker_count; i++) {
        struct worker_process *process = &engine->supervisor.processes[i];
        if (process->id.rank < engine->options.job->ranks &&
            engine->workers.states[i] == WORKER_SERVING)
            supervisor_send(&engine->supervisor, process, &(struct message){.type = MESSAGE_STOP});
        else
            supervisor_kill(process, "was not needed to the end");
    }
}

void engine_destroy(struct engine *engine, bool healthy) {
    if (!engine)
        return;
    event_loop_remove(engine->options.loop, engine);
    if (healthy)
        ask_workers_to_stop(engine);
    double seconds = healthy ? fmin(EXIT_SECONDS, engine->supervisor.timeout_seconds) : 0;
    remotes_unassign(engine->options.remotes, seconds);
    supervisor_close(&engine->supervisor, seconds);
    membership_free(engine);
    worker_group_free(&engine->workers);
    channel_close(&engine->channel);
    board_close(engine->board);
    if (engine->rendezvous.folder[0])
        rendezvous_remove(&engine->rendezvous);
    free(engine->failures);
    free(engine->log_folder);
    free(engine);
}

const struct job *engine_job(const struct engine *engine) {
    return engine->options.job;
}

struct event_loop *engine_loop(const struct engine *engine) {
    return engine->options.loop;
}

const int64_t *engine_versions(const struct engine *engine) {
    return engine->machine.cycle.versions;
}

enum engine_health engine_health(const struct engine *engine) {
    return engine->health;
}

void engine_show_phase(struct engine *engine, int64_t step, const char *phase) {
    struct board_overview *overview = &engine->board->overview;
    overview->step = step;
    snprintf(overview->phase, sizeof overview->phase, "%s", phase);
}

bool engine_write_status(const struct engine *engine, bool running, struct error *error) {
    return status_write(engine->options.config->output_dir, engine->board,
                        running ? &engine->rendezvous : NULL, error);
}

static bool wait_for_state(struct engine *engine, enum cycle_state state, struct error *error) {
    while (engine->machine.state != state)
        if (!event_loop_run_once(engine->options.loop, error))
            return false;
    return true;
}

bool engine_open(struct engine *engine, enum purpose purpose, model_set models,
                 struct error *error) {
    INVARIANT(engine->machine.state == CYCLE_IDLE);
    if (purpose == PURPOSE_TRAIN && !wait_for_role(engine, ROLE_TRAIND, error))
        return false;
    engine->uncounted_cycles += engine->fault_points_off;
    router_step(engine, (struct event){.kind = EVENT_OPEN, .purpose = purpose, .models = models});
    return wait_for_state(engine, CYCLE_LENT, error);
}

bool engine_close(struct engine *engine, const struct close_request *request, struct error *error) {
    const struct machine *machine = &engine->machine;
    INVARIANT(machine->state == CYCLE_LENT);
    enum role borrower = machine_borrower(machine->cycle.purpose);
    for (int32_t rank = 0; !machine->aborted && rank < machine->rank_count; rank++)
        engine->failures[worker_number(borrower, rank)] = 0;

    engine->close_request = request ? *request : (struct close_request){0};
    router_step(engine,
                (struct event){.kind = EVENT_CLOSE, .models = engine->close_request.commit});
    if (!wait_for_state(engine, CYCLE_IDLE, error))
        return false;
    if (request && request->commit)
        fault_point(getpid(), "version-%lld.applied", (long long)machine->cycle.versions[0]);
    return true;
}

uint64_t engine_cycle(const struct engine *engine, enum purpose purpose) {
    return machine_lent_cycle(&engine->machine, purpose);
}

bool engine_cycle_is_aborted(const struct engine *engine) {
    return engine->machine.aborted;
}

void engine_set_fault_points(struct engine *engine, bool on) {
    engine->fault_points_off = !on;
}

void engine_send(const struct engine *engine, enum role role, int32_t rank,
                 const struct message *message) {
    const struct job *job = engine->options.job;
    int32_t count = role == ROLE_GEND && rank < job->ranks ? job_tensor_parallel(job) : 1;
    for (int32_t each = rank; each < rank + count; each++)
        supervisor_send(&engine->supervisor, supervisor_process(&engine->supervisor, role, each),
                        message);
}

void engine_subscribe(struct engine *engine, enum message_type type,
                      struct message_handler handler) {
    engine->handlers[type] = handler;
}

struct gend_status engine_gend(const struct engine *engine, int32_t rank) {
    const struct job *job = engine->options.job;
    struct gend_status status = {NONE, true, job->plan.decode_rows};
    bool leased = true;
    if (rank < job->ranks) {
        if (rank % job_tensor_parallel(job))
            return (struct gend_status){.holder = NONE};
        for (int32_t each = rank; each < rank + job_tensor_parallel(job); each++)
            leased &= engine->machine.ranks[each].leased;
    } else {
        const struct replica *replica = engine->replicas[rank - job->ranks];
        if (!replica || !replica->remote)
            return (struct gend_status){.holder = NONE};
        leased = replica_serves(replica);
        status.expected = replica->punctual && replica->kept_pace;
        status.decode_rows = replica->job.plan.decode_rows;
    }
    if (leased && engine_cycle(engine, PURPOSE_GENERATE))
        status.holder = supervisor_process(&engine->supervisor, ROLE_GEND, rank)->id.incarnation;
    return status;
}

void engine_note_pace(struct engine *engine, int32_t rank, bool kept_pace) {
    struct replica *replica = engine->replicas[rank - engine->options.job->ranks];
    if (replica)
        replica->kept_pace = kept_pace;
}

static void send_to_shardds(const struct engine *engine, const struct message *message) {
    for (int32_t rank = 0; rank < engine->options.job->ranks; rank++)
        engine_send(engine, ROLE_SHARDD, rank, message);
}

void engine_write_files(struct engine *engine, struct message request,
                        struct event_handler on_written) {
    INVARIANT(engine->files.awaited == 0);
    request.request = engine->files.number + 1;
    engine->files = (struct file_request){request.request, engine->options.job->ranks, on_written};
    send_to_shardds(engine, &request);
}

bool engine_await_files(struct engine *engine, struct error *error) {
    const struct file_request *files = &engine->files;
    send_to_shardds(engine, &(struct message){.type = MESSAGE_FLUSH});
    for (uint64_t number = files->number; files->awaited && files->number == number;)
        if (!event_loop_run_once(engine->options.loop, error))
            return false;
    return true;
}
