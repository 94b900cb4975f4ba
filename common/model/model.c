// A model's tables of positions, and the addresses of its tensors.
#include "common/model/model.h"

#include <math.h>

#include "common/base/memory.h"

// ALiBi's geometric series for the largest power of two of the heads; the other heads take every
// second term of the series for twice as many.
static void fill_slopes(float *slopes, int32_t heads) {
    int32_t power = 1;
    while (2 * power <= heads)
        power *= 2;
    for (int32_t head = 0; head < heads; head++) {
        double term = head < power ? head + 1 : head - power + 0.5;
        slopes[head] = (float)exp2(-8 * term / power);
    }
}

// In fp32 throughout, because the checkpoints were trained with these roundings.
static float rotary_frequency(const struct model_shape *shape, int32_t pair) {
    float frequency = 1 / powf(shape->rotary_base, (float)(2 * pair) / (float)shape->head_size);
    const struct rotary_scaling *scaling = &shape->rotary_scaling;
    if (scaling->factor == 0)
        return frequency;
    float turns = (float)scaling->original_positions * frequency / (2 * (float)M_PI);
    float kept = (turns - scaling->low_frequency_factor) /
                 (scaling->high_frequency_factor - scaling->low_frequency_factor);
    kept = fminf(fmaxf(kept, 0), 1);
    return (1 - kept) * frequency / scaling->factor + kept * frequency;
}

static void fill_rotations(float *rotations, const struct model_shape *shape, int32_t positions) {
    for (int32_t pair = 0; pair < shape->head_size / 2; pair++) {
        float frequency = rotary_frequency(shape, pair);
        for (int64_t position = 0; position < positions; position++) {
            float *entry = rotations + position * shape->head_size + 2 * pair;
            entry[0] = cosf((float)position * frequency);
            entry[1] = sinf((float)position * frequency);
        }
    }
}

bool model_attach(struct model *model, struct backend *backend, int32_t positions,
                  struct error *error) {
    const struct model_shape *shape = &model->shape;
    model->backend = backend;
    if (shape->position == POSITION_LEARNED)
        return true;

    bool alibi = shape->position == POSITION_ALIBI;
    int64_t count = alibi ? shape->heads : (int64_t)positions * shape->head_size;
    float *table = backend->allocate(backend, count * 4, PLACE_DEVICE, error);
    if (!table)
        return false;
    float *values = NEW(float, count);
    if (alibi) {
        fill_slopes(values, shape->heads);
        model->slopes = table;
    } else {
        fill_rotations(values, shape, positions);
        model->rotations = table;
    }
    backend->copy(backend, LANE_COMPUTE, table, values, count * 4);
    free(values);
    return backend->finish(backend, error);
}

void model_detach(struct model *model) {
    float *table = model->slopes ? model->slopes : model->rotations;
    if (table)
        model->backend->deallocate(model->backend, table, PLACE_DEVICE);
    model->slopes = model->rotations = NULL;
}

const void *model_weight(const struct model *model, const void *unit, struct tensor tensor) {
    return unit && tensor.rows ? (const char *)unit + tensor.offset * dtype_bytes(model->dtype)
                               : NULL;
}

float *model_gradient(float *unit, struct tensor tensor) {
    return unit && tensor.rows ? unit + tensor.offset : NULL;
}
