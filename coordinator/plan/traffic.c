// Counts the collectives that traind/stream.c and shardd make.
#include "coordinator/plan/traffic.h"

#include "common/base/number.h"
#include "common/job/partition.h"

struct sizes {
    int64_t all, layers; // elements that the other ranks hold: of a store, and of its layers
};

static struct sizes others_shares(const struct job *job, int32_t store) {
    if (store == NONE)
        return (struct sizes){0};
    struct partition partition = partition_of(&job->stores[store], job->ranks, 0);
    int64_t others = job->ranks - 1, layers = partition.layout.units - 2;
    // The last two layers are still in their slots when the backward pass begins.
    return (struct sizes){others * partition_held(&partition, true),
                          others * partition_share(&partition, 1) * larger(layers - 2, 0)};
}

static void add_model(struct traffic *traffic, const struct job *job, const struct demand *demand,
                      int32_t model) {
    const struct job_model *view = &job->models[model];
    const struct store *trained = job_trained_store(job, model);
    int64_t size = dtype_bytes(job->dtype);
    int64_t passes =
        demand->passes ? divide_up(demand->update_tokens, job->plan.micro_batch_tokens) : 0;
    // The generator gave its log-probs as it sampled; under RL every other model scores each
    // sample.
    bool scores = model != job->generator && (!trained || job->generator != NONE);
    int64_t forward = scores ? demand->minibatches * passes : 0;
    int64_t backward = trained ? demand->updates * passes : 0;

    if (job->stores[view->base].weights.sharded) {
        struct sizes base = others_shares(job, view->base),
                     adapters = others_shares(job, view->adapters);
        int64_t whole = (base.all + adapters.all) * size;
        traffic->generation += model == job->generator ? whole : 0;
        traffic->passes +=
            (forward + backward) * whole + backward * (base.layers + adapters.layers) * size;
    }
    if (!trained)
        return;
    int64_t elements = others_shares(job, (int32_t)(trained - job->stores)).all;
    int64_t sums = trained->gradients.sharded ? backward : demand->updates;
    traffic->gradients += sums * elements * 4 * (trained->optimizer.sharded ? 1 : 2);
    if (trained->optimizer.sharded && !trained->weights.sharded)
        traffic->updates += demand->updates * elements * size;
}

struct traffic traffic_of_step(const struct job *job, const struct demand *demand) {
    struct traffic traffic = {0};
    for (int32_t model = 0; model < job->model_count; model++)
        add_model(&traffic, job, demand, model);
    return traffic;
}

static int64_t bytes_of(const struct job *job, const struct store *store) {
    struct layout layout = store_layout(store);
    return layout_elements(&layout) * dtype_bytes(job->dtype);
}

int64_t traffic_of_attachment(const struct job *job, bool first) {
    const struct job_model *view = &job->models[job->generator];
    const struct store *trained = job_trained_store(job, job->generator);
    if (!first)
        return trained ? bytes_of(job, trained) : 0;
    return bytes_of(job, &job->stores[view->base]) +
           (view->adapters == NONE ? 0 : bytes_of(job, &job->stores[view->adapters]));
}
