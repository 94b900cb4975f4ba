// Counts the collectives that traind/stream.c and shardd make.
#include "coordinator/plan/traffic.h"

#include "common/base/number.h"
#include "common/job/partition.h"
#include "common/model/parallel.h"

// Bytes of a store's weights that the other ranks hold.
struct gathered {
    int64_t all;
    int64_t again; // for a backward pass, which finds the last two layers still in their slots
};

static struct gathered others_weights(const struct job *job, int32_t store) {
    if (store == NONE)
        return (struct gathered){0};
    struct partition partition = partition_weights(job, &job->stores[store], 0);
    int64_t others = job->ranks - 1;
    struct gathered gathered = {.all = others * partition_held(&partition, true)};
    for (int32_t unit = 1; unit <= job->stores[store].shape.layers - 2; unit++)
        gathered.again += others * partition_share(&partition, unit);
    return gathered;
}

// The generator gave its log-probs as it sampled; under RL every other model scores each sample.
bool traffic_model_scores(const struct job *job, int32_t model) {
    return model != job->generator && (!job_trained_store(job, model) || job->generator != NONE);
}

static void add_model(struct traffic *traffic, const struct job *job, const struct demand *demand,
                      int32_t model) {
    const struct job_model *view = &job->models[model];
    const struct store *trained = job_trained_store(job, model);
    int64_t passes =
        demand->passes ? divide_up(demand->update_tokens, job->plan.micro_batch_tokens) : 0;
    int64_t forward = traffic_model_scores(job, model) ? demand->minibatches * passes : 0;
    int64_t backward = trained ? demand->updates * passes : 0;

    if (job->stores[view->base].weights.sharded) {
        struct gathered base = others_weights(job, view->base);
        struct gathered adapters = others_weights(job, view->adapters);
        int64_t whole = base.all + adapters.all;
        traffic->generation += model == job->generator ? whole : 0;
        traffic->passes += (forward + backward) * whole + backward * (base.again + adapters.again);
    }
    if (!trained)
        return;
    struct partition state = partition_state(job, trained, 0);
    int64_t elements = (job->ranks - 1) * partition_held(&state, true);
    int64_t sums = trained->gradients.sharded ? backward : demand->updates;
    traffic->gradients += sums * elements * 4 * (trained->optimizer.sharded ? 1 : 2);
    if (trained->optimizer.sharded && !trained->weights.sharded)
        traffic->updates +=
            demand->updates * others_weights(job, (int32_t)(trained - job->stores)).all;
}

struct traffic traffic_of_step(const struct job *job, const struct demand *demand) {
    struct traffic traffic = {0};
    for (int32_t model = 0; model < job->model_count; model++)
        add_model(&traffic, job, demand, model);
    return traffic;
}

int64_t traffic_of_token(const struct job *job, bool drawn) {
    struct model slice = job_generator(job, 0);
    struct joined_bytes joined = parallel_joined_bytes(&slice);
    return (slice.place.degree - 1) * (joined.layers + (drawn ? joined.logits : 0));
}

static int64_t bytes_of(const struct job *job, const struct store *store) {
    struct layout layout = store_layout(job, store);
    return layout_bytes(&layout);
}

int64_t traffic_of_attachment(const struct job *job, bool first) {
    const struct job_model *view = &job->models[job->generator];
    const struct store *trained = job_trained_store(job, job->generator);
    if (!first)
        return trained ? bytes_of(job, trained) : 0;
    return bytes_of(job, &job->stores[view->base]) +
           (view->adapters == NONE ? 0 : bytes_of(job, &job->stores[view->adapters]));
}
