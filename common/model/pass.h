// One pass of packed rows through the transformer, a unit at a time. Prefill, decoding, scoring and
// training all make these same calls, which is why they agree bit for bit. The caller owns the loop
// over units, and with it the question of where each unit's weights come from.
#pragma once

#include "common/model/activations.h"

// Row numbers, and for backward the order that sorts them (see `struct scatter_rows`).
struct row_index {
    const int32_t *index, *order;
};

struct pass {
    const struct model *model;
    struct activations activations;

    int64_t rows;
    struct row_index tokens, positions;
    const struct segment *segments, *host_segments; // NULL when decoding
    int32_t segment_count;
    struct kv_pages cache;             // whole pages, laid out as model_page_bytes says
    struct state_slots states;         // whole slots, as model_state_bytes says
    struct expert_tally *expert_tally; // on the device; may be NULL

    int64_t output_count;
    struct row_index outputs; // the rows that reach the head; a NULL index takes all

    // The residual stream is `stream` + `pending`. The next norm does that sum on its way.
    const void *stream, *pending;
};

// A range of a pass's outputs, at most `logit_rows` long.
struct chunk {
    int64_t first, count;
};

// The head reads the embedding unit too, when they are tied.
struct head_view {
    struct unit_view head, embedding;
};

void pass_embed(struct pass *pass, const struct unit_view *view);
void pass_layer(struct pass *pass, int32_t number, const struct unit_view *view);
// From the residual stream to the outputs' `features`.
void pass_features(struct pass *pass, const struct head_view *view);
// From `features` to one chunk of `logits`.
void pass_logits(struct pass *pass, const struct head_view *view, struct chunk chunk);

// The same steps in reverse, from `d_logits` to `d_features` to `d_stream`.
void pass_logits_backward(struct pass *pass, const struct head_view *view, struct chunk chunk);
void pass_features_backward(struct pass *pass, const struct head_view *view);
void pass_layer_backward(struct pass *pass, int32_t number, const struct unit_view *view);
void pass_embed_backward(struct pass *pass, const struct unit_view *view);
