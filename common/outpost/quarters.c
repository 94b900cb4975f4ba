// Starts, reaps and speaks for an outpost's workers.
#include "common/outpost/quarters.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/control/spawner.h"

bool quarters_take(struct quarters *quarters, const struct posting *posting, struct error *error) {
    quarters->posting = *posting;
    TERMINATE(quarters->posting.log_folder);
    if (posting->first_rank < 0 || posting->ranks < 1 ||
        posting->ranks > MAX_RANKS + MAX_REPLICAS - posting->first_rank)
        return error_set(error, "the leader gave ranks that no job has");
    return true;
}

// Not before there is a worker, which will clear the place away if this process is killed.
static bool furnish(struct quarters *quarters, struct error *error) {
    int32_t ranks = quarters->posting.first_rank + quarters->posting.ranks;
    quarters->lodgers = NEW(struct lodger, ranks * WORKER_ROLES);
    if (!rendezvous_create(&quarters->rendezvous, error))
        return false;
    quarters->board = board_create(quarters->rendezvous.board, ranks, error);
    return quarters->board &&
           channel_listen(&quarters->channel, quarters->rendezvous.control, NULL, error);
}

static int32_t places(const struct quarters *quarters) {
    return quarters->board ? quarters->board->worker_count : 0;
}

void quarters_close(struct quarters *quarters, double seconds) {
    double deadline = clock_now() + seconds;
    for (int32_t place = 0; place < places(quarters); place++) {
        struct lodger *lodger = &quarters->lodgers[place];
        while (lodger->pid && waitpid(lodger->pid, NULL, WNOHANG) == 0) {
            for (int32_t i = 0; clock_now() >= deadline && i < places(quarters); i++)
                quarters_kill(quarters, quarters->lodgers[i].id);
            usleep(1000);
        }
        lodger->pid = 0;
    }
    free(quarters->lodgers);
    channel_close(&quarters->channel);
    board_close(quarters->board);
    if (quarters->rendezvous.folder[0])
        rendezvous_remove(&quarters->rendezvous);
    *quarters = (struct quarters){0};
}

static struct lodger *place_of(const struct quarters *quarters, struct process_id id) {
    return worker_is_among(id, places(quarters) / WORKER_ROLES)
               ? &quarters->lodgers[worker_number(id.role, id.rank)]
               : NULL;
}

bool quarters_start(struct quarters *quarters, struct process_id id, struct error *error) {
    if (!quarters->board && !furnish(quarters, error))
        return false;
    struct lodger *lodger = place_of(quarters, id);
    if (!lodger || lodger->pid)
        return error_set(error, "the leader asked for a worker that has no place here");
    *lodger = (struct lodger){
        id, spawn_worker(&quarters->rendezvous, id, quarters->posting.log_folder, error)};
    return lodger->pid != 0;
}

void quarters_kill(const struct quarters *quarters, struct process_id id) {
    const struct lodger *lodger = place_of(quarters, id);
    if (!lodger || !lodger->pid || lodger->id.incarnation != id.incarnation)
        return;
    // A posting ends with any shardd, and soon no worker is left to clear up if this is killed.
    if (id.role == ROLE_SHARDD)
        rendezvous_remove(&quarters->rendezvous);
    kill(lodger->pid, SIGKILL);
}

void quarters_report(const struct quarters *quarters, struct channel *leader) {
    struct vitals *all = NEW(struct vitals, places(quarters));
    int64_t count = 0;
    for (int32_t i = 0; i < places(quarters); i++) {
        const struct board_slot *slot = &quarters->board->workers[i].slot;
        if (!quarters->lodgers[i].pid)
            continue;
        struct vitals *vitals = &all[count++];
        vitals->id = quarters->lodgers[i].id;
        vitals->pid = quarters->lodgers[i].pid;
        vitals->leased = slot->leased;
        vitals->beats = slot->beats;
        vitals->progress = slot->progress;
        memcpy(vitals->activity, slot->activity, NOTE_BYTES);
        memcpy(vitals->waiting_for, slot->waiting_for, NOTE_BYTES);
    }
    channel_send(leader, NULL, &(struct message){.type = MESSAGE_VITALS, .parts = {{all, count}}});
    free(all);
}

void quarters_forward(struct quarters *quarters, struct channel *leader) {
    struct process_id sender;
    struct message message;
    while (channel_receive(&quarters->channel, &sender, &message, &(struct error){0}) ==
           RECEIVED_MESSAGE) {
        message.worker = sender;
        channel_send(leader, NULL, &message);
        message_free(&message);
    }
    for (int32_t i = quarters->posting.first_rank * WORKER_ROLES; i < places(quarters); i++) {
        struct lodger *lodger = &quarters->lodgers[i];
        int status;
        if (!lodger->pid || waitpid(lodger->pid, &status, WNOHANG) != lodger->pid)
            continue;
        lodger->pid = 0;
        struct ending ending = {status, quarters->board->workers[i].slot.failure};
        channel_send(leader, NULL,
                     &(struct message){
                         .type = MESSAGE_ENDED, .worker = lodger->id, .parts = {ONE(&ending)}});
    }
}
