// Grows each placement that fits as far as memory allows, and takes the one that estimate.c finds
// fastest. Training and generation use the same memory in turn, so each is sized on its own.
#include "coordinator/plan/planner.h"

#include <math.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "common/base/number.h"
#include "coordinator/plan/estimate.h"
#include "coordinator/plan/footprint.h"
#include "coordinator/plan/generation.h"

// Nothing is gained above these.
static const int64_t most_micro_batch_tokens[] = {[DEVICE_CPU] = 2048, [DEVICE_CUDA] = 16384};

enum { MAX_LOGIT_ROWS = 4096 };

struct demand demand_of_evaluation(const struct demand *demand) {
    const struct evaluation_demand *own = &demand->evaluation;
    struct demand evaluation = *demand;
    evaluation.sequences = own->sequences;
    if (own->group) {
        evaluation.group = own->group;
        evaluation.prompt_tokens = own->prompt_tokens;
        evaluation.new_tokens = own->new_tokens;
    }
    return evaluation;
}

struct token_range {
    int64_t least, most;
};

static struct token_range token_range(const struct search *search) {
    const struct plan_request *request = search->request;
    int64_t least = larger(request->demand.unit_tokens, request->micro_batch_tokens);
    if (request->micro_batch_tokens != PLAN_FREE)
        return (struct token_range){least, least};
    int64_t useful =
        smaller(request->demand.update_tokens, most_micro_batch_tokens[search->job->device]);
    return (struct token_range){least, larger(least, useful)};
}

static void set_micro_batch(const struct search *search, int64_t tokens) {
    struct plan *plan = &search->job->plan;
    int64_t logit_rows = search->request->logit_rows;
    if (!logit_rows)
        logit_rows = smaller(round_up(divide_up(tokens, 4), 64), MAX_LOGIT_ROWS);
    plan->micro_batch_tokens = tokens;
    plan->logit_rows = smaller(logit_rows, tokens);
    footprint_size_scratch(search->job, &search->request->demand);
}

// The plan must fit with the least micro-batch.
static void grow_micro_batch(const struct search *search) {
    struct token_range range = token_range(search);
    for (int64_t tokens = range.most; range.least < range.most;) {
        set_micro_batch(search, tokens);
        if (within_budget(search))
            range.least = tokens;
        else
            range.most = tokens - 1;
        tokens = range.most - (range.most - range.least) / 2;
    }
    set_micro_batch(search, range.least);
}

static bool allows(int32_t choice, int32_t value) {
    return choice == PLAN_FREE || choice == value;
}

// Placements are numbered in order of preference: recomputation comes first, then sharding, then
// each offload. Stage 1 leads the stages, as it moves no more than stage 0.
enum { PLACEMENTS = 2 * 4 * 2 * 2 };

static bool set_placement(const struct search *search, int number) {
    static const int32_t stages[] = {1, 2, 3, 0};
    const struct plan_request *request = search->request;
    struct job *job = search->job;
    struct plan *plan = &job->plan;
    plan->recompute = number % 2;
    plan->stage = job->ranks > 1 ? stages[number / 2 % 4] : number / 2 % 4;
    plan->offload_optimizer = number / 8 % 2;
    plan->offload_parameters = number / 16;
    // One rank shards nothing, so its stages are all alike.
    int32_t stage = job->ranks == 1 && request->stage == PLAN_FREE ? 0 : request->stage;
    return allows(request->recompute, plan->recompute) && allows(stage, plan->stage) &&
           allows(request->offload_optimizer, plan->offload_optimizer) &&
           allows(request->offload_parameters, plan->offload_parameters);
}

// Sets up a placement with the least that it can run with, unless the user has ruled it out.
static bool set_smallest(const struct search *search, int number) {
    if (!set_placement(search, number))
        return false;
    footprint_place_stores(search->job);
    if (search->job->generator != NONE)
        generation_set_least(search);
    set_micro_batch(search, token_range(search).least);
    return true;
}

// Sets up a placement at its fastest. Returns the estimate, which is infinite if it cannot be used.
static double try_placement(const struct search *search, int number) {
    if (!set_smallest(search, number) || !within_budget(search))
        return INFINITY;
    grow_micro_batch(search);
    if (search->job->generator != NONE)
        generation_grow(search);
    INVARIANT(within_budget(search));
    return estimate_step_seconds(search->job, &search->request->demand);
}

// Left free, a group keeps to one host.
static bool set_degree(const struct search *search, int32_t degree) {
    struct job *job = search->job;
    int32_t asked = job->generator == NONE ? 1 : ways_of(search->request->tensor_parallel);
    if (asked == PLAN_FREE ? job->node_ranks % degree != 0 : degree != asked)
        return false;
    job->plan.tensor_parallel = degree;
    job->plan.overhead_bytes = footprint_overhead_bytes(job, &search->request->demand);
    return true;
}

static bool find_plan(const struct search *search) {
    int best = 0;
    int32_t best_degree = 0;
    double best_seconds = INFINITY;
    for (int32_t degree = 1; degree <= search->job->ranks; degree++) {
        int placements = set_degree(search, degree) ? PLACEMENTS : 0;
        for (int number = 0; number < placements; number++) {
            double seconds = try_placement(search, number);
            if (seconds * MARGIN < best_seconds) {
                best = number;
                best_degree = degree;
                best_seconds = seconds;
            }
        }
    }
    return best_degree && set_degree(search, best_degree) && isfinite(try_placement(search, best));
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

// The bytes that a placement lacks at its very smallest; INT64_MAX if the user has ruled it out.
static int64_t try_smallest(const struct search *search, int number) {
    const struct plan_request *request = search->request;
    if (!set_smallest(search, number))
        return INT64_MAX;
    return larger(0, plan_device_bytes(search->job) - request->device_bytes) +
           larger(0, plan_host_bytes(search->job) - request->host_bytes);
}

// Leaves the job with the allowed placement that comes nearest to fitting, at the highest degree.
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

static const char *ways_to_need_less(const struct job *job) {
    const struct store *base = &job->stores[job->models[0].base];
    if (base->trainable)
        return "shorter sequences need less, as does model.lora, and with it model.quantize";
    return base->quantized ? "shorter sequences need less"
                           : "shorter sequences need less, as does model.quantize";
}

// A group spans hosts only if it must.
static bool find_any_plan(struct job *job, struct plan_request request) {
    for (int32_t degree = job->node_ranks; degree <= job->ranks; degree += job->node_ranks) {
        request.tensor_parallel = degree == job->node_ranks ? PLAN_FREE : degree;
        if (job->ranks % degree == 0 && find_plan(&(struct search){job, &request}))
            return true;
    }
    return false;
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
    const char *others = ways_to_need_less(job);
    bool one_host = job->ranks == job->node_ranks;
    error_hint(error, "no number of %s would help, unless memory_gb can be raised; %s",
               one_host ? "ranks on one such host" : "such nodes", others);
    int32_t most_ranks = job->device == DEVICE_CPU ? MAX_CPU_RANKS : MAX_RANKS;
    for (; job->ranks <= most_ranks; job->ranks *= 2) {
        if (one_host && job->ranks > job->node_ranks) {
            job->node_ranks = job->ranks;
            freed.host_bytes /= 2;
        }
        if (job->device == DEVICE_CPU) // more ranks divide the same host's memory
            freed.device_bytes = smaller(freed.device_bytes, freed.host_bytes);
        if (!find_any_plan(job, freed))
            continue;
        char degree[48] = "";
        if (plan->tensor_parallel > 1)
            snprintf(degree, sizeof degree, "generation.tensor_parallel %d, ",
                     plan->tensor_parallel);
        error_hint(error,
                   "it would fit on %d rank%s with %ssharding.stage %d, offload_optimizer %s, "
                   "offload_parameters %s, training.recompute %s and micro_batch_tokens %lld; %s",
                   job->ranks, job->ranks > 1 ? "s" : "", degree, plan->stage,
                   plan->offload_optimizer ? "true" : "false",
                   plan->offload_parameters ? "true" : "false", plan->recompute ? "true" : "false",
                   (long long)plan->micro_batch_tokens, others);
        break;
    }
    free(job);
}

bool plan_job(struct job *job, const struct plan_request *request, struct error *error) {
    struct search search = {job, request};
    const struct demand *demand = &request->demand;
    job->plan = (struct plan){
        .max_positions = (int32_t)larger(demand->max_positions, demand->evaluation.max_positions),
        .scored_tokens = demand->evaluation.scored_tokens};
    if (job->generator != NONE && request->tensor_parallel > 1 &&
        job->ranks % request->tensor_parallel) {
        error_set(error, "generation.tensor_parallel is %d, which does not divide the %d rank%s",
                  request->tensor_parallel, job->ranks, job->ranks > 1 ? "s" : "");
        return error_hint(error, "change it or ranks_per_node, or set it to \"auto\"");
    }
    if (find_plan(&search)) {
        if (job->generator != NONE)
            generation_take_spare_memory(&search);
        return true;
    }

    find_nearest(&search);
    struct buffer text = {0};
    add_shortfall(&text, "device", plan_device_bytes(job), request->device_bytes, " (memory_gb)");
    add_shortfall(&text, "host", plan_host_bytes(job), request->host_bytes, "");
    error_set(error, "the job does not fit: %s", text.data);
    buffer_free(&text);
    suggest(&search, error);
    return false;
}
