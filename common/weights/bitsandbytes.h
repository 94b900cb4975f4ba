// Matrices that bitsandbytes has quantised to NF4. A file has several tensors for each: its codes,
// under the matrix's own name, and beside them its scales and a description in JSON.
#pragma once

#include <jansson.h>

#include "common/weights/catalog.h"

// Sets `quantized` if config.json says that the weights are NF4. Any other method is refused.
bool bitsandbytes_read_config(const json_t *config, bool *quantized, struct error *error);

// Replaces the tensors of each such matrix with one that reads as its values, in fp32.
bool bitsandbytes_join(struct catalog *catalog, struct error *error);

// Values [first, first + count) of a tensor that `bitsandbytes_join` has made.
bool bitsandbytes_read(const struct stored_tensor *tensor, int64_t first, int64_t count, float *to,
                       struct error *error);
