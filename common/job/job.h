// All that a worker knows of its job: the models, and where the plan puts every byte of them.
// The coordinator makes it once; it is plain data, the same on every rank.
#pragma once

#include <limits.h>

#include "common/model/model.h"

enum { MAX_RANKS = 1024, MAX_REPLICAS = 64 };
enum { MAX_MODELS = 8, MAX_STORES = 2 * MAX_MODELS, NAME_BYTES = 64, NONE = -1 };

// A rank's memory. `shardd` creates each region once and frees none while the job runs. The lent
// ones lie side by side in this order, in every process, so that neighbours can serve as one range:
// generation works in SCRATCH + GRADIENTS, and training in GATHER + SCRATCH.
enum region_id {
    REGION_WEIGHTS,
    REGION_HOST_WEIGHTS,
    REGION_GATHER, // the generating model or the rank's slice, unless the rank always holds that
    REGION_SCRATCH,
    REGION_GRADIENTS,
    LENT_REGIONS,
    REGION_OPTIMIZER = LENT_REGIONS,
    REGION_HOST_OPTIMIZER,
    REGION_COUNT
};

const char *region_name(enum region_id region);
enum place region_place(enum region_id region);

// Every ZeRO stage and kind of offload is a choice of these for weights, gradients and optimizer.
struct placement {
    bool sharded; // the rank holds only its share of each unit
    enum region_id region;
    int64_t offset; // in bytes
};

// One set of units that `shardd` keeps: a model's own weights, or the adapters of one.
struct store {
    struct model_shape shape;
    struct lora lora;              // rank 0 for a model's own weights
    char folder[PATH_MAX];         // the model's, for adapters too
    bool random;                   // the folder has no weights
    char adapter_folder[PATH_MAX]; // empty for fresh adapters
    bool quantized; // to NF4; only a model's own weights, and only if they are frozen
    bool trainable;
    bool averaged; // an EMA of it is kept
    struct placement weights, gradients, optimizer;
};

// A model is a view of stores. Frozen ones are shared: under LoRA the reference is the policy's
// base.
struct job_model {
    char name[NAME_BYTES];
    int32_t base, adapters; // stores; `adapters` may be NONE
};

struct plan {
    int32_t stage;
    bool offload_optimizer, offload_parameters, recompute;
    int64_t micro_batch_tokens; // the most rows, and the most outputs, of a pass in `traind`
    int64_t scored_tokens;      // a pass with no backward may have this many, if that is more
    int64_t logit_rows;
    int32_t max_positions;   // of any sequence
    int32_t tensor_parallel; // neighbouring ranks that generate as one; 0 stands for 1
    int32_t prefill_rows, decode_rows, cache_pages;
    int32_t state_slots; // at least `decode_rows` if the generator has recurrent layers; else 0
    int64_t region_bytes[REGION_COUNT];
    int64_t overhead_bytes; // on the device, outside the regions: contexts, libraries, graphs
};

static inline int64_t plan_pass_tokens(const struct plan *plan, bool backward) {
    return backward || plan->scored_tokens < plan->micro_batch_tokens ? plan->micro_batch_tokens
                                                                      : plan->scored_tokens;
}

struct job {
    enum device_kind device;
    char device_name[sizeof((struct device_info *)0)->name];
    enum dtype dtype;
    int32_t ranks;
    int32_t node_ranks; // on each host
    int32_t devices;    // on each host, which its ranks take round-robin
    bool replica;       // this is an attachment's copy of a job's generator, and reads no files
    bool portable;      // see backend_options
    uint64_t seed;

    int32_t model_count, store_count;
    int32_t generator; // the model that generates, or NONE
    struct job_model models[MAX_MODELS];
    struct store stores[MAX_STORES];
    struct plan plan;

    char checkpoint[PATH_MAX];    // that the trained stores start from; empty for none
    int64_t versions[MAX_MODELS]; // at the start
};

// NULL for a model's own weights.
const struct lora *store_lora(const struct store *store);

// Of the store's weights, in the formats that it keeps them in.
struct layout store_layout(const struct job *job, const struct store *store);

// Describes a model, with no back end yet.
struct model job_model(const struct job *job, int32_t model);

// The store that training the model changes, or NULL if the model is frozen.
const struct store *job_trained_store(const struct job *job, int32_t model);

// Whether a rank can compute on the store's weights where they lie.
bool store_is_resident(const struct store *store);

static inline int32_t job_tensor_parallel(const struct job *job) {
    return ways_of(job->plan.tensor_parallel);
}

// What a rank's `gend` runs: the generator, or its slice of that.
struct model job_generator(const struct job *job, int32_t rank);

// What is gathered of the generator's stores. In REGION_GATHER, the base comes first.
int64_t job_gather_bytes(const struct job *job);

// Where a unit of one of those stores lies during a lease for generation, as `job_generator` has
// it.
struct placement job_generator_unit(const struct job *job, int32_t store, int32_t unit);

// Whether a rank then has the generator whole, and if so where a unit of it is.
bool job_holds_whole_generator(const struct job *job);
struct placement job_whole_unit(const struct job *job, int32_t store, int32_t unit);

static inline int32_t job_device(const struct job *job, int32_t rank) {
    return rank % job->node_ranks % job->devices;
}
