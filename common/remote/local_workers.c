// Starts, reaps and speaks for a remote's workers.
#include "common/remote/local_workers.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "common/base/clock.h"
#include "common/control/spawner.h"

bool local_workers_take(struct local_workers *workers, const struct assignment *assignment,
                        struct error *error) {
    workers->assignment = *assignment;
    TERMINATE(workers->assignment.log_folder);
    if (assignment->first_rank < 0 || assignment->ranks < 1 ||
        assignment->ranks > MAX_RANKS + MAX_REPLICAS - assignment->first_rank)
        return error_set(error, "the leader gave ranks that no job has");
    return true;
}

// Not before there is a worker, which will clear the place away if this process is killed.
static bool open_rendezvous(struct local_workers *workers, struct error *error) {
    int32_t ranks = workers->assignment.first_rank + workers->assignment.ranks;
    workers->items = NEW(struct local_worker, ranks * WORKER_ROLES);
    if (!rendezvous_create(&workers->rendezvous, error))
        return false;
    workers->board = board_create(workers->rendezvous.board, ranks, error);
    return workers->board &&
           channel_listen(&workers->channel, workers->rendezvous.control, NULL, error);
}

static int32_t worker_count(const struct local_workers *workers) {
    return workers->board ? workers->board->worker_count : 0;
}

void local_workers_close(struct local_workers *workers, double seconds) {
    double deadline = clock_now() + seconds;
    for (int32_t i = 0; i < worker_count(workers); i++)
        if (workers->items[i].pid && spawn_await(workers->items[i].pid, deadline))
            workers->items[i].pid = 0;
    for (int32_t i = 0; i < worker_count(workers); i++)
        local_workers_kill(workers, workers->items[i].id);
    deadline = clock_now() + KILL_SECONDS;
    for (int32_t i = 0; i < worker_count(workers); i++)
        if (workers->items[i].pid)
            spawn_reap_killed(workers->items[i].pid, workers->items[i].id, deadline);
    free(workers->items);
    channel_close(&workers->channel);
    board_close(workers->board);
    if (workers->rendezvous.folder[0])
        rendezvous_remove(&workers->rendezvous);
    *workers = (struct local_workers){0};
}

static struct local_worker *find_worker(const struct local_workers *workers, struct process_id id) {
    return worker_is_among(id, worker_count(workers) / WORKER_ROLES)
               ? &workers->items[worker_number(id.role, id.rank)]
               : NULL;
}

bool local_workers_start(struct local_workers *workers, struct process_id id, struct error *error) {
    if (!workers->board && !open_rendezvous(workers, error))
        return false;
    struct local_worker *worker = find_worker(workers, id);
    if (!worker || worker->pid)
        return error_set(error, "the leader asked for a worker that has no place here");
    *worker = (struct local_worker){
        id, spawn_worker(&workers->rendezvous, id, workers->assignment.log_folder, error)};
    return worker->pid != 0;
}

void local_workers_kill(const struct local_workers *workers, struct process_id id) {
    const struct local_worker *worker = find_worker(workers, id);
    if (!worker || !worker->pid || worker->id.incarnation != id.incarnation)
        return;
    // An assignment ends with any shardd, and soon no worker is left to clear up if this is killed.
    if (id.role == ROLE_SHARDD)
        rendezvous_remove(&workers->rendezvous);
    kill(worker->pid, SIGKILL);
}

void local_workers_report(const struct local_workers *workers, struct channel *leader) {
    struct heartbeat *all = NEW(struct heartbeat, worker_count(workers));
    int64_t count = 0;
    for (int32_t i = 0; i < worker_count(workers); i++) {
        const struct board_slot *slot = &workers->board->workers[i].slot;
        if (!workers->items[i].pid)
            continue;
        struct heartbeat *heartbeat = &all[count++];
        heartbeat->id = workers->items[i].id;
        heartbeat->pid = workers->items[i].pid;
        heartbeat->leased = slot->leased;
        heartbeat->beats = slot->beats;
        heartbeat->progress = slot->progress;
        memcpy(heartbeat->activity, slot->activity, NOTE_BYTES);
        memcpy(heartbeat->waiting_for, slot->waiting_for, NOTE_BYTES);
    }
    channel_send(leader, NULL,
                 &(struct message){.type = MESSAGE_HEARTBEATS, .heartbeats = {all, count}});
    free(all);
}

void local_workers_forward(struct local_workers *workers, struct channel *leader) {
    struct process_id sender;
    struct message message;
    while (channel_receive(&workers->channel, &sender, &message, &(struct error){0}) ==
           RECEIVED_MESSAGE) {
        message.worker = sender;
        channel_send(leader, NULL, &message);
        message_free(&message);
    }
    for (int32_t i = workers->assignment.first_rank * WORKER_ROLES; i < worker_count(workers);
         i++) {
        struct local_worker *worker = &workers->items[i];
        int status;
        if (!worker->pid || waitpid(worker->pid, &status, WNOHANG) != worker->pid)
            continue;
        worker->pid = 0;
        struct worker_exit exited = {status, workers->board->workers[i].slot.failure};
        channel_send(
            leader, NULL,
            &(struct message){.type = MESSAGE_EXITED, .worker = worker->id, .exited = &exited});
    }
}
