// What a PEFT adapter holds in place of its base model's tensors: its modules_to_save, embeddings
// that were resized, and the rows of its trainable_token_indices.
#pragma once

#include "common/weights/slices.h"
#include "common/weights/tensor_index.h"

struct replacement {
    char name[SLICE_NAME_BYTES];
    const struct stored_tensor *tensor;
};

// Rows that go over those of a matrix with a row for each token, whichever folder that is from.
struct token_rows {
    const struct stored_tensor *values; // [tokens, width], or NULL for none
    json_t *tokens;                     // an array of ids
};

// Empty when zeroed. The tensors are those of the adapter's catalog.
struct replacements {
    ARRAY(struct replacement) whole;
    const struct stored_tensor *embedding, *head; // among those, or NULL
    struct token_rows embedding_rows, head_rows;
    module_set modules; // that any of these changes
};

// Claims them among the tensors of the adapter in `folder`.
bool replacements_claim(struct replacements *replacements, struct tensor_index *index,
                        const char *folder, const struct model_shape *shape, struct error *error);
void replacements_free(struct replacements *replacements);

// Turns the base's shape into that of the adapted model, whose vocabulary may have another size,
// and whose head may no longer be tied.
bool replacements_adjust_shape(const struct replacements *replacements, struct model_shape *shape,
                               struct error *error);

const struct stored_tensor *replacements_find(const struct replacements *replacements,
                                              const struct slice *slice); // or NULL

// Writes any token rows over a slice that has been read to `values`.
bool replacements_place_rows(const struct replacements *replacements, const struct slice *slice,
                             enum dtype dtype, char *values, struct error *error);
