// Prints plans.
#include "coordinator/plan/describe.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/number.h"
#include "common/weights/architecture.h"
#include "coordinator/plan/cache.h"
#include "coordinator/plan/traffic.h"

// Each decoded token reads all the weights, a cost that fewer samples than this hardly share.
enum { FEW_SAMPLES = 8 };

static double mib(int64_t bytes) {
    return (double)bytes / MIB;
}

char *plan_summary(const struct job *job) {
    const struct plan *plan = &job->plan;
    char nodes[32] = "";
    if (job->ranks > job->node_ranks)
        snprintf(nodes, sizeof nodes, " on %d nodes", job->ranks / job->node_ranks);
    char degree[32] = "";
    if (job_tensor_parallel(job) > 1)
        snprintf(degree, sizeof degree, ", tensor parallel %d", plan->tensor_parallel);
    return text_format(
        "%d %s rank%s%s, %s, stage %d%s%s%s%s, %.2f GiB each", job->ranks,
        job->device == DEVICE_CUDA ? "CUDA" : "CPU", job->ranks > 1 ? "s" : "", nodes,
        dtype_name(job->dtype), plan->stage, plan->offload_optimizer ? ", optimizer offloaded" : "",
        plan->offload_parameters ? ", parameters offloaded" : "",
        plan->recompute ? ", recomputing" : "", degree, mib(plan_device_bytes(job)) / 1024);
}

// `what` names samples that are as long as `keys` allow.
static bool warn_of_cache(const struct job *job, const struct demand *demand, const char *what,
                          const char *keys, struct error *warning) {
    double held = fmin(cache_samples_in(demand, job->plan.cache_pages), job->plan.decode_rows);
    int64_t sequences = demand_sequences(demand, job);
    if (held >= FEW_SAMPLES || 2 * held > (double)sequences)
        return false;
    error_set(warning,
              "the KV cache holds only %.1f of a rank's %lld %s at their full length of %d "
              "tokens: long samples will be generated nearly alone, and slowly",
              held, (long long)sequences, what, demand->prompt_tokens + demand->new_tokens);
    error_hint(warning, "%slower %s, %sor give the job more memory",
               job_tensor_parallel(job) < job->ranks ? "raise generation.tensor_parallel, " : "",
               keys, job_holds_whole_generator(job) ? "attach workers, " : "");
    return true;
}

bool plan_warning(const struct job *job, const struct demand *demand, struct error *warning) {
    if (job->generator == NONE)
        return false;
    struct demand evaluation = demand_of_evaluation(demand);
    const char *keys = demand->serves ? "generation.max_total_tokens"
                                      : "generation.max_new_tokens or data.max_prompt_tokens";
    return warn_of_cache(job, demand, "samples", keys, warning) ||
           warn_of_cache(job, &evaluation, "evaluation samples",
                         "eval.generation.max_new_tokens or data.max_prompt_tokens", warning);
}

static void print_models(FILE *stream, const struct job *job) {
    fprintf(stream, "  %-12s %-8s %16s %16s\n", "model", "type", "weights", "trained");
    for (int32_t i = 0; i < job->model_count; i++) {
        struct model model = job_model(job, i);
        const struct store *trained = job_trained_store(job, i);
        struct layout layout = trained ? store_layout(job, trained) : (struct layout){0};
        fprintf(stream, "  %-12s %-8s %16lld %16lld\n", job->models[i].name,
                architecture_name(&model.shape), (long long)layout_elements(&model.base),
                (long long)layout_elements(&layout));
    }
}

static void print_row(FILE *stream, const char *name, int64_t bytes, const char *note) {
    fprintf(stream, "  %-16s %10.0f MiB  %s\n", name, mib(bytes), note);
}

static void print_disk(FILE *stream, const struct job *job) {
    int64_t checkpoint = 0, results = 0;
    for (int32_t i = 0; i < job->model_count; i++) {
        const struct store *store = job_trained_store(job, i);
        if (!store)
            continue;
        struct layout trained = store_layout(job, store);
        struct layout whole = layout_of_base(&store->shape, job->dtype);
        checkpoint += layout_elements(&trained) * 4 * (3 + store->averaged);
        results += layout_bytes(&whole) * (1 + store->averaged);
    }
    if (!checkpoint)
        return;
    fprintf(stream, "\n  disk\n");
    print_row(stream, "checkpoint", checkpoint, "for each that is kept, and one being written");
    print_row(stream, "final models", results, "at the end");
}

static void print_traffic(FILE *stream, const struct job *job, const struct demand *demand) {
    struct traffic step = traffic_of_step(job, demand);
    const struct {
        const char *name;
        int64_t bytes;
        const char *note;
    } rows[] = {{"generation", step.generation, "weights"},
                {"passes", step.passes, "weights, for scoring and training"},
                {"reductions", step.gradients, "gradients, in fp32"},
                {"updates", step.updates, "new weights"},
                {"step total", step.generation + step.passes + step.gradients + step.updates,
                 "at most; the same enters each node"}};
    if (job->ranks > 1)
        fprintf(stream, "\n  received by each rank in a step\n");
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (rows[i].bytes)
            print_row(stream, rows[i].name, rows[i].bytes, rows[i].note);
    if (job->generator == NONE)
        return;
    if (job_tensor_parallel(job) > 1)
        fprintf(
            stream,
            "\n  received by each rank of a group\n  %-16s %10lld bytes\n  %-16s %10lld bytes\n",
            "prompt token", (long long)traffic_of_token(job, false), "new token",
            (long long)traffic_of_token(job, true));
    if (!job_holds_whole_generator(job))
        return;
    fprintf(stream, "\n  received by each gend --attach\n");
    print_row(stream, "at first", traffic_of_attachment(job, true), "the whole policy");
    print_row(stream, "each step", traffic_of_attachment(job, false), "what is trained of it");
}

static void print_sizes(FILE *stream, const struct job *job, const struct plan_request *request) {
    const struct demand *demand = &request->demand;
    const struct plan *plan = &job->plan;
    fputc('\n', stream);
    if (request->steps)
        fprintf(stream, "  %lld step%s\n", (long long)request->steps,
                request->steps > 1 ? "s" : "");
    fprintf(stream, "  sequences of up to %d tokens\n", plan->max_positions);
    if (demand->passes)
        fprintf(stream, "  micro-batches of %lld tokens\n", (long long)plan->micro_batch_tokens);
    if (job->generator == NONE)
        return;
    fprintf(stream, "  %d sequences decoded at once, in a cache of %lld tokens\n",
            plan->decode_rows, (long long)plan->cache_pages * PAGE_TOKENS);
    fprintf(stream, "  the cache holds %.1f samples of full length\n",
            cache_samples_in(demand, plan->cache_pages));
    if (plan->state_slots)
        fprintf(stream, "  slots for recurrent states: %d\n", plan->state_slots);
    struct error warning;
    if (plan_warning(job, demand, &warning))
        fprintf(stream, "\nwarning: %s\nhint: %s\n", warning.message, warning.hint);
}

void plan_print(FILE *stream, const struct job *job, const struct plan_request *request) {
    static const char *const notes[REGION_COUNT] = {
        [REGION_WEIGHTS] = "of every model",
        [REGION_HOST_WEIGHTS] = "of every model, in host memory",
        [REGION_GATHER] = "the policy while generating; activations while training",
        [REGION_SCRATCH] = "KV cache while generating; activations while training",
        [REGION_GRADIENTS] = "KV cache while generating",
        [REGION_OPTIMIZER] = "master weights and Adam's moments",
        [REGION_HOST_OPTIMIZER] = "master weights and Adam's moments, in host memory"};
    const struct plan *plan = &job->plan;
    char *summary = plan_summary(job);
    fprintf(stream, "%s\n\n", summary);
    free(summary);
    print_models(stream, job);

    fprintf(stream, "\n  memory of each rank\n");
    int64_t shared_bytes = 0;
    for (enum region_id region = 0; region < REGION_COUNT; region++) {
        if (plan->region_bytes[region])
            print_row(stream, region_name(region), plan->region_bytes[region], notes[region]);
        shared_bytes += region < LENT_REGIONS ? plan->region_bytes[region] : 0;
    }
    print_row(stream, "overhead", plan->overhead_bytes, "contexts, libraries, collectives, graphs");
    char *budget = text_format("of %.0f MiB", mib(request->device_bytes));
    print_row(stream, "device total", plan_device_bytes(job), budget);
    free(budget);
    if (job->device == DEVICE_CPU)
        print_row(stream, "/dev/shm", shared_bytes, "of that total");
    else
        print_row(stream, "host total", plan_host_bytes(job), "pinned");
    print_disk(stream, job);
    print_traffic(stream, job, &request->demand);
    print_sizes(stream, job, request);
}
