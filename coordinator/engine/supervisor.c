// The table of workers: starting, watching and reaping.
#include "coordinator/engine/supervisor.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/control/spawner.h"

void supervisor_init(struct supervisor *supervisor, int32_t first_incarnation) {
    supervisor->children = NEW(struct child, supervisor->board->worker_count);
    supervisor->checked = clock_now();
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct process_id *id = &supervisor->children[i].id;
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
                       struct outpost *outpost) {
    const char *host = outpost->introduction.host;
    for (int32_t i = first_rank * WORKER_ROLES; i < (first_rank + ranks) * WORKER_ROLES; i++) {
        supervisor->children[i].outpost = outpost;
        snprintf(supervisor->board->workers[i].process.host, HOST_BYTES, "%s",
                 strcmp(host, host_name().text) == 0 ? "" : host);
    }
}

void supervisor_lose(struct supervisor *supervisor, const struct outpost *outpost) {
    const struct introduction *who = &outpost->introduction;
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct child *child = &supervisor->children[i];
        if (child->outpost != outpost)
            continue;
        child->outpost = NULL;
        if (!child->running || child->ended)
            continue;
        child->ended = true;
        child->status = SIGKILL;
        if (who->node == NONE)
            snprintf(child->verdict, sizeof child->verdict,
                     "was lost with its gend --attach on %s, which %s", who->host, outpost->loss);
        else
            snprintf(child->verdict, sizeof child->verdict, "was lost with node %d on %s, which %s",
                     who->node, who->host, outpost->loss);
    }
}

bool supervisor_vacate(struct supervisor *supervisor, int32_t rank) {
    int32_t first = worker_number(ROLE_SHARDD, rank);
    for (int32_t i = first; i < first + WORKER_ROLES; i++)
        if (supervisor->children[i].running)
            return false;
    for (int32_t i = first; i < first + WORKER_ROLES; i++) {
        supervisor->children[i] = (struct child){.id = worker_numbered(i)};
        supervisor->board->workers[i] = (struct board_worker){0};
    }
    return true;
}

bool supervisor_start(struct supervisor *supervisor, struct child *child, struct error *error) {
    *child = (struct child){.id = child->id, .outpost = child->outpost};
    if (child->outpost)
        supervisor_send(supervisor, child, &(struct message){.type = MESSAGE_START});
    else
        child->pid = spawn_worker(supervisor->rendezvous, child->id, supervisor->log_folder, error);
    shown(supervisor, child->id)->process.pid = child->pid;
    shown(supervisor, child->id)->process.restarts = child->id.incarnation;
    return child->running = child->outpost || child->pid;
}

void supervisor_send(const struct supervisor *supervisor, const struct child *child,
                     const struct message *message) {
    struct message addressed = *message;
    addressed.worker = child->id;
    if (child->outpost)
        outpost_send(child->outpost, &addressed);
    else
        channel_send(supervisor->channel, &child->id, message);
}

void supervisor_kill(struct child *child, const char *verdict) {
    if (!child->running || child->ended || child->verdict[0])
        return;
    snprintf(child->verdict, sizeof child->verdict, "%s", verdict);
    if (child->outpost)
        outpost_send(child->outpost, &(struct message){.type = MESSAGE_KILL, .worker = child->id});
    else
        kill(child->pid, SIGKILL);
}

static struct child *find(const struct supervisor *supervisor, const struct outpost *outpost,
                          struct process_id id) {
    if (!worker_is_among(id, supervisor->board->worker_count / WORKER_ROLES))
        return NULL;
    struct child *child = &supervisor->children[worker_number(id.role, id.rank)];
    bool alive = child->running && !child->ended;
    return alive && child->outpost == outpost && child->id.incarnation == id.incarnation ? child
                                                                                         : NULL;
}

bool supervisor_knows(const struct supervisor *supervisor, const struct outpost *outpost,
                      struct process_id sender) {
    const struct child *child = find(supervisor, outpost, sender);
    return child && !child->verdict[0];
}

// An attached gend is shown as the process that its user started, and can stop.
void supervisor_take_vitals(struct supervisor *supervisor, const struct outpost *outpost,
                            const struct vitals *vitals) {
    if (!find(supervisor, outpost, vitals->id))
        return;
    struct board_worker *worker = shown(supervisor, vitals->id);
    bool attachment = is_attached(supervisor, vitals->id) && vitals->id.role == ROLE_GEND;
    worker->process.pid = attachment ? outpost->introduction.pid : vitals->pid;
    worker->slot.leased = vitals->leased;
    worker->slot.beats = vitals->beats;
    worker->slot.progress = vitals->progress;
    memcpy(worker->slot.activity, vitals->activity, NOTE_BYTES);
    memcpy(worker->slot.waiting_for, vitals->waiting_for, NOTE_BYTES);
}

void supervisor_take_ending(struct supervisor *supervisor, const struct outpost *outpost,
                            struct process_id id, const struct ending *ending) {
    struct child *child = find(supervisor, outpost, id);
    if (!child)
        return;
    struct error *failure = &shown(supervisor, id)->slot.failure;
    *failure = ending->failure;
    TERMINATE(failure->message);
    TERMINATE(failure->hint);
    child->ended = true;
    child->status = ending->status;
}

void supervisor_check(struct supervisor *supervisor) {
    // Time in which the coordinator itself was stopped or busy counts against no one.
    double now = clock_now(), elapsed = fmin(now - supervisor->checked, 0.5);
    supervisor->checked = now;
    supervisor->stalled_seconds += elapsed;
    struct child *busy = NULL;
    char verdict[sizeof busy->verdict];

    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct child *child = &supervisor->children[i];
        const struct board_slot *slot = &supervisor->board->workers[i].slot;
        uint64_t beats = slot->beats, progress = slot->progress;
        if (!child->running)
            continue;
        child->silent_seconds = beats == child->beats ? child->silent_seconds + elapsed : 0;
        if (progress != child->progress)
            supervisor->stalled_seconds = 0;
        child->beats = beats;
        child->progress = progress;
        if (!busy && slot->activity[0])
            busy = child;
        if (child->silent_seconds > supervisor->timeout_seconds) {
            snprintf(verdict, sizeof verdict, "was silent for %g seconds (cluster.timeout_seconds)",
                     supervisor->timeout_seconds);
            supervisor_kill(child, verdict);
        }
    }
    if (busy && supervisor->stalled_seconds <= 2 * supervisor->timeout_seconds)
        return;
    if (busy) {
        snprintf(verdict, sizeof verdict,
                 "was still waiting after the job had stalled for %g seconds",
                 2 * supervisor->timeout_seconds);
        supervisor_kill(busy, verdict);
    }
    supervisor->stalled_seconds = 0;
}

static void explain(const struct supervisor *supervisor, const struct child *child,
                    struct error *cause) {
    struct process_id id = child->id;
    struct process_name name = process_name(id.role, id.rank);
    const struct error *failure = &shown(supervisor, id)->slot.failure;
    int status = child->status;
    if (child->verdict[0]) {
        error_set(cause, "%s %s", name.text, child->verdict);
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

struct child *supervisor_reap(struct supervisor *supervisor, struct error *cause) {
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct child *child = &supervisor->children[i];
        if (child->pid)
            child->ended = waitpid(child->pid, &child->status, WNOHANG) == child->pid;
        if (!child->running || !child->ended)
            continue;
        explain(supervisor, child, cause);
        child->running = false;
        supervisor->board->workers[i].process.pid = child->pid = 0;
        child->id.incarnation++;
        return child;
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
    double deadline = clock_now() + seconds;
    int32_t count = supervisor->children ? supervisor->board->worker_count : 0;
    for (bool running = true; running;) {
        running = false;
        for (int32_t i = 0; i < count; i++) {
            struct child *child = &supervisor->children[i];
            if (child->pid && clock_now() >= deadline)
                supervisor_kill(child, "was stopped with the job");
            if (child->pid && waitpid(child->pid, NULL, WNOHANG) != 0)
                child->pid = 0;
            running |= child->pid != 0;
        }
        if (running)
            usleep(1000);
    }
    free(supervisor->children);
    supervisor->children = NULL;
}
