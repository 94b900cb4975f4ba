// Reads the weights of a Hugging Face model folder or a PEFT adapter folder, a unit at a time.
#pragma once

#include "common/base/error.h"
#include "common/weights/slices.h"

struct weights_reader;

// Opens safetensors or PyTorch files, whole or sharded, for the units of layout_of_base. It
// checks that every tensor is there, whole and of the right shape, and reads none of their data.
struct weights_reader *weights_open(const char *folder, const struct model_shape *shape,
                                    struct error *error);

// The same, with the tensors that the adapter in `adapter_folder` replaces: see replacements.h.
// `shape` has been through weights_adjust_shape for both.
struct weights_reader *weights_open_adapted(const char *folder, const char *adapter_folder,
                                            const struct model_shape *shape, struct error *error);

// The same for an adapter of that model. It fills in `lora`, and the units are those of
// layout_of_adapters.
struct weights_reader *weights_open_adapter(const char *folder, const struct model_shape *shape,
                                            struct lora *lora, struct error *error);

// Corrects config.json by the tensors, as transformers and PEFT do. A stored head that differs from
// the embeddings is not tied to them, and an adapter's embeddings give the size of the vocabulary.
bool weights_adjust_shape(const struct weights_reader *reader, struct model_shape *shape,
                          struct error *error);

// The base's modules that the reader's adapter replaces, in whole or in part.
module_set weights_replaced_modules(const struct weights_reader *reader);

// The name of a quantisable tensor that the files do not have in NF4, or NULL.
const char *weights_first_unquantized(const struct weights_reader *reader);

// Whether the folder holds a scalar head, whichever head `shape` has. One that is missing reads as
// zeros, and the caller decides whether that will do.
bool weights_have_scalar_head(const struct weights_reader *reader);

// Fills all of `to`, padding included: host memory for that unit of `layout`, whose tensors may
// have any dtypes but are not quantised. Several threads may read at once.
bool weights_read_unit(const struct weights_reader *reader, const struct layout *layout,
                       int32_t unit, void *to, struct error *error);

// Folds every tensor into `digest`: all of one up to 256 KiB, and that much of a larger one, from
// four places. How the tensors are divided among files makes no difference. Replacements count as
// their adapter's.
bool weights_digest(const struct weights_reader *reader, uint64_t *digest, struct error *error);

void weights_close(struct weights_reader *reader); // takes NULL
