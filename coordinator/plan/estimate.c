// Counts a step's products and bytes, and divides each by its rate. Nothing is taken to overlap.
#include "coordinator/plan/estimate.h"

#include <math.h>

#include "common/base/number.h"
#include "common/job/partition.h"
#include "common/model/parallel.h"
#include "coordinator/plan/cache.h"
#include "coordinator/plan/traffic.h"

// Each second. The first three are fitted to the times in docs/performance.md, of an H100 and of
// two cores. The links' are nominal.
static const struct rates {
    double flops;
    double memory_bytes;
    double layers;        // that a pass of no rows would get through
    double offload_bytes; // to and from the host's memory
    double node_bytes;    // from the ranks of the same host
    double network_bytes; // from other hosts
    double joins;         // of a few bytes each, within a group
} device_rates[] = {
    [DEVICE_CPU] = {200e9, 20e9, 50e3, 20e9, 5e9, 1e9, 50e3},
    [DEVICE_CUDA] = {550e12, 3.1e12, 60e3, 40e9, 450e9, 50e9, 80e3},
};

// What one forward pass of a model takes.
struct forward_cost {
    double pass_seconds;              // whatever its rows: the weights are read, the kernels start
    double layer_seconds;             // for each row, in the layers' products and attention
    double head_seconds;              // for each output
    double attention_seconds;         // the part of `layer_seconds` that has no weights
    double offloaded_weights_seconds; // to bring them all to the device; 0 if they are there
};

static double keys_seen(const struct attention_shape *attention, double context) {
    return attention->window ? fmin(context, attention->window) : context;
}

// The multiplications that a token mixer makes for one row, apart from its projections.
static double mixer_products(const struct layer_shape *layer, double context) {
    const struct attention_shape *attention = &layer->attention;
    const struct delta_shape *delta = &layer->delta;
    if (layer->mixer == MIXER_DELTA)
        return 3.0 * delta->value_heads * delta->key_size * delta->value_size;
    return 2.0 * attention->heads * attention->head_size * keys_seen(attention, context);
}

// Those of a layer's weights that `rows` rows do not reach, if they choose their experts evenly.
static double idle_weights(const struct model *model, int32_t layer, double rows) {
    const struct layer_shape *shape = shape_of_layer(&model->shape, layer);
    if (shape->feed_forward != FEED_FORWARD_EXPERTS)
        return 0;
    const struct tensor *tensors = layout_unit(&model->base, 1 + layer)->tensors;
    int64_t all =
        tensor_elements(tensors[TENSOR_EXPERTS_UP]) + tensor_elements(tensors[TENSOR_EXPERTS_DOWN]);
    return (double)all * pow(1 - (double)shape->experts.chosen / shape->experts.count, rows);
}

// `context` is the mean number of tokens before a row.
static struct forward_cost forward_cost(const struct job *job, int32_t index,
                                        const struct model *model, double context) {
    const struct rates *rates = &device_rates[job->device];
    const struct model_shape *shape = &model->shape;
    double weights = 0, weight_bytes = 0, idle = 0, attended = 0;
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        weights += (double)layout_unit(&model->base, 1 + layer)->elements;
        weight_bytes += (double)layout_unit(&model->base, 1 + layer)->bytes;
        idle += idle_weights(model, layer, 1);
        attended += mixer_products(shape_of_layer(shape, layer), context);
    }
    double head = shape->head == HEAD_LOGITS ? 1.0 * shape->vocabulary * shape->embedding_width : 0;
    head /= ways_of(shape->logit_ways);
    double read_bytes = weight_bytes + head * dtype_bytes(job->dtype);
    const struct store *base = &job->stores[job->models[index].base];
    struct layout whole = store_layout(job, base);
    double held_bytes = (double)layout_bytes(&whole) / (base->weights.sharded ? job->ranks : 1);
    return (struct forward_cost){
        .pass_seconds = read_bytes / rates->memory_bytes + shape->layers / rates->layers,
        .layer_seconds = 2 * (weights - idle + attended) / rates->flops,
        .head_seconds = 2 * head / rates->flops,
        .attention_seconds = 2 * attended / rates->flops,
        .offloaded_weights_seconds =
            job->plan.offload_parameters ? held_bytes / rates->offload_bytes : 0};
}

// What one rank does of a pass, with its group's joins.
static struct forward_cost generation_cost(const struct job *job, const struct model *model,
                                           double context) {
    const struct rates *rates = &device_rates[job->device];
    struct forward_cost cost = forward_cost(job, job->generator, model, context);
    struct joined_bytes joined = parallel_joined_bytes(model);
    int32_t degree = model->place.degree;
    double link = job->node_ranks % degree ? rates->network_bytes : rates->node_bytes;
    cost.pass_seconds += joined.count / rates->joins;
    cost.layer_seconds += (degree - 1) * (double)joined.layers / link;
    cost.head_seconds += (degree - 1) * (double)joined.logits / link;
    return cost;
}

// Every prompt in flight is prefilled under each step's weights.
static double prefill_seconds(const struct job *job, const struct demand *demand) {
    struct model model = job_generator(job, 0);
    struct forward_cost cost = generation_cost(job, &model, demand->prompt_tokens / 2.0);
    double rows =
        (double)divide_up(demand_sequences(demand, job), demand->group) * demand->prompt_tokens;
    return cost.offloaded_weights_seconds + rows * cost.layer_seconds +
           ceil(rows / job->plan.prefill_rows) * cost.pass_seconds;
}

// A pass draws a token for each sample that the cache holds, and reads a group's prompt once. Of a
// recurrent state it reads about half: the matrices, rounded to 16 bits.
static double decode_seconds(const struct job *job, const struct demand *demand) {
    struct model model = job_generator(job, 0);
    struct forward_cost cost = generation_cost(job, &model, 0);
    double running = fmin(job->plan.decode_rows, cache_samples_in(demand, job->plan.cache_pages));
    double context =
        demand->prompt_tokens / fmin(demand->group, running) + demand->new_tokens / 2.0;
    double cache_bytes =
        context * (double)model_page_bytes(&model, model.shape.layers) / PAGE_TOKENS +
        (double)model_state_bytes(&model, model.shape.layers) / 2;
    // Experts in NF4 are all written in 16 bits, and then read as any others.
    bool quantized = job->stores[job->models[job->generator].base].quantized;
    for (int32_t layer = 0; layer < model.shape.layers; layer++) {
        double rewritten = quantized ? 2 * idle_weights(&model, layer, 0) : 0;
        cost.pass_seconds += (rewritten - idle_weights(&model, layer, running)) *
                             dtype_bytes(job->dtype) / device_rates[job->device].memory_bytes;
    }
    double token_seconds = cost.pass_seconds / running + cost.layer_seconds + cost.head_seconds +
                           cache_bytes / device_rates[job->device].memory_bytes;
    double finished = (double)demand_sequences(demand, job) / (1 + demand->staleness);
    return finished * demand->new_tokens * token_seconds;
}

double estimate_generation_seconds(const struct job *job, const struct demand *demand) {
    return prefill_seconds(job, demand) + decode_seconds(job, demand);
}

// Of one update. The samples of a group that are in one micro-batch have its prompt's rows in
// common.
static double update_rows(const struct job *job, const struct demand *demand) {
    if (job->generator == NONE)
        return (double)demand->update_tokens;
    double prompt = demand->prompt_tokens, fresh = demand->new_tokens;
    double room = ((double)job->plan.micro_batch_tokens - prompt) / fresh;
    double sharing = fmin(fmax(room, 1), demand->group);
    return (double)demand->update_tokens * (prompt / sharing + fresh) / (prompt + fresh);
}

static double micro_batches(const struct job *job, const struct demand *demand) {
    return ceil(update_rows(job, demand) / (double)job->plan.micro_batch_tokens);
}

static double scoring_seconds(const struct job *job, const struct demand *demand,
                              const struct forward_cost *cost) {
    return micro_batches(job, demand) * (cost->pass_seconds + cost->offloaded_weights_seconds) +
           update_rows(job, demand) * (cost->layer_seconds + cost->head_seconds);
}

// Forward and backward. A matrix has a product for its inputs' gradient, and one for its own unless
// it is frozen. Attention's backward pass has five products where its forward pass has two. Each
// micro-batch reads and writes the fp32 gradients, so a small one is slow.
static double training_seconds(const struct job *job, const struct demand *demand,
                               const struct forward_cost *cost, const struct store *trained) {
    double products = trained->lora.rank ? 2 : 3, again = job->plan.recompute;
    double matrix_seconds = cost->layer_seconds - cost->attention_seconds + cost->head_seconds;
    double token_seconds =
        products * matrix_seconds + 3.5 * cost->attention_seconds + again * cost->layer_seconds;
    struct layout layout = store_layout(job, trained);
    double gradient_bytes = 2 * 4 * (double)layout_elements(&layout);
    double batch_seconds = (products + again) * cost->pass_seconds +
                           2 * cost->offloaded_weights_seconds +
                           gradient_bytes / device_rates[job->device].memory_bytes;
    return micro_batches(job, demand) * batch_seconds + update_rows(job, demand) * token_seconds;
}

// The optimizer reads and writes its fp32 arrays where they lie.
static double update_seconds(const struct job *job, const struct store *trained) {
    const struct rates *rates = &device_rates[job->device];
    struct partition state = partition_state(job, trained, 0);
    double bytes = 2.0 * 4 * optimizer_index(trained, job->dtype, OPTIMIZER_ARRAYS) *
                   (double)partition_held(&state, trained->optimizer.sharded);
    return bytes / (job->plan.offload_optimizer ? rates->offload_bytes : rates->memory_bytes);
}

static double model_seconds(const struct job *job, const struct demand *demand, int32_t model) {
    struct model whole = job_model(job, model);
    struct forward_cost cost = forward_cost(job, model, &whole, demand->max_positions / 2.0);
    const struct store *trained = job_trained_store(job, model);
    double seconds = 0;
    if (traffic_model_scores(job, model))
        seconds += demand->minibatches * scoring_seconds(job, demand, &cost);
    if (trained)
        seconds += demand->updates *
                   (training_seconds(job, demand, &cost, trained) + update_seconds(job, trained));
    return seconds;
}

static double collective_seconds(const struct job *job, const struct demand *demand) {
    const struct rates *rates = &device_rates[job->device];
    struct traffic step = traffic_of_step(job, demand);
    return (double)(step.generation + step.passes + step.gradients + step.updates) /
           (job->ranks > job->node_ranks ? rates->network_bytes : rates->node_bytes);
}

double estimate_step_seconds(const struct job *job, const struct demand *demand) {
    double seconds = collective_seconds(job, demand);
    if (job->generator != NONE)
        seconds += estimate_generation_seconds(job, demand);
    for (int32_t model = 0; demand->passes && model < job->model_count; model++)
        seconds += model_seconds(job, demand, model);
    return seconds;
}
