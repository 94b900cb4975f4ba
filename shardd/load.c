// Each unit is made whole in the staging workspace, from files or from the seed, and the rank then
// keeps its part. So a model starts the same under every placement and number of ranks.
#include "shardd/load.h"

#include "common/checkpoint/source.h"
#include "common/job/workspace.h"
#include "common/weights/initial.h"
#include "shardd/checkpoint.h"

struct loader {
    const struct holding *holding;
    struct backend *backend;
    struct initial_weights initial; // its dtype is the staged unit's
    char *staged, *host;
    struct source *model, *adapter; // NULL where there are no such files
};

static bool open_files(struct loader *loader, struct error *error) {
    const struct store *store = loader->holding->store;
    bool needs_model = !store->lora.rank || store->shape.head == HEAD_SCALAR;
    if (needs_model && !store->random) {
        loader->model = source_open(store->folder, &store->shape, error);
        if (!loader->model)
            return false;
    }
    struct lora lora;
    if (store->adapter_folder[0])
        loader->adapter = source_open_adapter(store->adapter_folder, &store->shape, &lora, error);
    return !store->adapter_folder[0] || loader->adapter;
}

// Adapters that bring no scalar head of their own start from a copy of their model's.
static bool copy_scalar_head(const struct loader *loader, struct error *error) {
    struct layout base = layout_of_base(loader->initial.shape);
    struct tensor from = base.tensors[TENSOR_OUTPUT];
    struct tensor to = loader->holding->partition.layout.tensors[TENSOR_OUTPUT];
    int64_t size = dtype_bytes(loader->initial.dtype);
    char *unit = memory_new(base.elements[UNIT_HEAD], size);
    bool ok = source_read_unit(loader->model, base.units - 1, loader->initial.dtype, unit, error);
    loader->backend->copy(loader->backend, LANE_COMPUTE, loader->staged + to.offset * size,
                          unit + from.offset * size, from.columns * size);
    free(unit);
    return ok;
}

static bool stage_unit(const struct loader *loader, int32_t unit, struct error *error) {
    struct backend *backend = loader->backend;
    const struct partition *partition = &loader->holding->partition;
    const struct source *reader = loader->initial.lora ? loader->adapter : loader->model;
    int64_t size = dtype_bytes(loader->initial.dtype);
    int64_t bytes = layout_unit_elements(&partition->layout, unit) * size;

    backend->zero(backend, loader->staged + bytes, partition_whole(partition, unit) * size - bytes);
    if (!reader)
        initial_unit(backend, &loader->initial, unit, loader->staged);
    else if (source_read_unit(reader, unit, loader->initial.dtype, loader->host, error))
        backend->copy(backend, LANE_COMPUTE, loader->staged, loader->host, bytes);
    else
        return false;

    if (layout_unit_kind(&partition->layout, unit) != UNIT_HEAD ||
        loader->initial.shape->head != HEAD_SCALAR || source_has_scalar_head(reader))
        return true;
    if (source_has_scalar_head(loader->model))
        return copy_scalar_head(loader, error);
    initial_scalar_head(backend, &loader->initial, loader->staged);
    return true;
}

static void keep_unit(const struct loader *loader, int32_t unit) {
    const struct holding *holding = loader->holding;
    const struct store *store = holding->store;
    struct backend *backend = loader->backend;
    enum dtype dtype = loader->initial.dtype;
    struct extent extent = holding_extent(holding, store->weights, unit);
    backend->convert(backend, holding_weights(holding, unit, extent.first), backend->dtype,
                     loader->staged + extent.first * dtype_bytes(dtype), dtype, extent.count);
    if (!store->trainable)
        return;

    extent = holding_extent(holding, store->optimizer, unit);
    for (enum optimizer_array array = 0; array < OPTIMIZER_ARRAYS; array++) {
        if (!optimizer_has(store, backend->dtype, array))
            continue;
        float *state = holding_state(holding, array, unit, extent.first);
        if (array == ARRAY_FIRST || array == ARRAY_SECOND)
            backend->zero(backend, state, 4 * extent.count);
        else
            backend->copy(backend, LANE_COMPUTE, state, loader->staged + 4 * extent.first,
                          4 * extent.count);
    }
}

static bool load_store(const struct holding *holding, void *staged, struct error *error) {
    struct worker *worker = holding->worker;
    const struct store *store = holding->store;
    const struct layout *layout = &holding->partition.layout;
    enum dtype dtype = store->trainable ? DTYPE_FP32 : worker->job.dtype;
    int64_t largest = larger(layout->elements[UNIT_LAYER],
                             larger(layout->elements[UNIT_EMBEDDING], layout->elements[UNIT_HEAD]));
    struct loader loader = {
        .holding = holding,
        .backend = worker->backend,
        .initial = {&store->shape, store->lora.rank ? &store->lora : NULL, worker->job.seed, dtype},
        .staged = staged,
        .host = memory_new(largest, dtype_bytes(dtype))};
    bool ok = open_files(&loader, error);
    for (int32_t unit = 0; ok && unit < layout->units; unit++) {
        if (layout_unit_elements(layout, unit) == 0)
            continue;
        ok = stage_unit(&loader, unit, error);
        if (ok)
            keep_unit(&loader, unit);
        worker_progress(worker);
    }
    source_close(loader.model);
    source_close(loader.adapter);
    free(loader.host);
    return ok && worker->backend->finish(worker->backend, error);
}

bool load_stores(struct holdings *holdings, struct error *error) {
    const struct worker *worker = holdings->worker;
    struct arena arena = {.start = (uintptr_t)worker->regions.mapped[REGION_GATHER]};
    struct staging_workspace staging = staging_workspace(&arena, &worker->job);
    bool resuming = worker->job.checkpoint[0];
    for (int32_t i = 0; i < worker->job.store_count; i++)
        if (!(resuming && worker->job.stores[i].trainable) &&
            !load_store(&holdings->stores[i], staging.unit, error))
            return false;
    return !resuming || restore_stores(holdings, staging.unit, error);
}
