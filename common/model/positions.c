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

static float blend_llama3(const struct rotary_scaling *scaling, float frequency) {
    float periods = (float)scaling->original_positions * frequency / (2 * (float)M_PI);
    float kept = (periods - scaling->low_frequency_factor) /
                 (scaling->high_frequency_factor - scaling->low_frequency_factor);
    kept = fminf(fmaxf(kept, 0), 1);
    return (1 - kept) * frequency / scaling->factor + kept * frequency;
}

static float blend_yarn(const struct rotary_scaling *scaling, int32_t pair, float power) {
    float ramp = ((float)pair - scaling->ramp_start) / (scaling->ramp_end - scaling->ramp_start);
    float kept = 1 - fminf(fmaxf(ramp, 0), 1);
    return 1 / (scaling->factor * power) * (1 - kept) + 1 / power * kept;
}

bool rotary_uses_long_factors(const struct attention_shape *shape, int32_t positions) {
    const struct rotary_scaling *scaling = &shape->rotary_scaling;
    return scaling->kind == ROPE_LONG && positions > scaling->original_positions;
}

// In fp32 throughout, because the checkpoints were trained with these roundings.
static float rotary_frequency(const struct attention_shape *shape, int32_t pair,
                              int32_t positions) {
    const struct rotary_scaling *scaling = &shape->rotary_scaling;
    float power = powf(shape->rotary_base, (float)(2 * pair) / (float)attention_rotary_size(shape));
    switch (scaling->kind) {
    case ROPE_LINEAR:
        return 1 / power / scaling->factor;
    case ROPE_LLAMA3:
        return blend_llama3(scaling, 1 / power);
    case ROPE_YARN:
        return blend_yarn(scaling, pair, power);
    case ROPE_LONG:
        if (rotary_uses_long_factors(shape, positions))
            return 1 / (scaling->long_factors[pair] * power);
        return 1 / (scaling->short_factors[pair] * power);
    default:
        return 1 / power;
    }
}

float *rotary_table(const struct attention_shape *shape, int32_t positions) {
    int32_t size = attention_rotary_size(shape);
    float amplitude = shape->rotary_scaling.amplitude ? shape->rotary_scaling.amplitude : 1;
    float *rotations = NEW(float, (int64_t)positions *size);
    for (int32_t pair = 0; pair < size / 2; pair++) {
        float frequency = rotary_frequency(shape, pair, positions);
        for (int64_t position = 0; position < positions; position++) {
            float *entry = rotations + position * size + 2 * pair;
            entry[0] = amplitude * cosf((float)position * frequency);
            entry[1] = amplitude * sinf((float)position * frequency);
        }
    }
    return rotations;
}
