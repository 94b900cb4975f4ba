// How a store's units are divided among the ranks. Each unit is padded with zeros to `ranks` equal
// shares. An array of the store holds the units in order: whole, or sharded to one rank's share.
// All sizes and offsets are in elements.
#pragma once

#include "common/job/job.h"

struct partition {
    struct layout layout;
    int32_t ranks, rank;
};

struct partition partition_of(const struct store *store, int32_t ranks, int32_t rank);

int64_t partition_share(const struct partition *partition, int32_t unit);
int64_t partition_whole(const struct partition *partition, int32_t unit);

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
