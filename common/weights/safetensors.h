// The safetensors format: the length of a header, the header in JSON, and the tensors' bytes.
#pragma once

#include <jansson.h>

#include "common/weights/catalog.h"

#define SAFETENSORS_METADATA "__metadata__" // the one key of a header that is not a tensor

// Adds the file's tensors to the catalog.
bool safetensors_list(struct catalog *catalog, const struct stored_file *file, struct error *error);

json_t *safetensors_new_header(void);
// `start` counts from the end of the header.
void safetensors_describe(json_t *header, const char *name, enum dtype dtype, const int64_t *sizes,
                          int32_t dimensions, int64_t start, int64_t bytes);
// The same for a tensor of another file, whose size is known.
void safetensors_describe_copy(json_t *header, const struct stored_tensor *tensor, int64_t start);
// Appends all that comes before the tensors' bytes.
void safetensors_encode(const json_t *header, struct buffer *encoded);

// `files` has the name of each tensor's shard, and `bytes` is the size of all tensors.
bool safetensors_write_index(const char *folder, json_t *files, int64_t bytes, struct error *error);
