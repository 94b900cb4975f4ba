// A catalog's tensors by the names that slices have, each of which can be claimed once.
#pragma once

#include <jansson.h>

#include "common/model/shape.h"
#include "common/weights/catalog.h"

struct tensor_index {
    const struct catalog *catalog;
    json_t *unclaimed; // from a name to a place in the catalog
};

// The index needs closing even if this fails.
bool tensor_index_open(struct tensor_index *index, const struct catalog *catalog,
                       const struct model_shape *shape, struct error *error);
void tensor_index_close(struct tensor_index *index);

// Both give NULL for a name that is unknown or has been claimed.
const struct stored_tensor *tensor_index_find(const struct tensor_index *index, const char *name);
const struct stored_tensor *tensor_index_claim(struct tensor_index *index, const char *name);
