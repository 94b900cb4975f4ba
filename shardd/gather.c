// A slice is cut from one whole unit at a time, so no rank ever holds more of the model than that.
#include "shardd/gather.h"

#include "common/model/parallel.h"

static void gather_whole(const struct holdings *holdings, int32_t store) {
    const struct worker *worker = holdings->worker;
    if (store == NONE || store_is_resident(&worker->job.stores[store]))
        return;
    const struct holding *holding = &holdings->stores[store];
    for (int32_t unit = 0; unit < holding->layout.units; unit++)
        holding_gather(holding, unit, false,
                       regions_at(&worker->regions, job_whole_unit(&worker->job, store, unit)));
}

static void gather_slice(const struct holdings *holdings, int32_t store,
                         void (*cut)(const struct slicing *)) {
    if (store == NONE)
        return;
    struct worker *worker = holdings->worker;
    const struct job *job = &worker->job;
    const struct holding *holding = &holdings->stores[store];
    struct model whole = job_model(job, job->generator);
    struct model slice = job_generator(job, worker->id.rank);
    char *staged = worker->regions.mapped[REGION_SCRATCH];
    for (int32_t unit = 0; unit < holding->layout.units; unit++) {
        bool resident = store_is_resident(holding->store);
        if (!resident)
            holding_gather(holding, unit, false, staged);
        cut(&(struct slicing){
            .backend = worker->backend,
            .whole = &whole,
            .slice = &slice,
            .unit = unit,
            .from = resident ? holding_weights(holding, unit, 0) : staged,
            .to = regions_at(&worker->regions, job_generator_unit(job, store, unit))});
        worker_progress(worker);
    }
}

void gather_generator(const struct holdings *holdings) {
    const struct job *job = &holdings->worker->job;
    const struct job_model *generator = &job->models[job->generator];
    if (job_tensor_parallel(job) > 1) {
        gather_slice(holdings, generator->base, parallel_slice_base);
        gather_slice(holdings, generator->adapters, parallel_slice_adapters);
    } else {
        gather_whole(holdings, generator->base);
        gather_whole(holdings, generator->adapters);
    }
}
