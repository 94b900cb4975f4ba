// What follows from a job's description.
#include "common/job/job.h"

#include "common/job/partition.h"

const char *region_name(enum region_id region) {
    static const char *const names[REGION_COUNT] = {
        "weights", "host_weights", "gather", "scratch", "gradients", "optimizer", "host_optimizer"};
    return names[region];
}

enum place region_place(enum region_id region) {
    bool on_host = region == REGION_HOST_WEIGHTS || region == REGION_HOST_OPTIMIZER;
    return on_host ? PLACE_HOST : PLACE_DEVICE;
}

const struct lora *store_lora(const struct store *store) {
    return store->lora.rank ? &store->lora : NULL;
}

struct layout store_layout(const struct job *job, const struct store *store) {
    if (store->quantized)
        return layout_of_quantized(&store->shape, job->dtype);
    return layout_of(&store->shape, store_lora(store), job->dtype);
}

struct model job_model(const struct job *job, int32_t model) {
    const struct job_model *view = &job->models[model];
    const struct store *base = &job->stores[view->base];
    struct model described = {
        .shape = base->shape, .dtype = job->dtype, .base = store_layout(job, base)};
    if (view->adapters != NONE) {
        described.shape = job->stores[view->adapters].shape; // which may have another head
        described.adapters = store_layout(job, &job->stores[view->adapters]);
    }
    return described;
}

const struct store *job_trained_store(const struct job *job, int32_t model) {
    const struct job_model *view = &job->models[model];
    const struct store *store = &job->stores[view->adapters == NONE ? view->base : view->adapters];
    return store->trainable ? store : NULL;
}

bool store_is_resident(const struct store *store) {
    return !store->weights.sharded && store->weights.region == REGION_WEIGHTS;
}

static int64_t gathered_bytes(const struct job *job, int32_t store) {
    if (store == NONE || store_is_resident(&job->stores[store]))
        return 0;
    struct partition partition = partition_weights(job, &job->stores[store], 0);
    return partition_held(&partition, false);
}

int64_t job_gather_bytes(const struct job *job) {
    if (job->generator == NONE)
        return 0;
    const struct job_model *generator = &job->models[job->generator];
    return gathered_bytes(job, generator->base) + gathered_bytes(job, generator->adapters);
}

struct placement job_whole_unit(const struct job *job, int32_t store, int32_t unit) {
    struct placement whole = job->stores[store].weights;
    if (!store_is_resident(&job->stores[store])) {
        int32_t base = job->models[job->generator].base;
        whole = (struct placement){.region = REGION_GATHER,
                                   .offset = store == base ? 0 : gathered_bytes(job, base)};
    }
    struct partition partition = partition_weights(job, &job->stores[store], 0);
    whole.offset += partition_unit_at(&partition, false, unit);
    return whole;
}
