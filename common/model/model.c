// What a model keeps on the device beside its weights: its mixers' tables, and their cache.
#include "common/model/model.h"

#include <stdlib.h>

#include "common/model/sublayer.h"

static bool upload_table(struct model *model, int32_t type, int32_t positions,
                         struct error *error) {
    struct backend *backend = model->backend;
    const struct layer_shape *layer = &model->shape.types[type];
    const struct mixer *mixer = mixer_of(layer);
    int64_t count;
    float *values =
        mixer->make_table ? mixer->make_table(&model->shape, layer, positions, &count) : NULL;
    if (!values)
        return true;
    int64_t bytes = count * (int64_t)sizeof *values;
    model->tables[type] = backend->allocate(backend, bytes, PLACE_DEVICE, error);
    if (model->tables[type])
        backend->copy(backend, LANE_COMPUTE, model->tables[type], values, bytes);
    free(values);
    return model->tables[type] && backend->finish(backend, error);
}

bool model_attach(struct model *model, struct backend *backend, int32_t positions,
                  struct error *error) {
    model->backend = backend;
    for (int32_t type = 0; type < model->shape.type_count; type++)
        if (!upload_table(model, type, positions, error))
            return false;
    return true;
}

void model_detach(struct model *model) {
    for (int32_t type = 0; type < model->shape.type_count; type++) {
        if (model->tables[type])
            model->backend->deallocate(model->backend, model->tables[type], PLACE_DEVICE);
        model->tables[type] = NULL;
    }
}

int64_t model_page_bytes(const struct model *model, int32_t layers) {
    const struct model_shape *shape = &model->shape;
    int64_t type_bytes[MAX_LAYER_TYPES] = {0};
    for (int32_t type = 0; type < shape->type_count; type++) {
        const struct layer_shape *layer = &shape->types[type];
        if (mixer_of(layer)->page_bytes)
            type_bytes[type] = mixer_of(layer)->page_bytes(layer, model->dtype);
    }
    return shape_sum_layers(shape, type_bytes, layers);
}

int64_t model_state_bytes(const struct model *model, int32_t layers) {
    const struct model_shape *shape = &model->shape;
    int64_t type_bytes[MAX_LAYER_TYPES] = {0};
    for (int32_t type = 0; type < shape->type_count; type++) {
        const struct layer_shape *layer = &shape->types[type];
        if (mixer_of(layer)->state_bytes)
            type_bytes[type] = mixer_of(layer)->state_bytes(layer, model->dtype);
    }
    return shape_sum_layers(shape, type_bytes, layers);
}
