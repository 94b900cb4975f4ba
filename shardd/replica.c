// Pieces of weights, and their digests. On one host the bytes go through a *ring*: a small file,
// which both sides find in the page cache, with a slot for each piece that is on its way.
#include "shardd/replica.h"

#include <fcntl.h>
#include <unistd.h>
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

// Moves a piece to or from its slot. Fails if the message names no ring.
static bool use_ring(const struct piece_body *body, enum access access, char *data, int64_t bytes) {
    if (!body->ring.count)
        return false;
    char *path = text_format("%.*s", (int)body->ring.count, body->ring.items);
    int flags = access == ACCESS_WRITE ? O_WRONLY | O_CREAT : O_RDONLY;
    int ring = open(path, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
    free(path);
    if (ring < 0)
        return false;
    int64_t offset = body->label->slot * PIECE_BYTES;
    bool ok = (access == ACCESS_WRITE ? pwrite(ring, data, bytes, offset)
                                      : pread(ring, data, bytes, offset)) == bytes;
    close(ring);
    return ok;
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
    struct piece_body body = message->piece;
    body.label = &label;
    if (!use_ring(&body, ACCESS_WRITE, data, piece.bytes))
        body = (struct piece_body){&label, .bytes = {data, piece.bytes}};
    if (ok)
        worker_send(worker, (struct message){
                                .type = MESSAGE_PIECE, .request = message->request, .piece = body});
    free(data);
    return ok;
}

bool replica_store(struct worker *worker, struct copied *copied, const struct message *message,
                   struct error *error) {
    const struct piece_label *label = message->piece.label;
    pieces_set_version(&worker->job, copied, label->version);
    if (label->number != copied->count || label->number == pieces_count(&worker->job))
        return worker_refuse(message, "it is out of order", error);
    struct piece piece = pieces_find(&worker->job, label->number);
    bool in_message = message->piece.bytes.count == piece.bytes;
    char *read = in_message ? NULL : NEW(char, piece.bytes);
    const char *data = in_message ? message->piece.bytes.items : read;
    bool sound = (in_message || use_ring(&message->piece, ACCESS_READ, read, piece.bytes)) &&
                 label->digest == digest_of(*label, data, piece.bytes);
    if (sound)
        worker->backend->copy(worker->backend, LANE_COMPUTE, address_of(worker, piece), data,
                              piece.bytes);
    free(read);
    if (!sound)
        return worker_refuse(message, "it does not match its digest", error);
    copied->count++;
    worker_send(worker, (struct message){.type = MESSAGE_STORED});
    return true;
}
