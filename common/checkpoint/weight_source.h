// The starting weights in a folder, whether it is a Hugging Face model, a PEFT adapter or a
// checkpoint. Each function does as its namesake in common/weights/reader.h.
//
// A checkpoint of a whole model opens as a model, and one of a LoRA job as an adapter.
#pragma once

#include "common/checkpoint/checkpoint.h"

struct weight_source;

struct weight_source *weight_source_open(const char *folder, const struct model_shape *shape,
                                         struct error *error);
struct weight_source *weight_source_open_adapter(const char *folder,
                                                 const struct model_shape *shape, struct lora *lora,
                                                 struct error *error);
bool weight_source_has_scalar_head(const struct weight_source *source); // takes NULL
bool weight_source_read_unit(const struct weight_source *source, const struct layout *layout,
                             int32_t unit, void *to, struct error *error);
// A checkpoint's weights are all read, and so checked against their own digests.
bool weight_source_digest(const struct weight_source *source, uint64_t *digest,
                          struct error *error);
void weight_source_close(struct weight_source *source); // takes NULL
