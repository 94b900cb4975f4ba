// Tries placements from the fastest to the most frugal, and takes the first that leaves room for a
// micro-batch large enough to keep the device busy.
#include "coordinator/plan/planner.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/job/partition.h"
#include "common/job/workspace.h"

static const struct tuning {
    // A micro-batch gains little above the first of these, and nothing above the second.
    int64_t busy_tokens, ample_tokens;
    int32_t decode_rows;
    int64_t process_bytes; // each process, outside the regions: context, libraries and workspace
    int64_t group_bytes;   // each member of a group
    int64_t graph_bytes;
} tunings[] = {
    [DEVICE_CPU] = {512, 2048, 64, 48 * MIB, 16 * MIB, 0},
    [DEVICE_CUDA] = {2048, 16384, 512, 720 * MIB, 512 * MIB, 128 * MIB},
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

static void place_stores(struct job *job) {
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

// Scratch makes up whatever the regions that are idle in a phase do not give it.
static void size_scratch(struct job *job, const struct demand *demand) {
    int64_t *bytes = job->plan.region_bytes;
    struct arena staging = {0};
    staging_workspace(&staging, job);
    int64_t scratch = staging.peak_bytes - bytes[REGION_GATHER] - bytes[REGION_GRADIENTS];
    for (int32_t model = 0; demand->passes && model < job->model_count; model++) {
        struct arena training = {0};
        training_workspace(&training, job, model, job_trained_store(job, model) != NULL);
        scratch = larger(scratch, training.peak_bytes - bytes[REGION_GATHER]);
    }
    if (job->generator != NONE) {
        struct arena generation = {0};
        generation_workspace(&generation, job);
        scratch = larger(scratch, generation.peak_bytes - bytes[REGION_GRADIENTS]);
    }
    bytes[REGION_SCRATCH] = round_up(larger(scratch, 1), REGION_ALIGNMENT);
}

// A table of rotations in fp32 for each type of layer, in `gend` and in `traind`.
static int64_t table_bytes(const struct model_shape *shape, int64_t positions) {
    int64_t bytes = 0;
    for (int32_t type = 0; type < shape->type_count; type++)
        bytes += 8 * positions * shape->types[type].attention.head_size;
    return bytes;
}

static int64_t overhead_bytes(const struct job *job, const struct demand *demand) {
    const struct tuning *tuning = &tunings[job->device];
    bool generates = job->generator != NONE;
    int64_t bytes = (1 + demand->passes + generates) * tuning->process_bytes;
    bytes += job->ranks > 1 ? (1 + demand->passes) * tuning->group_bytes : 0;
    bytes += generates ? tuning->graph_bytes : 0;
    for (int32_t model = 0; model < job->model_count; model++)
        bytes += table_bytes(&job->stores[job->models[model].base].shape, demand->max_positions);
    return bytes;
}

static int64_t pages_of_one(const struct demand *demand) {
    return divide_up(demand->prompt_tokens + demand->new_tokens, PAGE_TOKENS);
}

// For every running sequence at its full length. The whole pages of a prompt are shared.
static int64_t pages_of_all(const struct job *job, const struct demand *demand) {
    int64_t rows = job->plan.decode_rows, shared = (demand->prompt_tokens - 1) / PAGE_TOKENS;
    return rows * (pages_of_one(demand) - shared) + divide_up(rows, demand->group) * shared;
}

struct search {
    struct job *job;
    const struct plan_request *request;
};

static bool fits(const struct search *search) {
    size_scratch(search->job, &search->request->demand);
    return plan_device_bytes(search->job) <= search->request->device_bytes &&
           plan_host_bytes(search->job) <= search->request->host_bytes;
}

static void set_tokens(const struct search *search, int64_t tokens) {
    const struct demand *demand = &search->request->demand;
    struct plan *plan = &search->job->plan;
    plan->micro_batch_tokens = tokens;
    plan->logit_rows = smaller(tokens, round_up(divide_up(tokens, 4), 64));
    if (search->request->logit_rows)
        plan->logit_rows = search->request->logit_rows;
    if (search->job->generator == NONE)
        return;
    int64_t most = smaller(demand->sequences, tunings[search->job->device].decode_rows);
    plan->decode_rows = (int32_t)smaller(most, larger(tokens / 4, 1));
    plan->prefill_rows =
        (int32_t)smaller(tokens, (int64_t)plan->decode_rows * demand->prompt_tokens);
}

static void set_pages(const struct search *search, int64_t pages) {
    search->job->plan.cache_pages = (int32_t)pages;
}

// Sets the largest value in [low, high] that fits. `low` does.
static void maximise(const struct search *search, void (*set)(const struct search *, int64_t),
                     int64_t low, int64_t high) {
    while (low < high) {
        int64_t middle = high - (high - low) / 2;
        set(search, middle);
        if (fits(search))
            low = middle;
        else
            high = middle - 1;
    }
    set(search, low);
    INVARIANT(fits(search));
}

// The least that a placement can run with. Generation takes an eighth of the cache that it could
// use, or with `one_sequence` only the room for that.
static void set_least(const struct search *search, int64_t tokens, bool one_sequence) {
    const struct demand *demand = &search->request->demand;
    set_tokens(search, tokens);
    if (search->job->generator == NONE)
        return;
    int64_t wanted = one_sequence ? 0 : pages_of_all(search->job, demand) / 8;
    set_pages(search, larger(pages_of_one(demand), wanted));
}

static bool allows(int32_t choice, int32_t value) {
    return choice == PLAN_FREE || choice == value;
}

enum { PLACEMENTS = 2 * 2 * 4 * 2 };

// Sets up the placement with this number, unless the user has ruled it out. Recomputation costs
// least, then sharding, then each offload. Stage 1 comes first, as it moves no more than stage 0.
static bool choose_placement(const struct search *search, int number) {
    static const int32_t stages[] = {1, 2, 3, 0};
    const struct plan_request *request = search->request;
    struct job *job = search->job;
    struct plan *plan = &job->plan;
    plan->recompute = number % 2;
    plan->stage = job->ranks > 1 ? stages[number / 2 % 4] : number / 2 % 4;
    plan->offload_optimizer = number / 8 % 2;
    plan->offload_parameters = number / 16;
    place_stores(job);
    return allows(request->recompute, plan->recompute) && allows(request->stage, plan->stage) &&
           allows(request->offload_optimizer, plan->offload_optimizer) &&
           allows(request->offload_parameters, plan->offload_parameters);
}

struct token_range {
    int64_t least, busy, most;
};

static struct token_range token_range(const struct search *search) {
    const struct plan_request *request = search->request;
    const struct tuning *tuning = &tunings[search->job->device];
    int64_t least = request->demand.unit_tokens;
    if (request->micro_batch_tokens != PLAN_FREE) {
        least = larger(least, request->micro_batch_tokens);
        return (struct token_range){least, least, least};
    }
    int64_t most = larger(least, smaller(request->demand.update_tokens, tuning->ample_tokens));
    return (struct token_range){least, larger(least, smaller(most, tuning->busy_tokens)), most};
}

// Takes the first placement that fits with that least, and grows it.
static bool find_placement(const struct search *search, int64_t tokens, bool one_sequence) {
    for (int number = 0; number < PLACEMENTS; number++) {
        if (!choose_placement(search, number))
            continue;
        set_least(search, tokens, one_sequence);
        if (!fits(search))
            continue;
        maximise(search, set_tokens, tokens, token_range(search).most);
        if (search->job->generator != NONE)
            maximise(search, set_pages, search->job->plan.cache_pages,
                     pages_of_all(search->job, &search->request->demand));
        return true;
    }
    return false;
}

static bool find_plan(const struct search *search) {
    struct token_range range = token_range(search);
    return find_placement(search, range.busy, false) || find_placement(search, range.least, true);
}

// The figures are rounded so that adding what is missing is enough.
static void add_shortfall(struct buffer *text, const char *kind, int64_t needed_bytes,
                          int64_t there_bytes, const char *key) {
    if (needed_bytes <= there_bytes)
        return;
    double needed = ceil(100 * (double)needed_bytes / GIB) / 100;
    double there = floor(100 * (double)there_bytes / GIB) / 100;
    buffer_printf(text,
                  "%s needs at least %.2f GiB of %s memory and has %.2f GiB%s, so %.2f GiB are "
                  "missing",
                  text->bytes ? "; it also" : "each rank", needed, kind, there, key,
                  needed - there);
}

// Sets up a placement at its very smallest, and gives the bytes that are then missing. One that the
// user has ruled out gives INT64_MAX.
static int64_t try_smallest(const struct search *search, int number) {
    const struct plan_request *request = search->request;
    if (!choose_placement(search, number))
        return INT64_MAX;
    set_least(search, token_range(search).least, true);
    size_scratch(search->job, &request->demand);
    return larger(0, plan_device_bytes(search->job) - request->device_bytes) +
           larger(0, plan_host_bytes(search->job) - request->host_bytes);
}

// Leaves the job with the allowed placement that comes nearest to fitting.
static void find_nearest(const struct search *search) {
    int nearest = 0;
    int64_t least_missing = INT64_MAX;
    for (int number = 0; number < PLACEMENTS; number++) {
        int64_t missing = try_smallest(search, number);
        if (missing < least_missing) {
            least_missing = missing;
            nearest = number;
        }
    }
    try_smallest(search, nearest);
}

static void suggest(const struct search *search, struct error *error) {
    struct plan_request freed = {.demand = search->request->demand,
                                 .stage = PLAN_FREE,
                                 .offload_optimizer = PLAN_FREE,
                                 .offload_parameters = PLAN_FREE,
                                 .recompute = PLAN_FREE,
                                 .micro_batch_tokens = PLAN_FREE,
                                 .device_bytes = search->request->device_bytes,
                                 .host_bytes = search->request->host_bytes};
    struct job *job = memory_copy(search->job, sizeof *job);
    const struct plan *plan = &job->plan;
    const char *others = "training with model.lora, or shorter sequences, needs less";
    bool one_host = job->ranks == job->node_ranks;
    error_hint(error, "no number of %s would help, unless memory_gb can be raised; %s",
               one_host ? "ranks on one such host" : "such nodes", others);
    for (; job->ranks <= MAX_RANKS; job->ranks *= 2) {
        if (one_host && job->ranks > search->job->ranks)
            freed.host_bytes /= 2;
        if (job->device == DEVICE_CPU) // more ranks divide the same host's memory
            freed.device_bytes = smaller(freed.device_bytes, freed.host_bytes);
        job->plan.overhead_bytes = overhead_bytes(job, &freed.demand);
        if (!find_plan(&(struct search){job, &freed}))
            continue;
        error_hint(error,
                   "it would fit on %d rank%s with sharding.stage %d, offload_optimizer %s, "
                   "offload_parameters %s, training.recompute %s and micro_batch_tokens %lld; %s",
                   job->ranks, job->ranks > 1 ? "s" : "", plan->stage,
                   plan->offload_optimizer ? "true" : "false",
                   plan->offload_parameters ? "true" : "false", plan->recompute ? "true" : "false",
                   (long long)plan->micro_batch_tokens, others);
        break;
    }
    free(job);
}

bool plan_job(struct job *job, const struct plan_request *request, struct error *error) {
    struct search search = {job, request};
    job->plan = (struct plan){.max_positions = request->demand.max_positions,
                              .overhead_bytes = overhead_bytes(job, &request->demand)};
    if (find_plan(&search))
        return true;

    find_nearest(&search);
    struct buffer text = {0};
    add_shortfall(&text, "device", plan_device_bytes(job), request->device_bytes, " (memory_gb)");
    add_shortfall(&text, "host", plan_host_bytes(job), request->host_bytes, "");
    error_set(error, "the job does not fit: %s", text.data);
    buffer_free(&text);
    suggest(&search, error);
    return false;
}
