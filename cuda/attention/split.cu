// Decoding of long contexts. One kernel sums each partition apart, and another merges them.
//
// A graph replays the same grid as the contexts grow, so the first kernel has as many blocks as the
// device holds at once, and they take the items of a work list until none is left.
#include "cuda/attention/split.cuh"

#include "cuda/attention/bundle.cuh"

namespace {

// Blocks on a multiprocessor. A bundle needs many registers, so they are few, with deep rounds.
constexpr int RESIDENT = 2, DEPTH = 2;
constexpr int MERGE_WARPS = 4;

template <typename T, int D> struct split_memory {
    union {
        typename decoder<T, D, FEW_WARPS, DEPTH>::memory row;
        typename bundle_decoder<T, D>::memory bundle;
    };
    work_list<max_list_rows(D)> list;
    int next_item;
};

template <typename T, int D>
DEVICE void attend_alone(const attention &op, const partials &to, head_block block, work_item item,
                         key_range keys, int room) {
    using row_decoder = decoder<T, D, FEW_WARPS, DEPTH>;
    int position = __ldcg(op.positions + item.row);
    keys.first = max(keys.first, row_decoder::first_tile(op, position));
    keys.last = min(keys.last, position / TILE);
    row_decoder own(op, block, item.row, position, keys);
    keys.prefetch<T>(op, block.kv_head, keys.first, min(keys.last + 1, position / TILE), room);
    own.start();
    for (int tile = keys.first; tile <= keys.last; tile += row_decoder::TILES)
        own.round(tile);

    row_weights weights = own.running.of_all_lanes();
    if (own.head >= block.heads)
        return;
    int index = to.index(op, item.row, block.first + own.head, item.partition);
    if (own.column(0) == 0)
        to.weights[index] = weights;
#pragma unroll
    for (int n = 0; n < row_decoder::WARP_PACKS; n++)
        if (own.column(n) < op.head_size)
            *reinterpret_cast<float2 *>(to.sums + index * op.head_size +
                                        own.column(n)) = {own.sums[n][0], own.sums[n][1]};
}

// For rows that fill the device unsplit: whether they share a third of their keys, or one of them
// would be left running alone for longer than the merging takes.
DEVICE bool worth_splitting(work_totals totals, int rows) {
    return 3 * totals.items <= 2 * totals.seen ||
           (totals.most_seen - 1) * rows > totals.seen + totals.seen / 8;
}

// A block's first item is its own number, so that it can load keys before its dependency wait.
// Heads vary slowest: neighbouring rows often share less than a partition, and then meet in the L2
// cache.
template <typename T, int D>
__global__ __launch_bounds__(WARPGROUP,
                             RESIDENT) void split_kernel(const __grid_constant__ attention op,
                                                         const __grid_constant__ partials to,
                                                         int bundle_rows) {
    auto &shared = *reinterpret_cast<split_memory<T, D> *>(tile_memory());
    dependency_trigger();
    work_totals totals = shared.list.fill(op, to, bundle_rows);
    bool splits = !to.were_split || worth_splitting(totals, to.rows);
    int listed = totals.items, items = splits ? listed * head_block::count(op) : 0;
    int room = prefetch_room<T>(op, max(min(items, static_cast<int>(gridDim.x)), 1));

    for (int number = blockIdx.x; number < items; number = shared.next_item) {
        head_block block(op, number / listed);
        work_item item = shared.list.at(to, number % listed);
        key_range keys(op, item.row, item.partition * PARTITION_TILES);
        keys.first = keys.base;
        keys.last = keys.base + PARTITION_TILES - 1;
        if (item.rows > 1) {
            keys.prefetch<T>(op, block.kv_head, keys.first, keys.last + 1, room);
            bundle_decoder<T, D>{op, block, item, keys}.attend(to);
        } else {
            attend_alone<T, D>(op, to, block, item, keys, room);
        }
        if (items <= gridDim.x)
            break;
        if (threadIdx.x == 0)
            shared.next_item = gridDim.x + atomicAdd(to.taken, 1);
        __syncthreads();
    }
    // The grid must not end before the one that it depends on. One block is enough for that, and
    // the other idle ones make room for the next operation.
    if (blockIdx.x > 0)
        return;
    dependency_wait();
    if (to.were_split && threadIdx.x == 0)
        *to.were_split = splits;
}

// A warp for each head of each row.
template <typename T>
__global__ __launch_bounds__(MERGE_WARPS *WARP,
                             4) void merge_kernel(const __grid_constant__ attention op,
                                                  const __grid_constant__ partials from) {
    int number = blockIdx.x * MERGE_WARPS + threadIdx.x / WARP;
    int row = from.first_row + min(number / op.heads, from.rows - 1);
    dependency_trigger();
    int position = __ldcg(op.positions + row);
    dependency_wait();
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *from.taken = 0;
    if (number < from.rows * op.heads)
        partials_merge<T>(op, from, row, number % op.heads, position);
}

int partitions_of(const attention &op) {
    return static_cast<int>(divide_up(op.cache.table_stride, PARTITION_TILES));
}

template <typename T, int D>
void launch(cuda_context *context, const attention &op, const partials &to) {
    int64_t most_items = int64_t{to.rows} * to.partitions * head_block::count(op);
    unsigned blocks = smaller(most_items, RESIDENT * context->processors);
    cuda_launch(context, split_kernel<T, D>, {blocks, WARPGROUP, sizeof(split_memory<T, D>), true},
                op, to, bundle_rows(op));
}

} // namespace

int split_rows(const attention &op) {
    if (partitions_of(op) > MAX_LIST_PARTITIONS)
        return 0;
    int64_t bytes = op.head_size * sizeof(float) + sizeof(row_weights);
    int64_t room = (WORKSPACE_BYTES - sizeof(int)) / (bytes * op.heads * partitions_of(op));
    int rows = static_cast<int>(smaller(room, max_list_rows(op.head_size)));
    return rows > bundle_rows(op) ? rows - rows % bundle_rows(op) : rows;
}

partials split_decode(cuda_context *context, const attention &op, int first_row, int rows,
                      bool optional) {
    partials to = {first_row, rows, partitions_of(op), static_cast<float *>(context->workspace)};
    int count = rows * op.heads * to.partitions;
    to.weights = reinterpret_cast<row_weights *>(to.sums + count * op.head_size);
    to.taken = context->counters;
    to.were_split = optional ? reinterpret_cast<int *>(to.weights + count) : nullptr;
    FOR_HEAD_SIZE(context, op.head_size, launch)(context, op, to);
    return to;
}

void split_merge(cuda_context *context, const attention &op, const partials &from) {
    cuda_launch(context, FOR_DTYPE(context, merge_kernel),
                {blocks_for(from.rows * op.heads, MERGE_WARPS), MERGE_WARPS * WARP, 0, true}, op,
                from);
}
