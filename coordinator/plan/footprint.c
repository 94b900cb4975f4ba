// Places the stores in the regions, and sizes the regions.
#include "coordinator/plan/footprint.h"

#include "common/job/partition.h"
#include "common/job/workspace.h"

static const struct overhead {
    int64_t process_bytes; // each process: context, libraries and their workspace
    int64_t group_bytes;   // each member of a group
    int64_t graph_bytes;
} overheads[] = {
    [DEVICE_CPU] = {48 * MIB, 16 * MIB, 0},
    [DEVICE_CUDA] = {720 * MIB, 512 * MIB, 128 * MIB},
};

int64_t plan_host_bytes(const struct job *job) {
    int64_t bytes = 0;
    for (enum region_id region = 0; job->device != DEVICE_CPU && region < REGION_COUNT; region++)
        bytes += region_place(region) == PLACE_HOST ? job->plan.region_bytes[region] : 0;
    return bytes;
}

int64_t plan_device_bytes(const struct job *job) {
    int64_t bytes = job->plan.overhead_bytes;
    for (enum region_id region = 0; region < REGION_COUNT; region++)
        bytes += job->plan.region_bytes[region];
    return bytes - plan_host_bytes(job);
}

static struct placement place(struct job *job, bool sharded, enum region_id region, int64_t bytes) {
    struct placement placement = {sharded && job->ranks > 1, region,
                                  job->plan.region_bytes[region]};
    job->plan.region_bytes[region] += round_up(bytes, ARENA_ALIGNMENT);
    return placement;
}

static void place_weights(struct job *job, struct store *store) {
    bool sharded = job->plan.stage >= 3;
    enum region_id region = job->plan.offload_parameters ? REGION_HOST_WEIGHTS : REGION_WEIGHTS;
    struct partition partition = partition_weights(job, store, 0);
    store->weights = place(job, sharded, region, partition_held(&partition, sharded));
}

static void place_state(struct job *job, struct store *store) {
    struct partition partition = partition_state(job, store, 0);
    bool sharded = job->plan.stage >= 2;
    store->gradients =
        place(job, sharded, REGION_GRADIENTS, 4 * partition_held(&partition, sharded));

    sharded = job->plan.stage >= 1;
    enum region_id region = job->plan.offload_optimizer ? REGION_HOST_OPTIMIZER : REGION_OPTIMIZER;
    int64_t arrays = optimizer_index(store, job->dtype, OPTIMIZER_ARRAYS);
    store->optimizer =
        place(job, sharded, region, 4 * arrays * partition_held(&partition, sharded));
}

void footprint_place_stores(struct job *job) {
    struct plan *plan = &job->plan;
    for (enum region_id region = 0; region < REGION_COUNT; region++)
        plan->region_bytes[region] = 0;
    for (struct store *store = job->stores; store < job->stores + job->store_count; store++) {
        place_weights(job, store);
        if (store->trainable)
            place_state(job, store);
    }
    plan->region_bytes[REGION_GATHER] = job_gather_bytes(job);
    for (enum region_id region = 0; region < REGION_COUNT; region++)
        plan->region_bytes[region] = round_up(plan->region_bytes[region], REGION_ALIGNMENT);
}

void footprint_size_scratch(struct job *job, const struct demand *demand) {
    int64_t *bytes = job->plan.region_bytes;
    struct arena staging = {0};
    staging_workspace(&staging, job);
    int64_t scratch = staging.peak_bytes - bytes[REGION_GATHER] - bytes[REGION_GRADIENTS];
    for (int32_t model = 0; demand->passes && model < job->model_count; model++) {
        for (int backward = 0; backward <= (job_trained_store(job, model) != NULL); backward++) {
            struct arena training = {0};
            training_workspace(&training, job, model, backward);
            scratch = larger(scratch, training.peak_bytes - bytes[REGION_GATHER]);
        }
    }
    if (job->generator != NONE) {
        struct arena generation = {0};
        generation_workspace(&generation, job);
        scratch = larger(scratch, generation.peak_bytes - bytes[REGION_GRADIENTS]);
        scratch = larger(scratch, slicing_workspace_bytes(job) - bytes[REGION_GRADIENTS]);
    }
    bytes[REGION_SCRATCH] = round_up(larger(scratch, 1), REGION_ALIGNMENT);
}

struct cache_room footprint_cache_room(const struct job *job, int64_t device_bytes) {
    const int64_t *bytes = job->plan.region_bytes;
    int64_t scratch = device_bytes - (plan_device_bytes(job) - bytes[REGION_SCRATCH]);
    scratch -= scratch % REGION_ALIGNMENT;
    struct arena generation = {0};
    struct generation_workspace workspace = generation_workspace(&generation, job);
    int64_t cache_bytes = job->plan.state_slots * workspace.slot_bytes +
                          round_up(job->plan.cache_pages * workspace.page_bytes, ARENA_ALIGNMENT);
    int64_t buffer_bytes = generation.peak_bytes - cache_bytes;
    return (struct cache_room){scratch + bytes[REGION_GRADIENTS] - buffer_bytes,
                               workspace.page_bytes, workspace.slot_bytes};
}

// A table of rotations in fp32 for each type of layer, in `gend` and in `traind`.
static int64_t table_bytes(const struct model_shape *shape, int64_t positions) {
    int64_t bytes = 0;
    for (int32_t type = 0; type < shape->type_count; type++)
        bytes += 8 * positions * shape->types[type].attention.head_size;
    return bytes;
}

int64_t footprint_graph_bytes(const struct job *job) {
    return job->generator == NONE ? 0 : overheads[job->device].graph_bytes;
}

int64_t footprint_overhead_bytes(const struct job *job, const struct demand *demand) {
    const struct overhead *overhead = &overheads[job->device];
    bool generates = job->generator != NONE;
    int64_t bytes = (1 + demand->passes + generates) * overhead->process_bytes;
    bytes += job->ranks > 1 ? (1 + demand->passes) * overhead->group_bytes : 0;
    bytes += job_tensor_parallel(job) > 1 ? overhead->group_bytes : 0;
    bytes += footprint_graph_bytes(job);
    for (int32_t model = 0; model < job->model_count; model++)
        bytes += table_bytes(&job->stores[job->models[model].base].shape, job->plan.max_positions);
    return bytes;
}
