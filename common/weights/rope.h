// A layer's rotary embedding, as config.json describes it.
#pragma once

#include "common/weights/architecture_table.h"

// Completes `attention`, whose sizes and default base are set. `layer_type` may be NULL.
bool rope_read(const json_t *config, const struct model_shape *shape, const char *layer_type,
               struct attention_shape *attention, struct error *error);
