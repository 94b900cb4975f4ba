// Keeps a model's table of layer types.
#include "common/model/shape.h"

#include <string.h>

// Types are copied with their padding, so that equal ones have equal bytes.
static bool same_type(const void *one, const void *other) {
    return memcmp(one, other, sizeof(struct layer_shape)) == 0;
}

bool shape_has_experts(const struct model_shape *shape) {
    bool found = false;
    for (int32_t type = 0; type < shape->type_count; type++)
        found |= shape->types[type].feed_forward == FEED_FORWARD_EXPERTS;
    return found;
}

bool shape_set_layer(struct model_shape *shape, int32_t layer, const struct layer_shape *type) {
    int32_t index = 0;
    while (index < shape->type_count && !same_type(&shape->types[index], type))
        index++;
    if (index == MAX_LAYER_TYPES)
        return false;
    if (index == shape->type_count) {
        memcpy(&shape->types[index], type, sizeof *type);
        shape->type_count++;
    }
    shape->type_of_layer[layer] = (uint8_t)index;
    return true;
}

int64_t shape_sum_layers(const struct model_shape *shape, const int64_t *type_sizes,
                         int32_t layers) {
    int64_t sum = 0;
    for (int32_t layer = 0; layer < layers; layer++)
        sum += type_sizes[shape->type_of_layer[layer]];
    return sum;
}
