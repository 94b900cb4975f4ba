// How a store's units are divided among the ranks. Each unit is padded with zeros to `ranks` equal
// shares. An array of the store holds the units in order: whole, or sharded to one rank's share.
#pragma once

#include "common/job/job.h"

struct partition {
    int32_t units, ranks, rank;
    int64_t starts[MAX_UNITS + 1]; // of each unit in a sharded array, and the array's end
};

// Sizes and offsets are in bytes for the weights, and in values for the fp32 state: the gradients
// and the optimizer's arrays. A trainable store has every tensor in the job's dtype, so the two
// give a rank the same elements.
struct partition partition_weights(const struct job *job, const struct store *store, int32_t rank);
struct partition partition_state(const struct job *job, const struct store *store, int32_t rank);

int64_t partition_share(const struct partition *partition, int32_t unit);
int64_t partition_whole(const struct partition *partition, int32_t unit);

// Part of a unit: [first, first + count).
struct unit_range {
    int64_t first, count;
};

// What an array has of a unit: the rank's share, or all of it.
struct unit_range partition_extent(const struct partition *partition, bool sharded, int32_t unit);

// Within an array: the start of what it holds of a unit, and the start of this rank's share of it.
int64_t partition_unit_at(const struct partition *partition, bool sharded, int32_t unit);
int64_t partition_share_at(const struct partition *partition, bool sharded, int32_t unit);
int64_t partition_held(const struct partition *partition, bool sharded); // the array's size

// A trainable store's optimizer state is these fp32 arrays, one after another.
enum optimizer_array { ARRAY_FIRST, ARRAY_SECOND, ARRAY_MASTER, ARRAY_AVERAGE, OPTIMIZER_ARRAYS };

// In fp32 the weights are their own master copy.
bool optimizer_has(const struct store *store, enum dtype dtype, enum optimizer_array array);
// How many arrays come before this one.
int optimizer_index(const struct store *store, enum dtype dtype, enum optimizer_array array);
