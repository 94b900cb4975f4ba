// Packs sequences into micro-batches: in their order, with no padding, of even size, and with a
// prefix that neighbours share laid down once. Pure functions.
#pragma once

#include "common/job/requests.h"
#include "coordinator/data/sample.h"

enum output_choice {
    OUTPUT_BEFORE_TRAINED, // the position before each trained token, which predicts it
    OUTPUT_LAST            // the last position
};

struct workload {
    const struct sample *const *samples;
    int64_t count;
    int64_t together; // runs of this many samples go into one micro-batch: 2 for pairs, else 1
    enum output_choice outputs;
};

int64_t workload_outputs(const struct workload *workload);

struct micro_batch {
    ARRAY(int32_t) tokens;
    ARRAY(struct segment) segments;
    ARRAY(int32_t) sequence_outputs;
    ARRAY(int32_t) output_rows;
    ARRAY(int32_t) targets;
};

struct packing {
    struct micro_batch *batches; // their outputs, one after another, are the workload's
    int64_t count;
};

// Gives a multiple of `ranks` micro-batches, at least one each, of which the last may be empty.
// None has more than `capacity` rows or outputs, which must be enough for any run that goes
// together.
struct packing packing_make(const struct workload *workload, int64_t capacity, int32_t ranks);
void packing_free(struct packing *packing);
