// Addresses within a rank's arrays, and the gathering of units from them.
#include "shardd/holding.h"

bool holdings_open(struct holdings *holdings, struct worker *worker, struct error *error) {
    const struct job *job = &worker->job;
    struct backend *backend = worker->backend;
    holdings->worker = worker;
    for (enum region_id region = LENT_REGIONS; region < REGION_COUNT; region++) {
        int64_t bytes = job->plan.region_bytes[region];
        if (bytes == 0)
            continue;
        char *memory = backend->allocate(backend, bytes, region_place(region), error);
        if (!memory)
            return error_context(error, "the %s region", region_name(region));
        holdings->private_regions[region] = memory;
        worker_progress(worker);
    }
    for (int32_t i = 0; i < job->store_count; i++) {
        const struct store *store = &job->stores[i];
        struct holding *holding = &holdings->stores[i];
        *holding = (struct holding){.worker = worker,
                                    .store = store,
                                    .layout = store_layout(job, store),
                                    .weight_shares = partition_weights(job, store, worker->id.rank),
                                    .state_shares = partition_state(job, store, worker->id.rank),
                                    .weights = regions_at(&worker->regions, store->weights)};
        if (store->trainable) {
            holding->gradients = (float *)regions_at(&worker->regions, store->gradients);
            holding->optimizer = (float *)(holdings->private_regions[store->optimizer.region] +
                                           store->optimizer.offset);
        }
    }
    return true;
}

void holdings_close(struct holdings *holdings) {
    struct backend *backend = holdings->worker->backend;
    for (enum region_id region = LENT_REGIONS; region < REGION_COUNT; region++)
        if (holdings->private_regions[region])
            backend->deallocate(backend, holdings->private_regions[region], region_place(region));
}

bool holding_is_quantized(const struct holding *holding, int32_t unit) {
    return holding->store->quantized && layout_unit_kind(&holding->layout, unit) == UNIT_LAYER;
}

struct unit_range holding_weight_extent(const struct holding *holding, int32_t unit) {
    return partition_extent(&holding->weight_shares, holding->store->weights.sharded, unit);
}

struct unit_range holding_state_extent(const struct holding *holding, int32_t unit) {
    return partition_extent(&holding->state_shares, holding->store->optimizer.sharded, unit);
}

// From a place in a unit to its place in the rank's array.
static int64_t in_array(const struct partition *partition, struct placement placement, int32_t unit,
                        int64_t place) {
    return partition_unit_at(partition, placement.sharded, unit) + place -
           partition_extent(partition, placement.sharded, unit).first;
}

char *holding_weights(const struct holding *holding, int32_t unit, int64_t offset) {
    return holding->weights +
           in_array(&holding->weight_shares, holding->store->weights, unit, offset);
}

void *holding_trained_weights(const struct holding *holding, int32_t unit, int64_t element) {
    return holding_weights(holding, unit, element * dtype_bytes(holding->worker->job.dtype));
}

float *holding_gradients(const struct holding *holding, int32_t unit, int64_t element) {
    return holding->gradients +
           in_array(&holding->state_shares, holding->store->gradients, unit, element);
}

float *holding_state(const struct holding *holding, enum optimizer_array array, int32_t unit,
                     int64_t element) {
    const struct store *store = holding->store;
    enum dtype dtype = holding->worker->job.dtype;
    if (array == ARRAY_MASTER && !optimizer_has(store, dtype, array))
        return holding_trained_weights(holding, unit, element);
    return holding->optimizer +
           optimizer_index(store, dtype, array) *
               partition_held(&holding->state_shares, store->optimizer.sharded) +
           in_array(&holding->state_shares, store->optimizer, unit, element);
}

void holding_exchange(const struct holding *holding, int32_t unit, char *whole) {
    enum { EVENT_SHARE_READY, EVENT_UNIT_WHOLE };
    struct backend *backend = holding->worker->backend;
    int64_t bytes = partition_share(&holding->weight_shares, unit);
    if (bytes == 0)
        return;
    backend->record(backend, LANE_COMPUTE, EVENT_SHARE_READY);
    backend->await(backend, LANE_TRANSFER, EVENT_SHARE_READY);
    backend->all_gather(backend, LANE_TRANSFER, whole, whole + holding->weight_shares.rank * bytes,
                        bytes);
    backend->record(backend, LANE_TRANSFER, EVENT_UNIT_WHOLE);
    backend->await(backend, LANE_COMPUTE, EVENT_UNIT_WHOLE);
}

void holding_gather(const struct holding *holding, int32_t unit, bool average, char *whole) {
    struct backend *backend = holding->worker->backend;
    struct placement placement = average ? holding->store->optimizer : holding->store->weights;
    if (average) {
        struct unit_range extent = holding_state_extent(holding, unit);
        backend->convert(backend, whole + extent.first * dtype_bytes(backend->dtype),
                         backend->dtype, holding_state(holding, ARRAY_AVERAGE, unit, extent.first),
                         DTYPE_FP32, extent.count);
    } else {
        struct unit_range extent = holding_weight_extent(holding, unit);
        backend->copy(backend, LANE_COMPUTE, whole + extent.first,
                      holding_weights(holding, unit, extent.first), extent.count);
    }
    if (placement.sharded)
        holding_exchange(holding, unit, whole);
    worker_progress(holding->worker);
}
