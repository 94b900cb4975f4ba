// What follows from a job's description.
#include "common/job/job.h"

#include "common/job/partition.h"
#include "common/model/parallel.h"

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

static struct layout layout_in_shape(const struct job *job, const struct store *store,
                                     const struct model_shape *shape) {
    if (store->quantized)
        return layout_of_quantized(shape, job->dtype);
    return layout_of(shape, store_lora(store), job->dtype);
}

struct layout store_layout(const struct job *job, const struct store *store) {
    return layout_in_shape(job, store, &store->shape);
}

struct model job_model(const struct job *job, int32_t model) {
    const struct job_model *view = &job->models[model];
    const struct store *base = &job->stores[view->base];
    struct model described = {.shape = base->shape,
                              .dtype = job->dtype,
                              .base = store_layout(job, base),
                              .place = {0, 1}};
    if (view->adapters != NONE) {
        described.shape = job->stores[view->adapters].shape; // which may have another head
        described.adapters = store_layout(job, &job->stores[view->adapters]);
    }
    return described;
}

struct model job_generator(const struct job *job, int32_t rank) {
    const struct job_model *view = &job->models[job->generator];
    struct model model = job_model(job, job->generator);
    int32_t degree = job_tensor_parallel(job);
    if (degree == 1)
        return model;
    model.place = (struct parallel_place){rank % degree, degree};
    model.shape = parallel_slice_shape(&model.shape, degree);
    model.base = layout_in_shape(job, &job->stores[view->base], &model.shape);
    if (view->adapters != NONE)
        model.adapters = layout_in_shape(job, &job->stores[view->adapters], &model.shape);
    return model;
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
    if (job_tensor_parallel(job) == 1)
        return gathered_bytes(job, generator->base) + gathered_bytes(job, generator->adapters);
    struct model slice = job_generator(job, 0);
    return layout_bytes(&slice.base) + layout_bytes(&slice.adapters);
}

struct placement job_generator_unit(const struct job *job, int32_t store, int32_t unit) {
    if (job_tensor_parallel(job) == 1)
        return job_whole_unit(job, store, unit);
    struct model slice = job_generator(job, 0);
    bool is_base = store == job->models[job->generator].base;
    struct placement placement = {.region = REGION_GATHER,
                                  .offset = is_base ? 0 : layout_bytes(&slice.base)};
    for (int32_t earlier = 0; earlier < unit; earlier++)
        placement.offset += layout_unit(is_base ? &slice.base : &slice.adapters, earlier)->bytes;
    return placement;
}

// All stores have the same placement of their weights.
bool job_holds_whole_generator(const struct job *job) {
    return job_tensor_parallel(job) == 1 ||
           store_is_resident(&job->stores[job->models[job->generator].base]);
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
