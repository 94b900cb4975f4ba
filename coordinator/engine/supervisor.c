// The table of workers: starting, watching and reaping.
#include "coordinator/engine/supervisor.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "common/base/clock.h"
#include "common/control/spawner.h"

void supervisor_init(struct supervisor *supervisor, int32_t first_incarnation) {
    supervisor->processes = NEW(struct worker_process, supervisor->board->worker_count);
    supervisor->checked = clock_now();
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct process_id *id = &supervisor->processes[i].id;
        *id = worker_numbered(i);
        id->incarnation = id->rank < supervisor->board->overview.ranks ? first_incarnation : 0;
    }
}

static bool is_attached(const struct supervisor *supervisor, struct process_id id) {
    return id.rank >= supervisor->board->overview.ranks;
}

static struct board_worker *shown(const struct supervisor *supervisor, struct process_id id) {
    return &supervisor->board->workers[worker_number(id.role, id.rank)];
}

void supervisor_assign(struct supervisor *supervisor, int32_t first_rank, int32_t ranks,
                       struct remote *remote) {
    const char *host = remote->info.host;
    for (int32_t i = first_rank * WORKER_ROLES; i < (first_rank + ranks) * WORKER_ROLES; i++) {
        supervisor->processes[i].remote = remote;
        snprintf(supervisor->board->workers[i].process.host, HOST_BYTES, "%s",
                 strcmp(host, host_name().text) == 0 ? "" : host);
    }
}

void supervisor_lose(struct supervisor *supervisor, const struct remote *remote) {
    const struct remote_info *who = &remote->info;
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct worker_process *process = &supervisor->processes[i];
        if (process->remote != remote)
            continue;
        process->remote = NULL;
        if (!process->running || process->ended)
            continue;
        process->ended = true;
        process->status = SIGKILL;
        if (who->node == NONE)
            snprintf(process->kill_reason, sizeof process->kill_reason,
                     "was lost with its gend --attach on %s, which %s", who->host, remote->loss);
        else
            snprintf(process->kill_reason, sizeof process->kill_reason,
                     "was lost with node %d on %s, which %s", who->node, who->host, remote->loss);
    }
}

bool supervisor_vacate(struct supervisor *supervisor, int32_t rank) {
    int32_t first = worker_number(ROLE_SHARDD, rank);
    for (int32_t i = first; i < first + WORKER_ROLES; i++)
        if (supervisor->processes[i].running)
            return false;
    for (int32_t i = first; i < first + WORKER_ROLES; i++) {
        supervisor->processes[i] = (struct worker_process){.id = worker_numbered(i)};
        supervisor->board->workers[i] = (struct board_worker){0};
    }
    return true;
}

bool supervisor_start(struct supervisor *supervisor, struct worker_process *process,
                      struct error *error) {
    *process = (struct worker_process){.id = process->id, .remote = process->remote};
    if (process->remote)
        supervisor_send(supervisor, process, &(struct message){.type = MESSAGE_START});
    else
        process->pid =
            spawn_worker(supervisor->rendezvous, process->id, supervisor->log_folder, error);
    shown(supervisor, process->id)->process.pid = process->pid;
    shown(supervisor, process->id)->process.restarts = process->id.incarnation;
    return process->running = process->remote || process->pid;
}

void supervisor_send(const struct supervisor *supervisor, const struct worker_process *process,
                     const struct message *message) {
    struct message addressed = *message;
    addressed.worker = process->id;
    if (process->remote)
        remote_send(process->remote, &addressed);
    else
        channel_send(supervisor->channel, &process->id, message);
}

void supervisor_kill(struct worker_process *process, const char *kill_reason) {
    if (!process->running || process->ended || process->kill_reason[0])
        return;
    snprintf(process->kill_reason, sizeof process->kill_reason, "%s", kill_reason);
    if (process->remote)
        remote_send(process->remote,
                    &(struct message){.type = MESSAGE_KILL, .worker = process->id});
    else
        kill(process->pid, SIGKILL);
}

static struct worker_process *find(const struct supervisor *supervisor, const struct remote *remote,
                                   struct process_id id) {
    if (!worker_is_among(id, supervisor->board->worker_count / WORKER_ROLES))
        return NULL;
    struct worker_process *process = &supervisor->processes[worker_number(id.role, id.rank)];
    bool alive = process->running && !process->ended;
    return alive && process->remote == remote && process->id.incarnation == id.incarnation ? process
                                                                                           : NULL;
}

bool supervisor_knows(const struct supervisor *supervisor, const struct remote *remote,
                      struct process_id sender) {
    const struct worker_process *process = find(supervisor, remote, sender);
    return process && !process->kill_reason[0];
}

// An attached gend is shown as the process that its user started, and can stop.
void supervisor_take_heartbeat(struct supervisor *supervisor, const struct remote *remote,
                               const struct heartbeat *heartbeat) {
    if (!find(supervisor, remote, heartbeat->id))
        return;
    struct board_worker *worker = shown(supervisor, heartbeat->id);
    bool attachment = is_attached(supervisor, heartbeat->id) && heartbeat->id.role == ROLE_GEND;
    worker->process.pid = attachment ? remote->info.pid : heartbeat->pid;
    worker->slot.leased = heartbeat->leased;
    worker->slot.beats = heartbeat->beats;
    worker->slot.progress = heartbeat->progress;
    memcpy(worker->slot.activity, heartbeat->activity, NOTE_BYTES);
    memcpy(worker->slot.waiting_for, heartbeat->waiting_for, NOTE_BYTES);
}

void supervisor_take_exit(struct supervisor *supervisor, const struct remote *remote,
                          struct process_id id, const struct worker_exit *exited) {
    struct worker_process *process = find(supervisor, remote, id);
    if (!process)
        return;
    struct error *failure = &shown(supervisor, id)->slot.failure;
    *failure = exited->failure;
    TERMINATE(failure->message);
    TERMINATE(failure->hint);
    process->ended = true;
    process->status = exited->status;
}

static bool is_busy(const struct supervisor *supervisor, int32_t number) {
    return supervisor->processes[number].running &&
           supervisor->board->workers[number].slot.activity[0];
}

static void kill_stalled(struct supervisor *supervisor) {
    struct buffer names = {0};
    int32_t count = 0;
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct process_id id = supervisor->processes[i].id;
        if (is_busy(supervisor, i))
            buffer_printf(&names, "%s%s", count++ ? ", " : "", process_name(id.role, id.rank).text);
    }
    char *reason = text_format("was still waiting after the job had stalled for %g seconds%s%s",
                               2 * supervisor->timeout_seconds,
                               count > 1 ? "; the fault may be with any of " : "",
                               count > 1 ? names.data : "");
    for (int32_t i = 0; i < supervisor->board->worker_count; i++)
        if (is_busy(supervisor, i))
            supervisor_kill(&supervisor->processes[i], reason);
    free(reason);
    buffer_free(&names);
}

static bool check_dying(const struct supervisor *supervisor, struct worker_process *process,
                        struct error *error) {
    struct process_id id = process->id;
    if (process->dying_seconds <= supervisor->timeout_seconds || process->ended)
        return true;
    if (is_attached(supervisor, id)) { // the job does not wait for a replica
        process->ended = true;
        return true;
    }
    error_set(error, "%s %s, and has not ended %g seconds after SIGKILL",
              process_name(id.role, id.rank).text, process->kill_reason,
              supervisor->timeout_seconds);
    return error_hint(error,
                      "process %d is stuck in a driver or a file system: see dmesg on its "
                      "host, whose GPU may need a reset; the same command then resumes",
                      shown(supervisor, id)->process.pid);
}

bool supervisor_check(struct supervisor *supervisor, struct error *error) {
    // Time in which the coordinator itself was stopped or busy counts against no one.
    double now = clock_now(), elapsed = fmin(now - supervisor->checked, 0.5);
    supervisor->checked = now;
    bool busy = false, progressed = false;

    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct worker_process *process = &supervisor->processes[i];
        const struct board_slot *slot = &supervisor->board->workers[i].slot;
        uint64_t beats = slot->beats, progress = slot->progress;
        if (!process->running)
            continue;
        process->silent_seconds = beats == process->beats ? process->silent_seconds + elapsed : 0;
        process->dying_seconds += process->kill_reason[0] ? elapsed : 0;
        progressed |= progress != process->progress;
        busy |= is_busy(supervisor, i);
        process->beats = beats;
        process->progress = progress;
        if (!check_dying(supervisor, process, error))
            return false;
        if (process->silent_seconds > supervisor->timeout_seconds) {
            char reason[sizeof process->kill_reason];
            snprintf(reason, sizeof reason, "was silent for %g seconds (cluster.timeout_seconds)",
                     supervisor->timeout_seconds);
            supervisor_kill(process, reason);
        }
    }

    supervisor->stalled_seconds = busy && !progressed ? supervisor->stalled_seconds + elapsed : 0;
    if (supervisor->stalled_seconds > 2 * supervisor->timeout_seconds) {
        kill_stalled(supervisor);
        supervisor->stalled_seconds = 0;
    }
    return true;
}

static void explain(const struct supervisor *supervisor, const struct worker_process *process,
                    struct error *cause) {
    struct process_id id = process->id;
    struct process_name name = process_name(id.role, id.rank);
    const struct error *failure = &shown(supervisor, id)->slot.failure;
    int status = process->status;
    if (process->kill_reason[0]) {
        error_set(cause, "%s %s", name.text, process->kill_reason);
    } else if (WIFSIGNALED(status)) {
        error_set(cause, "%s died of signal %d (%s)", name.text, WTERMSIG(status),
                  strsignal(WTERMSIG(status)));
    } else if (failure->message[0]) {
        *cause = *failure;
        error_context(cause, "%s", name.text);
    } else {
        error_set(cause, "%s exited with status %d", name.text, WEXITSTATUS(status));
    }
    if (!cause->hint[0] && !is_attached(supervisor, id)) {
        char *log = spawn_log_path(supervisor->log_folder, id);
        error_hint(cause, "its log is %s", log);
        free(log);
    }
}

struct worker_process *supervisor_reap(struct supervisor *supervisor, struct error *cause) {
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct worker_process *process = &supervisor->processes[i];
        if (process->pid)
            process->ended = waitpid(process->pid, &process->status, WNOHANG) == process->pid;
        if (!process->running || !process->ended)
            continue;
        explain(supervisor, process, cause);
        process->running = false;
        supervisor->board->workers[i].process.pid = process->pid = 0;
        process->id.incarnation++;
        return process;
    }
    return NULL;
}

json_t *supervisor_describe(const struct supervisor *supervisor, struct process_id id) {
    const struct board_process *process = &shown(supervisor, id)->process;
    return json_pack("{ss si sb ss*}", "process", process_name(id.role, id.rank).text, "restarts",
                     process->restarts, "attached", is_attached(supervisor, id), "host",
                     process->host[0] ? process->host : NULL);
}

void supervisor_close(struct supervisor *supervisor, double seconds) {
    int32_t count = supervisor->processes ? supervisor->board->worker_count : 0;
    double deadline = clock_now() + seconds;
    for (int32_t i = 0; i < count; i++) {
        struct worker_process *process = &supervisor->processes[i];
        if (process->pid && spawn_await(process->pid, deadline))
            process->pid = 0;
    }
    for (int32_t i = 0; i < count; i++)
        if (supervisor->processes[i].pid)
            supervisor_kill(&supervisor->processes[i], "was stopped with the job");

    deadline = clock_now() + KILL_SECONDS;
    for (int32_t i = 0; i < count; i++) {
        const struct worker_process *process = &supervisor->processes[i];
        bool named = process->dying_seconds > supervisor->timeout_seconds; // by supervisor_check
        if (process->pid && !named)
            spawn_reap_killed(process->pid, process->id, deadline);
    }
    free(supervisor->processes);
    supervisor->processes = NULL;
}
