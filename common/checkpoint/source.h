// The starting weights in a folder, whether it is a Hugging Face model, a PEFT adapter or a
// checkpoint. Each function does as its namesake in common/weights/reader.h.
//
// A checkpoint of a whole model opens as a model, and one of a LoRA job as an adapter.
#pragma once

#include "common/checkpoint/checkpoint.h"

struct source;

struct source *source_open(const char *folder, const struct model_shape *shape,
                           struct error *error);
struct source *source_open_adapter(const char *folder, const struct model_shape *shape,
                                   struct lora *lora, struct error *error);
bool source_has_scalar_head(const struct source *source); // takes NULL
bool source_read_unit(const struct source *source, int32_t unit, enum dtype dtype, void *to,
                      struct error *error);
// A checkpoint's weights are all read, and so checked against their own digests.
bool source_digest(const struct source *source, uint64_t *digest, struct error *error);
void source_close(struct source *source); // takes NULL
