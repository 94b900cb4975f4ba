// Computes ALiBi's slopes and the rotary embedding's angles.
#include "common/model/positions.h"

#include <math.h>

#include "common/base/memory.h"

// ALiBi's geometric series for the largest power of two of the heads; the other heads take every
// second term of the series for twice as many.
float *alibi_slopes(int32_t heads) {
    float *slopes = NEW(float, heads);
    int32_t power = 1;
    while (2 * power <= heads)
        power *= 2;
    for (int32_t head = 0; head < heads; head++) {
        double term = head < power ? head + 1 : head - power + 0.5;
        slopes[head] = (float)exp2(-8 * term / power);
    }
    return slopes;
}

// In fp32 throughout, because the checkpoints were trained with these roundings.
static float rotary_frequency(const struct attention_shape *shape, int32_t pair) {
    float frequency = 1 / powf(shape->rotary_base, (float)(2 * pair) / (float)shape->head_size);
    const struct rotary_scaling *scaling = &shape->rotary_scaling;
    if (scaling->factor == 0)
        return frequency;
    float periods = (float)scaling->original_positions * frequency / (2 * (float)M_PI);
    float kept = (periods - scaling->low_frequency_factor) /
                 (scaling->high_frequency_factor - scaling->low_frequency_factor);
    kept = fminf(fmaxf(kept, 0), 1);
    return (1 - kept) * frequency / scaling->factor + kept * frequency;
}

float *rotary_table(const struct attention_shape *shape, int32_t positions) {
    float *rotations = NEW(float, (int64_t)positions * shape->head_size);
    for (int32_t pair = 0; pair < shape->head_size / 2; pair++) {
        float frequency = rotary_frequency(shape, pair);
        for (int64_t position = 0; position < positions; position++) {
            float *entry = rotations + position * shape->head_size + 2 * pair;
            entry[0] = cosf((float)position * frequency);
            entry[1] = sinf((float)position * frequency);
        }
    }
    return rotations;
}
