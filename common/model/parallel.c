// Cuts a model's shape and its weights into slices.
#include "common/model/parallel.h"

#include "common/model/sublayer.h"

int32_t parallel_ways(int32_t degree, int32_t size, int32_t multiple) {
    int32_t ways = degree;
    while (ways > 1 && (degree % ways || size % (ways * multiple)))
        ways--;
    return ways;
}

int32_t parallel_head_ways(int32_t degree, int32_t heads, int32_t key_heads) {
    int32_t ways = degree;
    while (degree % ways || heads % ways || (key_heads % ways && ways % key_heads))
        ways--;
    return ways;
}

struct model_shape parallel_slice_shape(const struct model_shape *whole, int32_t degree) {
    struct model_shape slice = *whole;
    int32_t logits = (int32_t)round_up(whole->vocabulary, TENSOR_ALIGNMENT);
    slice.logit_ways = parallel_ways(degree, logits, 8);
    for (struct layer_shape *layer = slice.types; layer < slice.types + slice.type_count; layer++) {
        layer->ways.results = parallel_ways(degree, whole->hidden, 8);
        mixer_of(layer)->sublayer.divide(layer, degree);
        feed_forward_of(layer)->divide(layer, degree);
    }
    return slice;
}

static void count_join(struct joined_bytes *joined, int64_t bytes, int32_t ways) {
    if (ways < 2)
        return;
    joined->layers += bytes;
    joined->largest = larger(joined->largest, bytes);
    joined->count++;
}

struct joined_bytes parallel_joined_bytes(const struct model *slice) {
    const struct model_shape *shape = &slice->shape;
    struct joined_bytes joined = {0};
    int64_t bytes = dtype_bytes(slice->dtype);
    for (int32_t number = 0; number < shape->layers; number++) {
        const struct layer_shape *layer = shape_of_layer(shape, number);
        const struct tensor *tensors = layout_unit(&slice->base, 1 + number)->tensors;
        struct ways ways = layer->ways;
        // A join comes before each matrix that ends a sublayer, and makes its inputs.
        int32_t mixed = tensors[TENSOR_OUT].columns + tensors[TENSOR_DELTA_OUT].columns;
        count_join(&joined, bytes * mixed / ways_of(ways.mixer), ways.mixer);
        count_join(&joined, bytes * layer->mlp.width, ways.mlp);
        count_join(&joined, bytes * layer->experts.chosen * layer->experts.width, ways.experts);
        for (int sublayer = 0; sublayer < 2; sublayer++)
            count_join(&joined, bytes * shape->hidden / ways_of(ways.results), ways.results);
    }
    if (shape->logit_ways > 1) {
        joined.logits =
            (int64_t)sizeof(float) * activations_output_width(slice) / shape->logit_ways;
        joined.count++;
    }
    return joined;
}

// One array of a tensor, as `matrices` runs of `lines` each. A vector's lines are its elements.
struct plane {
    int64_t offset, line_bytes;
    int32_t matrices, lines;
};

static void copy_run(const struct slicing *slicing, struct plane from, struct row_range whole,
                     struct plane to, struct row_range own) {
    INVARIANT(own.count > 0);
    int32_t share = parallel_share(slicing->slice->place, whole.count / own.count);
    struct copy_strided call = {.bytes = own.count * to.line_bytes,
                                .counts = {to.matrices, 1},
                                .from = slicing->from + from.offset +
                                        (whole.first + share * own.count) * from.line_bytes,
                                .from_strides = {from.lines * from.line_bytes},
                                .to = slicing->to + to.offset + own.first * to.line_bytes,
                                .to_strides = {to.lines * to.line_bytes}};
    slicing->backend->copy_strided(slicing->backend, &call);
}

// The runs of a tensor's lines that are each cut on their own. Most tensors are one.
static struct runs runs_of(const struct model *model, int32_t unit, enum tensor_id id,
                           int32_t lines) {
    struct runs runs = {0};
    id -= tensor_role(id) == ROLE_BIAS;
    if (layout_unit_kind(&model->base, unit) == UNIT_LAYER) {
        const struct layer_shape *layer = shape_of_layer(&model->shape, unit - 1);
        mixer_of(layer)->sublayer.list_runs(&runs, layer, id);
        feed_forward_of(layer)->list_runs(&runs, layer, id);
    }
    return runs.count ? runs : (struct runs){1, {{0, lines}}};
}

static struct plane plane_of(const struct unit_layout *unit, enum tensor_id id, bool scales) {
    struct tensor tensor = unit->tensors[id];
    int32_t matrices = unit->matrices[id];
    struct plane plane = {tensor.offset, tensor.columns * dtype_bytes(tensor.format), matrices,
                          tensor.rows / matrices};
    if (tensor_role(id) != ROLE_MATRIX)
        return (struct plane){tensor.offset, dtype_bytes(tensor.format), 1, tensor.columns};
    if (tensor.quantized) {
        plane.offset += scales ? tensor_elements(tensor) / 2 : 0;
        plane.line_bytes = scales ? 4 * tensor.columns / NF4_BLOCK : tensor.columns / 2;
    }
    return plane;
}

void parallel_slice_base(const struct slicing *slicing) {
    const struct unit_layout *whole = layout_unit(&slicing->whole->base, slicing->unit);
    const struct unit_layout *own = layout_unit(&slicing->slice->base, slicing->unit);
    slicing->backend->zero(slicing->backend, slicing->to, own->bytes);
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        int planes = own->tensors[id].rows ? 1 + own->tensors[id].quantized : 0;
        for (int scales = 0; scales < planes; scales++) {
            struct plane from = plane_of(whole, id, scales), to = plane_of(own, id, scales);
            struct runs all = runs_of(slicing->whole, slicing->unit, id, from.lines);
            struct runs shares = runs_of(slicing->slice, slicing->unit, id, to.lines);
            for (int32_t i = 0; i < all.count; i++)
                copy_run(slicing, from, all.items[i], to, shares.items[i]);
        }
    }
}

// It starts before `b` does, so that its lines count as those of the adapted matrix.
static struct plane plane_of_b(const struct adapter *adapter) {
    int64_t line_bytes = adapter->b.columns * dtype_bytes(adapter->b.format);
    return (struct plane){adapter->b.offset - adapter->rows.first * line_bytes, line_bytes,
                          adapter->matrices, adapter->rows.count / adapter->matrices};
}

// Every rank has all of A, and B's rows for its own outputs.
void parallel_slice_adapters(const struct slicing *slicing) {
    struct backend *backend = slicing->backend;
    const struct unit_layout *whole = layout_unit(&slicing->whole->adapters, slicing->unit);
    const struct unit_layout *own = layout_unit(&slicing->slice->adapters, slicing->unit);
    backend->zero(backend, slicing->to, own->bytes);
    for (int32_t number = 0; number < own->adapter_count; number++) {
        const struct adapter *source = &whole->adapters[number], *target = &own->adapters[number];
        backend->copy(backend, LANE_COMPUTE, slicing->to + target->a.offset,
                      slicing->from + source->a.offset, tensor_bytes(source->a));
        struct plane from = plane_of_b(source), to = plane_of_b(target);
        enum tensor_id id = source->target.tensor;
        struct runs all = runs_of(slicing->whole, slicing->unit, id, from.lines);
        struct runs shares = runs_of(slicing->slice, slicing->unit, id, to.lines);
        for (int32_t i = 0; i < all.count; i++) {
            int32_t within = all.items[i].first - source->rows.first;
            if (within >= 0 && within < source->rows.count)
                copy_run(slicing, from, all.items[i], to, shares.items[i]);
        }
    }
}
