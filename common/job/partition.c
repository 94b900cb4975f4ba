// Offsets within whole and sharded arrays of units.
#include "common/job/partition.h"

#include "common/base/number.h"

static void add_unit(struct partition *partition, int64_t size, int64_t alignment) {
    int32_t unit = partition->units++;
    int64_t share = round_up(divide_up(size, partition->ranks), alignment);
    partition->starts[unit + 1] = partition->starts[unit] + share;
}

struct partition partition_weights(const struct job *job, const struct store *store, int32_t rank) {
    struct layout layout = store_layout(job, store);
    struct partition partition = {.ranks = job->ranks, .rank = rank};
    int64_t alignment = TENSOR_ALIGNMENT * dtype_bytes(job->dtype);
    for (int32_t unit = 0; unit < layout.units; unit++)
        add_unit(&partition, layout_unit(&layout, unit)->bytes, alignment);
    return partition;
}

struct partition partition_state(const struct job *job, const struct store *store, int32_t rank) {
    struct layout layout = store_layout(job, store);
    struct partition partition = {.ranks = job->ranks, .rank = rank};
    for (int32_t unit = 0; unit < layout.units; unit++)
        add_unit(&partition, layout_unit(&layout, unit)->elements, TENSOR_ALIGNMENT);
    return partition;
}

int64_t partition_share(const struct partition *partition, int32_t unit) {
    return partition->starts[unit + 1] - partition->starts[unit];
}

int64_t partition_whole(const struct partition *partition, int32_t unit) {
    return partition_share(partition, unit) * partition->ranks;
}

struct unit_range partition_extent(const struct partition *partition, bool sharded, int32_t unit) {
    int64_t share = partition_share(partition, unit);
    return sharded ? (struct unit_range){partition->rank * share, share}
                   : (struct unit_range){0, partition->ranks * share};
}

int64_t partition_unit_at(const struct partition *partition, bool sharded, int32_t unit) {
    return sharded ? partition->starts[unit] : partition->starts[unit] * partition->ranks;
}

int64_t partition_share_at(const struct partition *partition, bool sharded, int32_t unit) {
    int64_t before = sharded ? 0 : partition->rank * partition_share(partition, unit);
    return partition_unit_at(partition, sharded, unit) + before;
}

int64_t partition_held(const struct partition *partition, bool sharded) {
    return partition_unit_at(partition, sharded, partition->units);
}

bool optimizer_has(const struct store *store, enum dtype dtype, enum optimizer_array array) {
    if (array == ARRAY_MASTER)
        return dtype != DTYPE_FP32;
    return array != ARRAY_AVERAGE || store->averaged;
}

int optimizer_index(const struct store *store, enum dtype dtype, enum optimizer_array array) {
    int index = 0;
    for (enum optimizer_array earlier = 0; earlier < array; earlier++)
        index += optimizer_has(store, dtype, earlier);
    return index;
}
