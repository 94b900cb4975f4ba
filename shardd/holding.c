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
                                    .partition = partition_of(store, job->ranks, worker->id.rank),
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

struct extent holding_extent(const struct holding *holding, struct placement placement,
                             int32_t unit) {
    const struct partition *partition = &holding->partition;
    int64_t share = partition_share(partition, unit);
    return placement.sharded ? (struct extent){partition->rank * share, share}
                             : (struct extent){0, partition->ranks * share};
}

static int64_t offset_of(const struct holding *holding, struct placement placement, int32_t unit,
                         int64_t element) {
    return partition_unit_at(&holding->partition, placement.sharded, unit) + element -
           holding_extent(holding, placement, unit).first;
}

char *holding_weights(const struct holding *holding, int32_t unit, int64_t element) {
    return holding->weights + offset_of(holding, holding->store->weights, unit, element) *
                                  dtype_bytes(holding->worker->job.dtype);
}

float *holding_gradients(const struct holding *holding, int32_t unit, int64_t element) {
    return holding->gradients + offset_of(holding, holding->store->gradients, unit, element);
}

float *holding_state(const struct holding *holding, enum optimizer_array array, int32_t unit,
                     int64_t element) {
    const struct store *store = holding->store;
    enum dtype dtype = holding->worker->job.dtype;
    if (array == ARRAY_MASTER && !optimizer_has(store, dtype, array))
        return (float *)holding_weights(holding, unit, element);
    return holding->optimizer +
           optimizer_index(store, dtype, array) *
               partition_held(&holding->partition, store->optimizer.sharded) +
           offset_of(holding, store->optimizer, unit, element);
}

void holding_exchange(const struct holding *holding, int32_t unit, char *whole) {
    enum { EVENT_SHARE_READY, EVENT_UNIT_WHOLE };
    struct backend *backend = holding->worker->backend;
    int64_t bytes = partition_share(&holding->partition, unit) * dtype_bytes(backend->dtype);
    if (bytes == 0)
        return;
    backend->record(backend, LANE_COMPUTE, EVENT_SHARE_READY);
    backend->await(backend, LANE_TRANSFER, EVENT_SHARE_READY);
    backend->all_gather(backend, whole, whole + holding->partition.rank * bytes, bytes);
    backend->record(backend, LANE_TRANSFER, EVENT_UNIT_WHOLE);
    backend->await(backend, LANE_COMPUTE, EVENT_UNIT_WHOLE);
}

void holding_gather(const struct holding *holding, int32_t unit, bool average, char *whole) {
    struct backend *backend = holding->worker->backend;
    struct placement placement = average ? holding->store->optimizer : holding->store->weights;
    struct extent extent = holding_extent(holding, placement, unit);
    int64_t size = dtype_bytes(backend->dtype);
    char *own = whole + extent.first * size;
    if (average)
        backend->convert(backend, own, backend->dtype,
                         holding_state(holding, ARRAY_AVERAGE, unit, extent.first), DTYPE_FP32,
                         extent.count);
    else
        backend->copy(backend, LANE_COMPUTE, own, holding_weights(holding, unit, extent.first),
                      extent.count * size);
    if (placement.sharded)
        holding_exchange(holding, unit, whole);
    worker_progress(holding->worker);
}
