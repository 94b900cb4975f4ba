// shardd: owns one rank's memory, and is the only writer of its weights. It keeps its own account
// of the cycles and versions, and refuses any command that does not follow from it.
#include <string.h>

#include "common/checkpoint/checkpoint.h"
#include "shardd/checkpoint.h"
#include "shardd/export.h"
#include "shardd/gather.h"
#include "shardd/load.h"
#include "shardd/replica.h"
#include "shardd/update.h"

struct shardd {
    struct worker *worker;
    struct holdings holdings;
    int64_t versions[MAX_MODELS];
    bool open; // a cycle is, and the memory may be lent
    uint64_t cycle_id;
    struct cycle cycle;
    struct saver *saver; // NULL unless a checkpoint is being written
    uint64_t save_request;
    struct copied copied; // a replica's
};

static void stop(void *state) {
    struct shardd *shardd = state;
    if (shardd->saver)
        saver_finish(shardd->saver, &(struct error){0});
    holdings_close(&shardd->holdings);
    free(shardd);
}

static void *start(struct worker *worker, struct error *error) {
    struct shardd *shardd = NEW(struct shardd, 1);
    shardd->worker = worker;
    memcpy(shardd->versions, worker->job.versions, sizeof shardd->versions);
    if (holdings_open(&shardd->holdings, worker, error) &&
        (worker->job.replica || load_stores(&shardd->holdings, error)))
        return shardd;
    stop(shardd);
    return NULL;
}

// Replies only once the device has done all that was queued.
static bool reply(struct shardd *shardd, enum message_type type, const struct message *request,
                  struct error *error) {
    struct backend *backend = shardd->worker->backend;
    if (!backend->finish(backend, error))
        return false;
    worker_send(shardd->worker, (struct message){.type = type, .request = request->request});
    return true;
}

// A disk that fails is no reason to start this process again, so it reports that and lives on.
static bool report_files(struct shardd *shardd, uint64_t request, const struct error *failure) {
    worker_send(shardd->worker, (struct message){.type = MESSAGE_WRITTEN,
                                                 .request = request,
                                                 .failures = {failure, failure != NULL}});
    return true;
}

static bool finish_save(void *state, struct error *error) {
    struct shardd *shardd = state;
    if (!shardd->saver)
        return true;
    bool saved = saver_finish(shardd->saver, error) || checkpoint_hint_retry(error);
    shardd->saver = NULL;
    return report_files(shardd, shardd->save_request, saved ? NULL : error);
}

static bool save_has_ended(const void *state) {
    const struct shardd *shardd = state;
    return shardd->saver && saver_is_done(shardd->saver);
}

static bool open_cycle(struct shardd *shardd, const struct message *message, struct error *error) {
    const struct job *job = &shardd->worker->job;
    const struct cycle *cycle = message->cycle;
    if (shardd->open)
        return worker_refuse(message, "a cycle is open already", error);
    if (job->replica && shardd->copied.count < pieces_count(job))
        return worker_refuse(message, "this replica lacks some of the weights", error);
    if (job->replica)
        shardd->versions[job->generator] = shardd->copied.version;
    if (memcmp(cycle->versions, shardd->versions, sizeof shardd->versions) != 0)
        return worker_refuse(message, "this rank holds another version", error);
    shardd->open = true;
    shardd->cycle_id = message->request;
    shardd->cycle = *cycle;
    if (cycle->purpose == PURPOSE_GENERATE)
        gather_generator(&shardd->holdings);
    return reply(shardd, MESSAGE_OPENED, message, error);
}

static bool close_cycle(struct shardd *shardd, const struct message *message, struct error *error) {
    const struct job *job = &shardd->worker->job;
    const struct close_request *request = message->close;
    if (!shardd->open || message->request != shardd->cycle_id)
        return worker_refuse(message, "that cycle is not open", error);
    if (request->commit & ~(shardd->cycle.purpose == PURPOSE_TRAIN ? shardd->cycle.models : 0))
        return worker_refuse(message, "it updates a model that was not trained", error);
    for (int32_t model = 0; model < job->model_count; model++) {
        if (!(request->commit & model_bit(model)))
            continue;
        const struct store *store = job_trained_store(job, model);
        if (!store)
            return worker_refuse(message, "it updates a frozen model", error);
        finish_save(shardd, error);
        update_store(&shardd->holdings.stores[store - job->stores], &request->updates[model]);
        shardd->versions[model]++;
    }
    shardd->open = false;
    return reply(shardd, MESSAGE_CLOSED, message, error);
}

static bool handle(void *state, const struct message *message, struct error *error) {
    struct shardd *shardd = state;
    struct worker *worker = shardd->worker;
    switch (message->type) {
    case MESSAGE_OPEN:
        return open_cycle(shardd, message, error);
    case MESSAGE_CLOSE:
        return close_cycle(shardd, message, error);
    case MESSAGE_EXPORT:
        if (shardd->open)
            return worker_refuse(message, "the memory is lent", error);
        return report_files(shardd, message->request,
                            export_model(&shardd->holdings, message->export, error) ? NULL : error);
    case MESSAGE_SAVE:
        if (shardd->saver)
            return worker_refuse(message, "a checkpoint is being written already", error);
        shardd->saver = saver_start(&shardd->holdings, message->save);
        shardd->save_request = message->request;
        return true;
    case MESSAGE_FLUSH:
        return finish_save(shardd, error);
    case MESSAGE_READ:
        if (!shardd->open || shardd->cycle.purpose != PURPOSE_GENERATE)
            return worker_refuse(message, "the model is not gathered", error);
        return replica_read(worker, shardd->versions[worker->job.generator], message, error);
    case MESSAGE_PIECE:
        if (shardd->open || !worker->job.replica)
            return worker_refuse(message, "these weights may not be written", error);
        return replica_store(worker, &shardd->copied, message, error);
    default:
        return worker_refuse(message, "it is not for a shardd", error);
    }
}

int main(int argc, char **argv) {
    static const struct daemon shardd = {.role = ROLE_SHARDD,
                                         .summary = "Holds one rank's weights for a Baton job.",
                                         .start = start,
                                         .handle = handle,
                                         .has_work = save_has_ended,
                                         .work = finish_save,
                                         .stop = stop};
    return worker_main(&shardd, argc, argv);
}
