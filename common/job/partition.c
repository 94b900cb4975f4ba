// Offsets within whole and sharded arrays of units.
#include "common/job/partition.h"

#include "common/base/number.h"

struct partition partition_of(const struct store *store, int32_t ranks, int32_t rank) {
    return (struct partition){store_layout(store), ranks, rank};
}

static int64_t share_of(const struct partition *partition, enum unit_kind kind) {
    return round_up(divide_up(partition->layout.elements[kind], partition->ranks),
                    TENSOR_ALIGNMENT);
}

int64_t partition_share(const struct partition *partition, int32_t unit) {
    return share_of(partition, layout_unit_kind(&partition->layout, unit));
}

int64_t partition_whole(const struct partition *partition, int32_t unit) {
    return partition_share(partition, unit) * partition->ranks;
}

int64_t partition_unit_at(const struct partition *partition, bool sharded, int32_t unit) {
    int64_t shares = 0;
    if (unit > 0)
        shares = share_of(partition, UNIT_EMBEDDING) + (unit - 1) * share_of(partition, UNIT_LAYER);
    return sharded ? shares : shares * partition->ranks;
}

int64_t partition_share_at(const struct partition *partition, bool sharded, int32_t unit) {
    int64_t before = sharded ? 0 : partition->rank * partition_share(partition, unit);
    return partition_unit_at(partition, sharded, unit) + before;
}

int64_t partition_held(const struct partition *partition, bool sharded) {
    int32_t last = partition->layout.units - 1;
    return partition_unit_at(partition, sharded, last) +
           (sharded ? partition_share(partition, last) : partition_whole(partition, last));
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
