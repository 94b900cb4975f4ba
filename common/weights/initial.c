// Fills units with their starting values, on the device.
#include "common/weights/initial.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/weights/architecture_table.h"

// One unit while it is filled.
struct filling {
    struct backend *backend;
    const struct initial_weights *weights;
    int32_t unit;
    char *to;
};

static void *address_of(const struct filling *filling, struct tensor tensor) {
    return filling->to + tensor.offset;
}

// `stream` tells the tensors of a unit apart.
static uint64_t key_of(const struct filling *filling, uint64_t stream) {
    uint64_t weights_key = random_bits(filling->weights->seed, RANDOM_WEIGHTS);
    return random_bits(random_bits(weights_key, filling->unit), stream);
}

// Rows from `rows` on are padding.
static void fill_noise(const struct filling *filling, struct tensor tensor, int32_t rows,
                       uint64_t stream, float scale, bool uniform) {
    struct fill_random fill = {.count = (int64_t)rows * tensor.columns,
                               .to = address_of(filling, tensor),
                               .dtype = tensor.format,
                               .key = key_of(filling, stream),
                               .scale = scale,
                               .uniform = uniform};
    filling->backend->fill_random(filling->backend, &fill);
}

static void fill_vector(const struct filling *filling, enum tensor_id id, struct tensor tensor) {
    const struct model_shape *shape = filling->weights->shape;
    bool ones = tensor_role(id) == ROLE_NORM && !shape->zero_centered_norms;
    float *values = NEW(float, tensor.columns);
    for (int32_t i = 0; ones && i < tensor.columns; i++)
        values[i] = 1;
    if (architecture_of(shape)->start_vector)
        architecture_of(shape)->start_vector(id, key_of(filling, id), tensor.columns, values);
    char *stored = NEW(char, tensor_bytes(tensor));
    dtype_convert(stored, tensor.format, values, DTYPE_FP32, tensor.columns);
    filling->backend->copy(filling->backend, LANE_COMPUTE, address_of(filling, tensor), stored,
                           tensor_bytes(tensor));
    free(stored);
    free(values);
}

static void fill_tensor(const struct filling *filling, enum tensor_id id, struct tensor tensor) {
    const struct model_shape *shape = filling->weights->shape;
    bool by_token = id == TENSOR_TOKENS || id == TENSOR_OUTPUT;
    if (id == TENSOR_OUTPUT && shape->head == HEAD_SCALAR)
        fill_noise(filling, tensor, 1, id, 1 / sqrtf((float)tensor.columns + 1), false);
    else if (tensor_role(id) == ROLE_MATRIX)
        fill_noise(filling, tensor, by_token ? shape->vocabulary : tensor.rows, id,
                   shape->initial_deviation, false);
    else
        fill_vector(filling, id, tensor);
}

// Its stream depends on its target alone, and not on which other adapters there are.
static void fill_adapter(const struct filling *filling, const struct adapter *adapter) {
    uint64_t stream = ((uint64_t)adapter->rows.first + 1) << 32 | adapter->target.tensor;
    for (int32_t i = 0; i < adapter->matrices; i++)
        fill_noise(filling, tensor_share(adapter->a, i, adapter->matrices),
                   filling->weights->lora->rank, stream | (uint64_t)i << 16,
                   1 / sqrtf((float)adapter->a.columns), true);
}

void initial_unit(struct backend *backend, const struct initial_weights *weights, int32_t unit,
                  void *to) {
    struct filling filling = {backend, weights, unit, to};
    const struct unit_layout *layout = layout_unit(weights->layout, unit);
    if (layout->bytes == 0)
        return;
    backend->zero(backend, to, layout->bytes);
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++)
        if (layout->tensors[id].rows)
            fill_tensor(&filling, id, layout->tensors[id]);
    for (int32_t i = 0; i < layout->adapter_count; i++)
        fill_adapter(&filling, &layout->adapters[i]);
}

void initial_scalar_head(struct backend *backend, const struct initial_weights *weights,
                         void *head_unit) {
    INVARIANT(weights->shape->head == HEAD_SCALAR);
    const struct layout *layout = weights->layout;
    struct filling filling = {backend, weights, layout->units - 1, head_unit};
    fill_tensor(&filling, TENSOR_OUTPUT, layout->head.tensors[TENSOR_OUTPUT]);
}
