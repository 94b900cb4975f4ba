// Trades decoded rows and the rows of a prefill against the cache, which has what they leave.
#include "coordinator/plan/generation.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/plan/cache.h"
#include "coordinator/plan/estimate.h"

// The first keep a device busy. Further rows chiefly let a long sample start, and so end, sooner.
static const struct limits {
    int64_t busy_rows, further_rows;
} limits[] = {
    [DEVICE_CPU] = {64, 0},
    [DEVICE_CUDA] = {512, 512},
};

// Most samples are short of the limit, so more may run than the cache holds at full length. Rows
// for those may take this much of its room.
static const double SPARE_ROWS_SHARE = 1.0 / 16;

// A job allows staleness because most of its samples end far short of the limit. A cache with this
// many tokens for each row is taken to hold them.
enum { SKEWED_ROW_TOKENS = 2048 };

static bool keeps_states(const struct job *job) {
    struct model model = job_model(job, job->generator);
    return model_state_bytes(&model, model.shape.layers) > 0;
}

// Recurrent layers take a prompt in whole chunks.
static int32_t least_prefill_rows(const struct job *job) {
    return keeps_states(job) ? DELTA_CHUNK : 1;
}

static struct cache_sizes least_cache(const struct search *search) {
    return (struct cache_sizes){1, cache_least_pages(&search->request->demand),
                                keeps_states(search->job)};
}

static void set_cache(struct plan *plan, struct cache_sizes cache) {
    plan->decode_rows = (int32_t)cache.samples;
    plan->cache_pages = (int32_t)cache.pages;
    plan->state_slots = (int32_t)cache.slots;
}

void generation_set_least(const struct search *search) {
    search->job->plan.prefill_rows = least_prefill_rows(search->job);
    set_cache(&search->job->plan, least_cache(search));
}

static struct cache_room room_beside(const struct search *search, int64_t decode_rows) {
    search->job->plan.decode_rows = (int32_t)decode_rows;
    return footprint_cache_room(search->job, search->request->device_bytes);
}

// The most sequences that are worth their rows and logits, with the plan's prefill. `least` must
// fit.
static int64_t choose_decode_rows(const struct search *search, const struct demand *demand,
                                  struct cache_sizes least) {
    const struct job *job = search->job;
    int64_t low = least.samples;
    int64_t high = smaller(demand_sequences(demand, job), limits[job->device].busy_rows);
    double kept_bytes = (1 - SPARE_ROWS_SHARE) * (double)room_beside(search, low).bytes;
    while (low < high) {
        int64_t rows = high - (high - low) / 2;
        struct cache_room room = room_beside(search, rows);
        struct cache_sizes cache = cache_divide(demand, room, least, rows);
        bool all_held = cache.samples == rows && cache.pages >= cache_pages_for(demand, rows);
        if (all_held || (cache.samples && (double)room.bytes >= kept_bytes))
            low = rows;
        else
            high = rows - 1;
    }
    return low;
}

// Gives prefill up to `rows` rows, and the cache all else that it could use. Returns the estimate,
// which is infinite if no sample of full length fits.
static double try_generation(const struct search *search, int64_t sequences, int64_t rows) {
    const struct demand *demand = &search->request->demand;
    struct job *job = search->job;
    rows = smaller(rows, sequences * demand->prompt_tokens);
    job->plan.prefill_rows = (int32_t)larger(larger(rows, sequences), least_prefill_rows(job));
    struct cache_sizes cache =
        cache_divide(demand, room_beside(search, sequences), least_cache(search), sequences);
    if (!cache.samples)
        return INFINITY;
    set_cache(&job->plan, cache);
    return estimate_generation_seconds(job, demand);
}

// Without a slot to spare, it may be the slots that limit the samples.
static bool cache_is_ample(const struct plan *plan, const struct demand *demand) {
    return plan->cache_pages >= cache_pages_for(demand, plan->decode_rows) &&
           plan->state_slots != plan->decode_rows;
}

// Prefill starts as large as a micro-batch, and is halved while the cache is short of room.
void generation_grow(const struct search *search) {
    const struct demand *demand = &search->request->demand;
    const struct plan *plan = &search->job->plan;
    int64_t sequences = choose_decode_rows(search, demand, least_cache(search));
    int64_t best_rows = 1;
    double best_seconds = INFINITY;
    for (int64_t rows = plan->micro_batch_tokens; rows > 0; rows /= 2) {
        double seconds = try_generation(search, sequences, rows);
        if (seconds * MARGIN < best_seconds) {
            best_rows = rows;
            best_seconds = seconds;
        }
        if (isfinite(seconds) && cache_is_ample(plan, demand))
            break;
    }
    try_generation(search, sequences, best_rows);
    footprint_size_scratch(search->job, demand);
}

// Makes the job's plan `chosen` with more rows, whose graphs need memory too. Returns whether that
// fits, with a cache that holds every row.
static bool try_further_rows(const struct search *search, struct plan chosen, int64_t rows) {
    const struct demand *demand = &search->request->demand;
    struct job *job = search->job;
    job->plan = chosen;
    job->plan.overhead_bytes += footprint_graph_bytes(job);
    int64_t pages = cache_pages_for(demand, rows);
    if (demand->staleness)
        pages = smaller(pages, rows * SKEWED_ROW_TOKENS / PAGE_TOKENS);
    if (isinf(try_generation(search, rows, chosen.prefill_rows)) || job->plan.cache_pages < pages)
        return false;
    footprint_size_scratch(job, demand);
    return within_budget(search);
}

// These gain too little to choose a placement by, to cause evictions, or to take the slots that
// recurrent layers keep snapshots in.
static void add_further_rows(const struct search *search) {
    struct job *job = search->job;
    const struct limits *limit = &limits[job->device];
    struct plan chosen = job->plan, best = chosen;
    if (chosen.decode_rows < limit->busy_rows || chosen.state_slots)
        return;
    int64_t high = smaller(demand_sequences(&search->request->demand, job),
                           limit->busy_rows + limit->further_rows);
    while (best.decode_rows < high) {
        int64_t rows = high - (high - best.decode_rows) / 2;
        if (try_further_rows(search, chosen, rows))
            best = job->plan;
        else
            high = rows - 1;
    }
    job->plan = best;
}

// Adds to the rows and the cache, out of memory that the finished plan leaves unused.
static void grow_for_evaluation(const struct search *search) {
    struct demand demand = demand_of_evaluation(&search->request->demand);
    struct plan *plan = &search->job->plan;
    struct cache_sizes least = {plan->decode_rows, plan->cache_pages, plan->state_slots};
    int64_t rows = choose_decode_rows(search, &demand, least);
    int64_t samples = smaller(rows, demand_sequences(&demand, search->job));
    struct cache_sizes cache = cache_divide(&demand, room_beside(search, rows), least, samples);
    INVARIANT(cache.samples);
    cache.samples = larger(cache.samples, least.samples);
    set_cache(plan, cache);
    plan->prefill_rows = (int32_t)larger(plan->prefill_rows, plan->decode_rows);
    footprint_size_scratch(search->job, &search->request->demand);
    INVARIANT(within_budget(search));
}

void generation_take_spare_memory(const struct search *search) {
    add_further_rows(search);
    if (search->request->demand.evaluation.sequences)
        grow_for_evaluation(search);
}
