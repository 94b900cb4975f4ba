// One transformer layer, forward and backward: the norms and the residual stream, round whichever
// token mixer and feed-forward its description names.
//
//   pre-norm    middle = input + mixer(norm(input));   next = middle + feed_forward(norm(middle))
//   post-norm   h = norm(input + mixer(input));        next = norm(h + feed_forward(h))
#include "common/model/sublayer.h"

// One layer's view of a pass.
struct layer {
    struct pass *pass;
    int32_t number;
    const struct layer_shape *shape;
    bool post_norm;
    struct unit_pass unit;
    struct layer_activations own;
};

static void layer_open(struct layer *layer, struct pass *pass, int32_t number,
                       const struct unit_view *view) {
    const struct model *model = pass->model;
    *layer = (struct layer){.pass = pass,
                            .number = number,
                            .shape = shape_of_layer(&model->shape, number),
                            .post_norm = model->shape.post_norm,
                            .unit = unit_pass_of(pass, 1 + number, view, pass->rows),
                            .own = activations_of_layer(&pass->activations, model, number)};
    layer->unit.low_rank = layer->own.low_rank;
}

static struct sublayer_pass mixer_pass(const struct layer *layer) {
    const struct model *model = layer->pass->model;
    struct kv_pages cache = layer->pass->cache;
    if (cache.data)
        cache.data = (char *)cache.data + model_page_bytes(model, layer->number);
    return (struct sublayer_pass){.pass = layer->pass,
                                  .unit = layer->unit,
                                  .shape = layer->shape,
                                  .memory = layer->own.mixer,
                                  .x = layer->own.mixer_input,
                                  .table = model->tables[model->shape.type_of_layer[layer->number]],
                                  .cache = cache};
}

static struct sublayer_pass feed_forward_pass(const struct layer *layer) {
    return (struct sublayer_pass){.pass = layer->pass,
                                  .unit = layer->unit,
                                  .shape = layer->shape,
                                  .memory = layer->own.feed_forward,
                                  .x = layer->own.feed_forward_input};
}

// From `mixer_input` to `branch`.
static void run_mixer(const struct layer *layer) {
    struct sublayer_pass sublayer = mixer_pass(layer);
    mixer_of(layer->shape)->sublayer.forward(&sublayer, layer->pass->activations.branch);
}

// From `feed_forward_input`, and to `branch` if that is wanted.
static void run_feed_forward(const struct layer *layer, bool result_wanted) {
    struct sublayer_pass sublayer = feed_forward_pass(layer);
    void *result = result_wanted ? layer->pass->activations.branch : NULL;
    feed_forward_of(layer->shape)->forward(&sublayer, result);
}

// Both sublayers' gradients come from `d_stream`. Before a norm they go to `d_branch`; with none in
// the way they are added straight back.
static struct sublayer_gradients gradients_of(const struct layer *layer) {
    const struct activations *all = &layer->pass->activations;
    return (struct sublayer_gradients){.dy = all->d_stream,
                                       .dx = layer->post_norm ? all->d_stream : all->d_branch,
                                       .accumulate = layer->post_norm};
}

static void mixer_backward(const struct layer *layer) {
    struct sublayer_pass sublayer = mixer_pass(layer);
    mixer_of(layer->shape)->sublayer.backward(&sublayer, gradients_of(layer));
}

static void feed_forward_backward(const struct layer *layer) {
    struct sublayer_pass sublayer = feed_forward_pass(layer);
    feed_forward_of(layer->shape)->backward(&sublayer, gradients_of(layer));
}

// sum = x + branch; y = norm(sum)
static void add_and_norm(const struct layer *layer, enum tensor_id id, const void *x, void *sum,
                         void *y, float *statistics) {
    unit_norm(&layer->unit, id,
              (struct norm){.x = x,
                            .addend = layer->pass->activations.branch,
                            .sum = sum,
                            .y = y,
                            .statistics = statistics});
}

static void norm_backward(const struct layer *layer, enum tensor_id id, const void *x,
                          const float *statistics) {
    const struct activations *all = &layer->pass->activations;
    bool in_stream = layer->post_norm;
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
    unit_norm(&layer->unit, TENSOR_MIXER_NORM,
              (struct norm){.x = pass->stream,
                            .addend = pass->pending,
                            .sum = pass->pending ? own->input : NULL,
                            .y = own->mixer_input,
                            .statistics = own->mixer_statistics});
    run_mixer(layer);
    add_and_norm(layer, TENSOR_FEED_FORWARD_NORM, own->input, own->middle, own->feed_forward_input,
                 own->feed_forward_statistics);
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
    add_and_norm(layer, TENSOR_MIXER_NORM, own->input, own->middle, own->feed_forward_input,
                 own->mixer_statistics);
    run_feed_forward(layer, true);
    add_and_norm(layer, TENSOR_FEED_FORWARD_NORM, own->feed_forward_input, own->output, next,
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
    if (layer->post_norm)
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
        forward(&layer, view->adapters != NULL); // an adapter's `low_rank` comes with the result
    }
    if (layer.post_norm)
        post_norm_backward(&layer);
    else
        pre_norm_backward(&layer);
}
