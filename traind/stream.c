// Streams units through slots.
#include "traind/stream.h"

// A stream's events.
enum {
    EVENT_COMPUTED,
    EVENT_TRANSFERRED,
    EVENT_FETCHED,                              // one for each slot
    EVENT_REDUCED = EVENT_FETCHED + SLOT_COUNT, // likewise
    STREAM_EVENTS = EVENT_REDUCED + SLOT_COUNT
};
_Static_assert(2 * STREAM_EVENTS <= BACKEND_EVENTS, "a pass has two streams");

static void record(const struct stream *stream, enum lane lane, int event) {
    stream->backend->record(stream->backend, lane, stream->first_event + event);
}

static void await(const struct stream *stream, enum lane lane, int event) {
    stream->backend->await(stream->backend, lane, stream->first_event + event);
}

static void transfer_after_compute(const struct stream *stream) {
    record(stream, LANE_COMPUTE, EVENT_COMPUTED);
    await(stream, LANE_TRANSFER, EVENT_COMPUTED);
}

void stream_open(struct stream *stream, const struct worker *worker, int32_t store, int number,
                 const struct slots *slots, const struct pass_request *request) {
    *stream = (struct stream){.backend = worker->backend, .first_event = number * STREAM_EVENTS};
    if (store == NONE)
        return;
    stream->store = &worker->job.stores[store];
    stream->weight_shares = partition_weights(&worker->job, stream->store, worker->id.rank);
    stream->weights = regions_at(&worker->regions, stream->store->weights);
    stream->slots = *slots;
    stream->last = request->last;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        stream->fetched[slot] = NONE;
        stream->reducing[slot] = NONE;
    }
    if (!request->backward || !stream->store->trainable)
        return;
    stream->gradient_shares = partition_state(&worker->job, stream->store, worker->id.rank);
    stream->gradients = (float *)regions_at(&worker->regions, stream->store->gradients);
    if (request->first)
        stream->backend->zero(
            stream->backend, stream->gradients,
            4 * partition_held(&stream->gradient_shares, stream->store->gradients.sharded));
}

// All that was queued so far comes first, because the slot's last unit may be in use by it.
static void fetch(struct stream *stream, int32_t unit) {
    const struct partition *partition = &stream->weight_shares;
    struct backend *backend = stream->backend;
    int slot = slot_of_unit(partition, unit);
    if (stream->fetched[slot] == unit)
        return;
    bool sharded = stream->store->weights.sharded;
    int64_t share_bytes = partition_share(partition, unit);
    const char *held = stream->weights + partition_unit_at(partition, sharded, unit);
    char *whole = stream->slots.weights[slot];

    transfer_after_compute(stream);
    if (!sharded) {
        backend->copy(backend, LANE_TRANSFER, whole, held, share_bytes * partition->ranks);
    } else if (share_bytes) {
        char *own = whole + partition->rank * share_bytes;
        backend->copy(backend, LANE_TRANSFER, own, held, share_bytes);
        backend->all_gather(backend, LANE_TRANSFER, whole, own, share_bytes);
    }
    record(stream, LANE_TRANSFER, EVENT_FETCHED + slot);
    stream->fetched[slot] = unit;
}

const void *stream_weights(struct stream *stream, int32_t unit, int32_t next) {
    if (!stream->store)
        return NULL;
    if (store_is_resident(stream->store))
        return stream->weights + partition_unit_at(&stream->weight_shares, false, unit);
    int slot = slot_of_unit(&stream->weight_shares, unit);
    fetch(stream, unit);
    if (next != NONE)
        fetch(stream, next);
    await(stream, LANE_COMPUTE, EVENT_FETCHED + slot);
    return stream->slots.weights[slot];
}

// Adds the share that a slot's reduction left to the gradient that the rank holds.
static void add_reduced_share(struct stream *stream, int slot) {
    const struct partition *partition = &stream->gradient_shares;
    int32_t unit = stream->reducing[slot];
    if (unit == NONE)
        return;
    int64_t share = partition_share(partition, unit);
    await(stream, LANE_COMPUTE, EVENT_REDUCED + slot);
    stream->backend->blend(stream->backend,
                           stream->gradients + partition_unit_at(partition, true, unit), 1,
                           stream->slots.gradients[slot] + partition->rank * share, 1, share);
    stream->reducing[slot] = NONE;
}

float *stream_begin_gradient(struct stream *stream, int32_t unit) {
    if (!stream->gradients || partition_share(&stream->gradient_shares, unit) == 0)
        return NULL;
    if (!stream->store->gradients.sharded)
        return stream->gradients + partition_unit_at(&stream->gradient_shares, false, unit);
    int slot = slot_of_unit(&stream->gradient_shares, unit);
    add_reduced_share(stream, slot);
    stream->backend->zero(stream->backend, stream->slots.gradients[slot],
                          4 * partition_whole(&stream->gradient_shares, unit));
    return stream->slots.gradients[slot];
}

void stream_end_gradient(struct stream *stream, int32_t unit) {
    const struct partition *partition = &stream->gradient_shares;
    struct backend *backend = stream->backend;
    int64_t share = stream->gradients ? partition_share(partition, unit) : 0;
    if (share == 0 || partition->ranks == 1)
        return;
    if (stream->store->gradients.sharded) {
        int slot = slot_of_unit(partition, unit);
        transfer_after_compute(stream);
        backend->reduce_scatter(backend, stream->slots.gradients[slot], share);
        record(stream, LANE_TRANSFER, EVENT_REDUCED + slot);
        stream->reducing[slot] = unit;
    } else if (stream->last) {
        float *whole = stream->gradients + partition_unit_at(partition, false, unit);
        transfer_after_compute(stream);
        backend->reduce_scatter(backend, whole, share);
        if (!stream->store->optimizer.sharded)
            backend->all_gather(backend, LANE_TRANSFER, whole, whole + partition->rank * share,
                                4 * share);
    }
}

void stream_close(struct stream *stream, double *sum_of_squares) {
    const struct partition *partition = &stream->gradient_shares;
    if (!stream->gradients)
        return;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        add_reduced_share(stream, slot);
    if (!stream->last)
        return;
    record(stream, LANE_TRANSFER, EVENT_TRANSFERRED);
    await(stream, LANE_COMPUTE, EVENT_TRANSFERRED);
    bool sharded = stream->store->gradients.sharded;
    for (int32_t unit = 0; unit < partition->units; unit++)
        stream->backend->sum_squares(stream->backend, sum_of_squares,
                                     stream->gradients +
                                         partition_share_at(partition, sharded, unit),
                                     partition_share(partition, unit));
}
