// Each unit is made whole in the staging workspace, from files or from the seed, and the rank then
// keeps its part. So a model starts the same under every placement and number of ranks.
#include "shardd/load.h"

#include <string.h>

#include "common/checkpoint/weight_source.h"
#include "common/job/workspace.h"
#include "common/weights/initial.h"
#include "shardd/checkpoint.h"
#include "shardd/quantize.h"

struct loader {
    const struct holding *holding;
    struct backend *backend;
    struct layout layout; // of the staged units
    struct initial_weights initial;
    char *staged, *quantized, *host;
    struct weight_source *model, *adapter; // NULL where there are no such files
};

// The adapter_folder of a model's own store is that of an adapter which replaces some of its
// tensors.
static const char *replacing_folder(const struct job *job, const struct store *store) {
    for (const struct job_model *model = job->models; model < job->models + job->model_count;
         model++)
        if (model->adapters == store - job->stores)
            return job->stores[model->base].adapter_folder;
    return store->adapter_folder;
}

static bool open_files(struct loader *loader, struct error *error) {
    const struct store *store = loader->holding->store;
    bool needs_model = !store->lora.rank || store->shape.head == HEAD_SCALAR;
    if (needs_model && !store->random) {
        loader->model = weight_source_open(store->folder,
                                           replacing_folder(&loader->holding->worker->job, store),
                                           &store->shape, error);
        if (!loader->model)
            return false;
    }
    if (!store->lora.rank || !store->adapter_folder[0])
        return true;
    struct lora lora;
    loader->adapter =
        weight_source_open_adapter(store->adapter_folder, &store->shape, &lora, error);
    return loader->adapter != NULL;
}

// Adapters that bring no scalar head of their own start from a copy of their model's.
static bool copy_scalar_head(const struct loader *loader, struct error *error) {
    struct tensor to = loader->layout.head.tensors[TENSOR_OUTPUT];
    struct layout base = layout_of_base(loader->initial.shape, to.format);
    struct tensor from = tensor_rows(base.head.tensors[TENSOR_OUTPUT], (struct row_range){0, 1});
    char *unit = NEW(char, base.head.bytes);
    bool ok = weight_source_read_unit(loader->model, &base, base.units - 1, unit, error);
    loader->backend->copy(loader->backend, LANE_COMPUTE, loader->staged + to.offset,
                          unit + from.offset, tensor_bytes(from));
    free(unit);
    return ok;
}

// Trained weights and those that are yet to be quantised are staged in fp32.
static struct layout staged_layout(const struct holding *holding) {
    const struct store *store = holding->store;
    struct layout wide = layout_of(&store->shape, store_lora(store), DTYPE_FP32);
    struct layout layout = store->trainable ? wide : holding->layout;
    if (store->quantized)
        memcpy(layout.types, wide.types, sizeof layout.types);
    return layout;
}

static bool stage_unit(const struct loader *loader, int32_t unit, struct error *error) {
    struct backend *backend = loader->backend;
    const struct holding *holding = loader->holding;
    const struct weight_source *reader = loader->initial.lora ? loader->adapter : loader->model;
    int64_t bytes = layout_unit(&loader->layout, unit)->bytes;
    int64_t padded_bytes = holding->store->trainable
                               ? 4 * partition_whole(&holding->state_shares, unit)
                               : partition_whole(&holding->weight_shares, unit);

    backend->zero(backend, loader->staged + bytes, larger(padded_bytes - bytes, 0));
    if (!reader)
        initial_unit(backend, &loader->initial, unit, loader->staged);
    else if (weight_source_read_unit(reader, &loader->layout, unit, loader->host, error))
        backend->copy(backend, LANE_COMPUTE, loader->staged, loader->host, bytes);
    else
        return false;

    if (layout_unit_kind(&loader->layout, unit) != UNIT_HEAD ||
        loader->initial.shape->head != HEAD_SCALAR || weight_source_has_scalar_head(reader))
        return true;
    if (weight_source_has_scalar_head(loader->model))
        return copy_scalar_head(loader, error);
    initial_scalar_head(backend, &loader->initial, loader->staged);
    return true;
}

static void keep_frozen_unit(const struct loader *loader, int32_t unit) {
    const struct holding *holding = loader->holding;
    struct backend *backend = loader->backend;
    char *whole = loader->staged;
    if (holding_is_quantized(holding, unit)) {
        whole = loader->quantized;
        backend->zero(backend, whole, partition_whole(&holding->weight_shares, unit));
        unit_quantize(backend, (struct laid_unit){layout_unit(&holding->layout, unit), whole},
                      (struct laid_unit){layout_unit(&loader->layout, unit), loader->staged});
    }
    struct unit_range extent = holding_weight_extent(holding, unit);
    backend->copy(backend, LANE_COMPUTE, holding_weights(holding, unit, extent.first),
                  whole + extent.first, extent.count);
}

static void keep_trainable_unit(const struct loader *loader, int32_t unit) {
    const struct holding *holding = loader->holding;
    const struct store *store = holding->store;
    struct backend *backend = loader->backend;
    struct unit_range extent =
        partition_extent(&holding->state_shares, store->weights.sharded, unit);
    backend->convert(backend, holding_trained_weights(holding, unit, extent.first), backend->dtype,
                     loader->staged + 4 * extent.first, DTYPE_FP32, extent.count);

    extent = holding_state_extent(holding, unit);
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

static int64_t largest_unit_bytes(const struct layout *layout) {
    int64_t largest = 0;
    for (int32_t unit = 0; unit < layout->units; unit++)
        largest = larger(largest, layout_unit(layout, unit)->bytes);
    return largest;
}

static bool load_store(struct holding *holding, struct staging_workspace staging,
                       struct error *error) {
    struct worker *worker = holding->worker;
    const struct store *store = holding->store;
    struct loader loader = {.holding = holding,
                            .backend = worker->backend,
                            .layout = staged_layout(holding),
                            .staged = staging.unit,
                            .quantized = staging.quantized};
    loader.initial = (struct initial_weights){&store->shape, store_lora(store), &loader.layout,
                                              worker->job.seed};
    loader.host = NEW(char, largest_unit_bytes(&loader.layout));
    bool ok = open_files(&loader, error);
    holding->replaced = weight_source_replaced_modules(loader.model);
    for (int32_t unit = 0; ok && unit < loader.layout.units; unit++) {
        if (layout_unit(&loader.layout, unit)->bytes == 0)
            continue;
        ok = stage_unit(&loader, unit, error);
        if (ok && store->trainable)
            keep_trainable_unit(&loader, unit);
        else if (ok)
            keep_frozen_unit(&loader, unit);
        worker_progress(worker);
    }
    weight_source_close(loader.model);
    weight_source_close(loader.adapter);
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
            !load_store(&holdings->stores[i], staging, error))
            return false;
    return !resuming || restore_stores(holdings, staging.unit, error);
}
