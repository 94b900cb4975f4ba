// What each process keeps in the lent memory. The planner lays these out to measure them, and the
// processes to use them, so the two cannot disagree.
#pragma once

#include "common/job/partition.h"
#include "common/model/activations.h"

// A unit that is not resident passes through a slot. Layers alternate between two of them, so that
// one is filled or reduced while the other is in use. Both have room for the largest layer.
enum { SLOT_EMBEDDING, SLOT_HEAD, SLOT_EVEN_LAYER, SLOT_ODD_LAYER, SLOT_COUNT };

int slot_of_unit(const struct partition *partition, int32_t unit);

// NULL for weights that are resident, and for gradients that are held whole.
struct slots {
    char *weights[SLOT_COUNT];
    float *gradients[SLOT_COUNT];
};

// `traind`, for one pass of one model.
struct training_workspace {
    int32_t *indexes; // TRAINING_INDEXES arrays, of one number for each row or output
    struct segment *segments;
    struct token_score *scores;
    struct token_slope *slopes;
    double *sum_of_squares;
    struct slots base_slots, adapter_slots;
    struct activations activations;
};
enum { TRAINING_INDEXES = 7 };

struct training_workspace training_workspace(struct arena *arena, const struct job *job,
                                             int32_t model, bool backward);

// `gend`.
struct generation_workspace {
    int32_t *tokens, *positions;
    struct segment *segments;
    int32_t *page_table; // [decode_rows, table_stride]
    int32_t table_stride;
    struct sequence_slots *slot_table; // [decode_rows]
    struct sampling *sampling;
    struct draw *draws;
    struct expert_tally *expert_tally; // NULL if the model has no experts
    struct activations activations;
    char *states, *pages;
    int64_t slot_bytes, page_bytes; // a page has some, even if no layer attends
};

struct generation_workspace generation_workspace(struct arena *arena, const struct job *job);

// `shardd`, as it opens a cycle for generation: room for the whole unit that a slice is cut from.
int64_t slicing_workspace_bytes(const struct job *job);

// `shardd`, between leases: room for whole units of a store as it loads or exports them.
struct staging_workspace {
    void *unit;      // in fp32 if the store is trainable, or if the unit is to be quantised
    void *quantized; // that unit in NF4
    void *adapters;  // a unit of the adapters that are merged into it
};

struct staging_workspace staging_workspace(struct arena *arena, const struct job *job);
