// One transformer layer, forward and backward: the norms and the residual stream, round whichever
// token mixer and feed-forward its description names.
//
//   pre-norm    middle = input + mixer(norm(input));   next = middle + feed_forward(norm(middle))
//   post-norm   h = norm(input + mixer(input));        next = norm(h + feed_forward(h))
//
// In the first form a model may norm or scale each sublayer's result, and may leave out the norms
// of their inputs.
#include "common/model/sublayer.h"

// One layer's view of a pass.
struct layer {
    struct pass *pass;
    int32_t number;
    const struct layer_shape *shape;
    const struct model_shape *options;
    struct unit_pass unit;
    struct layer_activations own;
};

static void layer_open(struct layer *layer, struct pass *pass, int32_t number,
                       const struct unit_view *view) {
    const struct model *model = pass->model;
    *layer = (struct layer){.pass = pass,
                            .number = number,
                            .shape = shape_of_layer(&model->shape, number),
                            .options = &model->shape,
                            .unit = unit_pass_of(pass, 1 + number, view, pass->rows),
                            .own = activations_of_layer(&pass->activations, model, number)};
    layer->unit.low_rank = layer->own.low_rank;
}

static struct sublayer_pass mixer_pass(const struct layer *layer) {
    const struct model *model = layer->pass->model;
    struct kv_pages cache = layer->pass->cache;
    if (cache.data)
        cache.data = (char *)cache.data + model_page_bytes(model, layer->number);
    struct state_slots states = layer->pass->states;
    if (states.data)
        states.data = (char *)states.data + model_state_bytes(model, layer->number);
    return (struct sublayer_pass){.pass = layer->pass,
                                  .unit = layer->unit,
                                  .shape = layer->shape,
                                  .memory = layer->own.mixer,
                                  .x = layer->own.mixer_input,
                                  .table = model->tables[model->shape.type_of_layer[layer->number]],
                                  .cache = cache,
                                  .states = states};
}

static struct sublayer_pass feed_forward_pass(const struct layer *layer) {
    return (struct sublayer_pass){.pass = layer->pass,
                                  .unit = layer->unit,
                                  .shape = layer->shape,
                                  .memory = layer->own.feed_forward,
                                  .x = layer->own.feed_forward_input};
}

// From a sublayer's result to `branch`.
static void finish_branch(const struct layer *layer, enum tensor_id id,
                          struct unnormed_branch unnormed) {
    void *branch = layer->pass->activations.branch;
    unit_join(&layer->unit, unnormed.result, layer->unit.rows,
              result_width(layer->shape, layer->options->hidden), layer->shape->ways.results);
    if (layer->options->branch_norms)
        unit_norm(
            &layer->unit, id,
            (struct norm){.x = unnormed.result, .y = branch, .statistics = unnormed.statistics});
    if (layer->options->branch_scale)
        unit_scale(&layer->unit, layer->options->branch_scale, branch, branch);
}

// From `mixer_input` to `branch`.
static void run_mixer(const struct layer *layer) {
    struct sublayer_pass sublayer = mixer_pass(layer);
    mixer_of(layer->shape)->sublayer.forward(&sublayer, layer->own.mixer_branch.result);
    finish_branch(layer, TENSOR_MIXER_BRANCH_NORM, layer->own.mixer_branch);
}

// From `feed_forward_input`, and to `branch` if that is wanted.
static void run_feed_forward(const struct layer *layer, bool result_wanted) {
    struct sublayer_pass sublayer = feed_forward_pass(layer);
    struct unnormed_branch unnormed = layer->own.feed_forward_branch;
    feed_forward_of(layer->shape)->forward(&sublayer, result_wanted ? unnormed.result : NULL);
    if (result_wanted)
        finish_branch(layer, TENSOR_FEED_FORWARD_BRANCH_NORM, unnormed);
}

// Takes `d_stream` back through finish_branch, to the gradient of the sublayer's result. That of
// its input goes to `d_branch` if a norm comes next, and is otherwise added straight back.
static struct sublayer_gradients branch_backward(const struct layer *layer, enum tensor_id id,
                                                 struct unnormed_branch unnormed) {
    const struct model_shape *options = layer->options;
    const struct activations *all = &layer->pass->activations;
    const void *dy = all->d_stream;
    if (options->branch_scale) {
        unit_scale(&layer->unit, options->branch_scale, dy, all->d_branch);
        dy = all->d_branch;
    }
    if (options->branch_norms) {
        unit_norm_backward(&layer->unit, id,
                           (struct norm_backward){.x = unnormed.result,
                                                  .statistics = unnormed.statistics,
                                                  .dy = dy,
                                                  .dx = all->d_branch});
        dy = all->d_branch;
    }
    bool straight = options->post_norm || options->unnormed_inputs;
    return (struct sublayer_gradients){
        .dy = dy, .dx = straight ? all->d_stream : all->d_branch, .accumulate = straight};
}

static void mixer_backward(const struct layer *layer) {
    struct sublayer_pass sublayer = mixer_pass(layer);
    struct sublayer_gradients gradients =
        branch_backward(layer, TENSOR_MIXER_BRANCH_NORM, layer->own.mixer_branch);
    mixer_of(layer->shape)->sublayer.backward(&sublayer, gradients);
}

static void feed_forward_backward(const struct layer *layer) {
    struct sublayer_pass sublayer = feed_forward_pass(layer);
    struct sublayer_gradients gradients =
        branch_backward(layer, TENSOR_FEED_FORWARD_BRANCH_NORM, layer->own.feed_forward_branch);
    feed_forward_of(layer->shape)->backward(&sublayer, gradients);
}

// sum = x + addend; y = norm(sum), unless the model has no such norm. `addend` may be NULL.
static void add_and_norm(const struct layer *layer, enum tensor_id id, struct norm call) {
    if (!layer->options->unnormed_inputs) {
        unit_norm(&layer->unit, id, call);
    } else if (call.addend) {
        struct add_scaled sum = {.rows = layer->unit.rows,
                                 .width = layer->options->hidden,
                                 .x = call.x,
                                 .addend = call.addend,
                                 .scale = 1,
                                 .y = call.sum};
        layer->unit.backend->add_scaled(layer->unit.backend, &sum);
    }
}

static void add_branch_and_norm(const struct layer *layer, enum tensor_id id, const void *x,
                                void *sum, void *y, float *statistics) {
    add_and_norm(layer, id,
                 (struct norm){.x = x,
                               .addend = layer->pass->activations.branch,
                               .sum = sum,
                               .y = y,
                               .statistics = statistics});
}

static void norm_backward(const struct layer *layer, enum tensor_id id, const void *x,
                          const float *statistics) {
    if (layer->options->unnormed_inputs)
        return;
    const struct activations *all = &layer->pass->activations;
    bool in_stream = layer->options->post_norm;
    unit_norm_backward(&layer->unit, id,
                       (struct norm_backward){.x = x,
                                              .statistics = statistics,
                                              .dy = in_stream ? all->d_stream : all->d_branch,
                                              .bypass = in_stream ? NULL : all->d_stream,
                                              .dx = all->d_stream});
}

static void pre_norm_forward(const struct layer *layer, bool result_wanted) {
    struct pass *pass = layer->pass;
    const struct layer_activations *own = &layer->own;
    add_and_norm(layer, TENSOR_MIXER_NORM,
                 (struct norm){.x = pass->stream,
                               .addend = pass->pending,
                               .sum = pass->pending ? own->input : NULL,
                               .y = own->mixer_input,
                               .statistics = own->mixer_statistics});
    run_mixer(layer);
    add_branch_and_norm(layer, TENSOR_FEED_FORWARD_NORM, own->input, own->middle,
                        own->feed_forward_input, own->feed_forward_statistics);
    run_feed_forward(layer, result_wanted);
    pass->stream = own->middle;
    pass->pending = pass->activations.branch;
}

static void pre_norm_backward(const struct layer *layer) {
    const struct layer_activations *own = &layer->own;
    feed_forward_backward(layer);
    norm_backward(layer, TENSOR_FEED_FORWARD_NORM, own->middle, own->feed_forward_statistics);
    mixer_backward(layer);
    norm_backward(layer, TENSOR_MIXER_NORM, own->input, own->mixer_statistics);
}

static void post_norm_forward(const struct layer *layer) {
    const struct layer_activations *own = &layer->own;
    void *next = (char *)own->input + layer->pass->activations.input_stride;
    run_mixer(layer);
    add_branch_and_norm(layer, TENSOR_MIXER_NORM, own->input, own->middle, own->feed_forward_input,
                        own->mixer_statistics);
    run_feed_forward(layer, true);
    add_branch_and_norm(layer, TENSOR_FEED_FORWARD_NORM, own->feed_forward_input, own->output, next,
                        own->feed_forward_statistics);
    layer->pass->stream = next;
}

static void post_norm_backward(const struct layer *layer) {
    const struct layer_activations *own = &layer->own;
    norm_backward(layer, TENSOR_FEED_FORWARD_NORM, own->output, own->feed_forward_statistics);
    feed_forward_backward(layer);
    norm_backward(layer, TENSOR_MIXER_NORM, own->middle, own->mixer_statistics);
    mixer_backward(layer);
}

static void forward(const struct layer *layer, bool result_wanted) {
    if (layer->options->post_norm)
        post_norm_forward(layer);
    else
        pre_norm_forward(layer, result_wanted);
}

void pass_layer(struct pass *pass, int32_t number, const struct unit_view *view) {
    struct layer layer;
    layer_open(&layer, pass, number, view);
    forward(&layer, true);
}

void pass_layer_backward(struct pass *pass, int32_t number, const struct unit_view *view) {
    struct layer layer;
    layer_open(&layer, pass, number, view);
    // The last layer's buffers are still as its forward pass left them.
    bool last = number == pass->model->shape.layers - 1;
    if (pass->activations.sizes.retention == RETAIN_INPUTS && !last) {
        pass->stream = layer.own.input;
        pass->pending = NULL;
        // An adapter's `low_rank` comes with the result, and a branch's norm reads it.
        forward(&layer, view->adapters != NULL || layer.options->branch_norms);
    }
    if (layer.options->post_norm)
        post_norm_backward(&layer);
    else
        pre_norm_backward(&layer);
}
