// Starting weights, made by the CPU back end.
#include <math.h>

#include "common/weights/initial.h"
#include "common/weights/slices.h"
#include "tests/weights/units.h"

// The unit in fp32, which the caller frees. With `head_only`, the rest of it is NaN.
static float *make_unit(struct initial_weights weights, int32_t unit, bool head_only) {
    struct error error;
    enum dtype dtype = weights.layout->embedding.tensors[TENSOR_TOKENS].format;
    struct backend_options options = {.kind = DEVICE_CPU, .dtype = dtype, .threads = 1};
    struct backend *backend = backend_open(&options, &error);
    assert_ok(backend);
    const struct unit_layout *layout = layout_unit(weights.layout, unit);
    int64_t count = layout->elements, bytes = layout->bytes;
    void *memory = backend->allocate(backend, bytes, PLACE_DEVICE, &error);
    assert_ok(memory);
    memset(memory, 0xff, bytes);
    if (head_only)
        initial_scalar_head(backend, &weights, memory);
    else
        initial_unit(backend, &weights, unit, memory);
    assert_ok(backend->finish(backend, &error));
    float *values = NEW(float, count);
    dtype_convert(values, DTYPE_FP32, memory, dtype, count);
    backend->deallocate(backend, memory, PLACE_DEVICE);
    backend->close(backend);
    return values;
}

// The root of the mean square of rows [first, end).
static float size_of_rows(const float *unit, struct tensor tensor, int32_t first, int32_t end) {
    double sum = 0;
    for (int64_t i = (int64_t)first * tensor.columns; i < (int64_t)end * tensor.columns; i++)
        sum += unit[tensor.element + i] * unit[tensor.element + i];
    return (float)sqrt(sum / ((end - first) * tensor.columns));
}

Test(initial, matrices_are_noise_norms_one_and_the_rest_zero) {
    struct model_shape shape = model_shape("opt");
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        struct layout layout = layout_of_base(&shape, dtype);
        struct tensor tokens = layout.embedding.tensors[TENSOR_TOKENS];
        struct initial_weights weights = {.shape = &shape, .layout = &layout, .seed = 1};
        float *embeddings = make_unit(weights, 0, false), *layer = make_unit(weights, 1, false);
        cr_assert_float_eq(size_of_rows(embeddings, tokens, 0, shape.vocabulary), 0.02, 0.001);
        cr_assert_eq(size_of_rows(embeddings, tokens, shape.vocabulary, tokens.rows), 0);
        cr_assert_float_eq(
            size_of_rows(layer, layout.types[0].tensors[TENSOR_DOWN], 0, shape.hidden), 0.02,
            0.002);
        cr_assert_eq(size_of_rows(layer, layout.types[0].tensors[TENSOR_FEED_FORWARD_NORM], 0, 1),
                     1);
        cr_assert_eq(
            size_of_rows(layer, layout.types[0].tensors[TENSOR_FEED_FORWARD_NORM_BIAS], 0, 1), 0);
        cr_assert_eq(size_of_rows(layer, layout.types[0].tensors[TENSOR_QKV_BIAS], 0, 1), 0);
        free(embeddings);
        free(layer);
    }
}

Test(initial, values_depend_on_seed_unit_and_tensor) {
    struct model_shape shape = model_shape("llama");
    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    struct initial_weights weights = {.shape = &shape, .layout = &layout, .seed = 1},
                           other = {.shape = &shape, .layout = &layout};
    float *first = make_unit(weights, 1, false), *again = make_unit(weights, 1, false);
    float *next = make_unit(weights, 2, false), *reseeded = make_unit(other, 1, false);
    cr_assert_arr_eq(first, again, layout.types[0].elements * sizeof(float));
    cr_assert(first[0] != next[0] && first[0] != reseeded[0]);
    cr_assert_neq(first[0], first[layout.types[0].tensors[TENSOR_OUT].element]);
    free(first);
    free(again);
    free(next);
    free(reseeded);
}

Test(initial, a_fresh_adapter_changes_nothing) {
    struct error error;
    struct model_shape shape = model_shape("llama");
    struct lora lora;
    assert_ok(lora_resolve(&shape, 13, 13, NULL, 0, &lora, &error));
    struct layout layout = layout_of_adapters(&shape, &lora, DTYPE_FP32);
    float *layer = make_unit(
        (struct initial_weights){.shape = &shape, .layout = &layout, .lora = &lora}, 1, false);
    for (int32_t i = 0; i < layout.types[0].adapter_count; i++) {
        struct tensor a = layout.types[0].adapters[i].a, b = layout.types[0].adapters[i].b;
        float deviation = 1 / sqrtf(3.0F * (float)a.columns);
        cr_assert_float_eq(size_of_rows(layer, a, 0, lora.rank), deviation, deviation / 10);
        cr_assert_eq(size_of_rows(layer, a, lora.rank, a.rows), 0);
        cr_assert_eq(size_of_rows(layer, b, 0, b.rows), 0);
    }
    cr_assert_neq(layer[layout.types[0].adapters[0].a.element],
                  layer[layout.types[0].adapters[1].a.element]);
    free(layer);
}

Test(initial, a_scalar_head_can_start_alone) {
    struct model_shape shape = model_shape("llama-reward");
    shape.hidden = shape.embedding_width = 1024;
    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    struct tensor head = layout.head.tensors[TENSOR_OUTPUT];
    struct initial_weights weights = {.shape = &shape, .layout = &layout, .seed = 5};
    float *whole = make_unit(weights, layout.units - 1, false);
    float *alone = make_unit(weights, layout.units - 1, true);
    cr_assert_arr_eq(whole + head.element, alone + head.element, head.columns * sizeof(float));
    cr_assert_float_eq(size_of_rows(whole, head, 0, 1), 1 / sqrt(1025), 0.003);
    cr_assert_eq(size_of_rows(whole, head, 1, head.rows), 0);
    cr_assert(isnan(alone[layout.head.tensors[TENSOR_FINAL_NORM].element]));
    free(whole);
    free(alone);
}
