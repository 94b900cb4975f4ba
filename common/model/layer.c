// One transformer layer, forward and backward.
//
//   pre-norm    middle = input + attention(norm(input));   next = middle + mlp(norm(middle))
//   post-norm   h = norm(input + attention(input));        next = norm(h + mlp(h))
#include "common/model/site.h"

// One layer's view of a pass.
struct layer {
    struct pass *pass;
    const struct model_shape *shape;
    int32_t number;
    struct site site;
    struct layer_activations own;
};

static void layer_open(struct layer *layer, struct pass *pass, int32_t number,
                       const struct unit_view *unit) {
    *layer = (struct layer){pass, &pass->model->shape, number, site_of(pass, unit, pass->rows),
                            activations_of_layer(&pass->activations, number)};
    layer->site.low_rank = layer->own.low_rank;
}

int64_t pass_layer_page_elements(const struct model_shape *shape) {
    return (int64_t)2 * shape->kv_heads * PAGE_TOKENS * shape->head_size;
}

static struct attention attention_call(const struct layer *layer) {
    const struct pass *pass = layer->pass;
    const struct model_shape *shape = layer->shape;
    struct kv_pages cache = pass->cache;
    if (cache.data)
        cache.data = (char *)cache.data + layer->number * pass_layer_page_elements(shape) *
                                              dtype_bytes(pass->model->dtype);
    return (struct attention){.rows = pass->rows,
                              .heads = shape->heads,
                              .kv_heads = shape->kv_heads,
                              .head_size = shape->head_size,
                              .window = shape->window,
                              .slopes = pass->model->slopes,
                              .rotations = pass->model->rotations,
                              .q_norm = site_weight(&layer->site, TENSOR_Q_NORM),
                              .k_norm = site_weight(&layer->site, TENSOR_K_NORM),
                              .epsilon = shape->norm_epsilon,
                              .positions = pass->positions.index,
                              .segments = pass->segments,
                              .host_segments = pass->host_segments,
                              .segment_count = pass->segment_count,
                              .cache = cache,
                              .qkv = layer->own.qkv,
                              .y = layer->own.attended,
                              .log_sums = layer->own.log_sums,
                              .unnormed = layer->own.unnormed};
}

// From `attention_input` to `branch`.
static void attention_branch(const struct layer *layer) {
    const struct site *site = &layer->site;
    const struct layer_activations *own = &layer->own;
    struct attention call = attention_call(layer);
    site_project(site, TENSOR_QKV, (struct linear){.x = own->attention_input, .y = own->qkv});
    if (call.segments)
        site->backend->attention(site->backend, &call);
    else
        site->backend->attention_decode(site->backend, &call);
    site_project(site, TENSOR_OUT,
                 (struct linear){.x = own->attended, .y = layer->pass->activations.branch});
}

// Both branches' gradients come from `d_stream`. Before a norm they go to `d_branch`; with none in
// the way they are added straight back.
static struct linear_backward into_branch_input(const struct layer *layer, const void *x,
                                                const void *dy) {
    const struct activations *all = &layer->pass->activations;
    bool direct = layer->shape->post_norm;
    return (struct linear_backward){
        .x = x, .dy = dy, .dx = direct ? all->d_stream : all->d_branch, .accumulate = direct};
}

static void attention_branch_backward(const struct layer *layer) {
    const struct site *site = &layer->site;
    const struct layer_activations *own = &layer->own;
    const struct activations *all = &layer->pass->activations;
    site_project_backward(
        site, TENSOR_OUT,
        (struct linear_backward){.x = own->attended, .dy = all->d_stream, .dx = all->d_attended});
    struct attention_backward call = {.forward = attention_call(layer),
                                      .dy = all->d_attended,
                                      .d_qkv = all->d_qkv,
                                      .d_q_norm = site_gradient(site, TENSOR_Q_NORM),
                                      .d_k_norm = site_gradient(site, TENSOR_K_NORM),
                                      .scratch = all->attention_scratch};
    site->backend->attention_backward(site->backend, &call);
    site_project_backward(site, TENSOR_QKV,
                          into_branch_input(layer, own->attention_input, all->d_qkv));
}

// From `mlp_input` to `activated`, and on to `branch` if that is wanted.
static void mlp_branch(const struct layer *layer, bool result_wanted) {
    const struct layer_activations *own = &layer->own;
    const struct activations *all = &layer->pass->activations;
    site_project(&layer->site, TENSOR_UP,
                 (struct linear){.x = own->mlp_input,
                                 .y = own->up,
                                 .activation = layer->shape->activation,
                                 .activated = own->activated,
                                 .y_is_scratch = all->retention == RETAIN_NOTHING});
    if (result_wanted)
        site_project(&layer->site, TENSOR_DOWN,
                     (struct linear){.x = own->activated, .y = all->branch});
}

static void mlp_branch_backward(const struct layer *layer) {
    const struct site *site = &layer->site;
    const struct layer_activations *own = &layer->own;
    const struct activations *all = &layer->pass->activations;
    site_project_backward(
        site, TENSOR_DOWN,
        (struct linear_backward){.x = own->activated, .dy = all->d_stream, .dx = all->d_activated});
    struct activate_backward call = {.kind = layer->shape->activation,
                                     .rows = site->rows,
                                     .width = layer->shape->feed_forward,
                                     .x = own->up,
                                     .dy = all->d_activated,
                                     .dx = all->d_up};
    site->backend->activate_backward(site->backend, &call);
    site_project_backward(site, TENSOR_UP, into_branch_input(layer, own->mlp_input, all->d_up));
}

// sum = x + branch; y = norm(sum)
static void add_and_norm(const struct layer *layer, enum tensor_id id, const void *x, void *sum,
                         void *y, float *statistics) {
    site_norm(&layer->site, id,
              (struct norm){.x = x,
                            .addend = layer->pass->activations.branch,
                            .sum = sum,
                            .y = y,
                            .statistics = statistics});
}

static void norm_backward(const struct layer *layer, enum tensor_id id, const void *x,
                          const float *statistics) {
    const struct activations *all = &layer->pass->activations;
    bool in_stream = layer->shape->post_norm;
    site_norm_backward(&layer->site, id,
                       (struct norm_backward){.x = x,
                                              .statistics = statistics,
                                              .dy = in_stream ? all->d_stream : all->d_branch,
                                              .bypass = in_stream ? NULL : all->d_stream,
                                              .dx = all->d_stream});
}

static void pre_norm_forward(const struct layer *layer, bool result_wanted) {
    struct pass *pass = layer->pass;
    const struct layer_activations *own = &layer->own;
    site_norm(&layer->site, TENSOR_ATTENTION_NORM,
              (struct norm){.x = pass->stream,
                            .addend = pass->pending,
                            .sum = pass->pending ? own->input : NULL,
                            .y = own->attention_input,
                            .statistics = own->attention_statistics});
    attention_branch(layer);
    add_and_norm(layer, TENSOR_MLP_NORM, own->input, own->middle, own->mlp_input,
                 own->mlp_statistics);
    mlp_branch(layer, result_wanted);
    pass->stream = own->middle;
    pass->pending = pass->activations.branch;
}

static void pre_norm_backward(const struct layer *layer) {
    const struct layer_activations *own = &layer->own;
    mlp_branch_backward(layer);
    norm_backward(layer, TENSOR_MLP_NORM, own->middle, own->mlp_statistics);
    attention_branch_backward(layer);
    norm_backward(layer, TENSOR_ATTENTION_NORM, own->input, own->attention_statistics);
}

static void post_norm_forward(const struct layer *layer) {
    const struct layer_activations *own = &layer->own;
    void *next = (char *)own->input + layer->pass->activations.input_stride;
    attention_branch(layer);
    add_and_norm(layer, TENSOR_ATTENTION_NORM, own->input, own->middle, own->mlp_input,
                 own->attention_statistics);
    mlp_branch(layer, true);
    add_and_norm(layer, TENSOR_MLP_NORM, own->mlp_input, own->output, next, own->mlp_statistics);
    layer->pass->stream = next;
}

static void post_norm_backward(const struct layer *layer) {
    const struct layer_activations *own = &layer->own;
    norm_backward(layer, TENSOR_MLP_NORM, own->output, own->mlp_statistics);
    mlp_branch_backward(layer);
    norm_backward(layer, TENSOR_ATTENTION_NORM, own->middle, own->attention_statistics);
    attention_branch_backward(layer);
}

static void forward(const struct layer *layer, bool result_wanted) {
    if (layer->shape->post_norm)
        post_norm_forward(layer);
    else
        pre_norm_forward(layer, result_wanted);
}

void pass_layer(struct pass *pass, int32_t layer, const struct unit_view *unit) {
    struct layer open;
    layer_open(&open, pass, layer, unit);
    forward(&open, true);
}

void pass_layer_backward(struct pass *pass, int32_t layer, const struct unit_view *unit) {
    struct layer open;
    layer_open(&open, pass, layer, unit);
    // The last layer's buffers are still as its forward pass left them.
    if (pass->activations.retention == RETAIN_INPUTS && layer < open.shape->layers - 1) {
        pass->stream = open.own.input;
        pass->pending = NULL;
        forward(&open, unit->adapters != NULL); // an adapter's `low_rank` comes with the result
    }
    if (open.shape->post_norm)
        post_norm_backward(&open);
    else
        pre_norm_backward(&open);
}
