// Pieces of weights, and their digests.
#include "shardd/replica.h"

#include <xxhash.h>

static char *address_of(const struct worker *worker, struct piece piece) {
    return regions_at(&worker->regions, job_whole_unit(&worker->job, piece.store, piece.unit)) +
           piece.offset;
}

// It covers the piece's place and version too.
static uint64_t digest_of(struct piece_label label, const void *data, int64_t bytes) {
    label.digest = 0;
    return XXH3_64bits_withSeed(data, bytes, XXH3_64bits(&label, sizeof label));
}

bool replica_read(struct worker *worker, int64_t version, const struct message *message,
                  struct error *error) {
    struct piece_label label = *message->piece.label;
    if (label.version != version || label.number < 0 || label.number >= pieces_count(&worker->job))
        return worker_refuse(message, "this rank has no such piece", error);
    struct piece piece = pieces_find(&worker->job, label.number);
    char *data = NEW(char, piece.bytes);
    bool ok = worker->backend->download(worker->backend, data, address_of(worker, piece),
                                        piece.bytes, error);
    label.digest = digest_of(label, data, piece.bytes);
    if (ok)
        worker_send(worker, (struct message){.type = MESSAGE_PIECE,
                                             .request = message->request,
                                             .piece = {&label, {data, piece.bytes}}});
    free(data);
    return ok;
}

bool replica_store(struct worker *worker, struct copied *copied, const struct message *message,
                   struct error *error) {
    const struct piece_label *label = message->piece.label;
    const char *data = message->piece.bytes.items;
    pieces_set_version(&worker->job, copied, label->version);
    if (label->number != copied->count || label->number == pieces_count(&worker->job))
        return worker_refuse(message, "it is out of order", error);
    struct piece piece = pieces_find(&worker->job, label->number);
    if (message->piece.bytes.count != piece.bytes ||
        label->digest != digest_of(*label, data, piece.bytes))
        return worker_refuse(message, "it does not match its digest", error);
    worker->backend->copy(worker->backend, LANE_COMPUTE, address_of(worker, piece), data,
                          piece.bytes);
    copied->count++;
    worker_send(worker, (struct message){.type = MESSAGE_STORED});
    return true;
}
