// The starting weights in a folder, whether it is a Hugging Face model, a PEFT adapter or a
// checkpoint. Each function does as its namesake in common/weights/reader.h.
//
// A checkpoint of a whole model opens as a model, and one of a LoRA job as an adapter.
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "common/weights/slices.h"

struct weight_source;

// `adapter_folder` is empty, or a PEFT adapter that replaces some of the model's tensors.
struct weight_source *weight_source_open(const char *folder, const char *adapter_folder,
                                         const struct model_shape *shape, struct error *error);
struct weight_source *weight_source_open_adapter(const char *folder,
                                                 const struct model_shape *shape, struct lora *lora,
                                                 struct error *error);
bool weight_source_adjust_shape(const struct weight_source *source, struct model_shape *shape,
                                struct error *error);
module_set weight_source_replaced_modules(const struct weight_source *source); // takes NULL
// The PEFT adapter whose replacements go with an adapter's checkpoint, or NULL.
const char *weight_source_base_adapter(const struct weight_source *source);
const char *weight_source_first_unquantized(const struct weight_source *source);
bool weight_source_has_scalar_head(const struct weight_source *source); // takes NULL
bool weight_source_read_unit(const struct weight_source *source, const struct layout *layout,
                             int32_t unit, void *to, struct error *error);
// A checkpoint's weights are all read, and so checked against their own digests.
bool weight_source_digest(const struct weight_source *source, uint64_t *digest,
                          struct error *error);
void weight_source_close(struct weight_source *source); // takes NULL
