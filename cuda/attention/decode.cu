// Attention for the newest token of each sequence. Short contexts take one kernel, in which a block
// goes through all of a row's keys. Long ones are divided among blocks by split.cu.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/decoder.cuh"
#include "cuda/attention/split.cuh"

namespace {

// A lane's part of the partitions that its block has finished.
template <int PACKS> struct merged_sums {
    row_weights weights;
    float sums[PACKS][2] = {};

    // Leaves the decoder ready for another partition.
    template <typename Decoder> DEVICE void take(Decoder &from) {
        partition_merge merge(weights, from.running.of_all_lanes());
        from.running = {};
#pragma unroll
        for (int i = 0; i < 2 * PACKS; i++) {
            sums[i / 2][i % 2] = merge.sum(sums[i / 2][i % 2], from.sums[i / 2][i % 2]);
            from.sums[i / 2][i % 2] = 0;
        }
    }
};

// Small models are bound by this kernel's latency, so it carries only what a launch can need. After
// an optional split, it either merges that one's sums or does the work that it left out.
enum context_kind { ONE_PARTITION, ANY_PARTITIONS, AFTER_SPLIT };

// Blocks on a multiprocessor.
template <int D, int WARPS> constexpr int RESIDENT = D == 256 ? 2 : 16 / WARPS;

// Rows vary fastest: neighbours often share their first pages, and then meet in the L2 cache.
template <typename T, int D, int WARPS, context_kind KIND>
__global__ __launch_bounds__(WARPS *WARP, RESIDENT<D, WARPS>) void decode_kernel(
    const __grid_constant__ attention op, const __grid_constant__ partials batch, int room) {
    using row_decoder = decoder<T, D, WARPS>;
    int row = batch.first_row + blockIdx.x;
    dependency_trigger();
    key_range keys(op, row, 0);
    int position = __ldcg(op.positions + row);
    keys.first = row_decoder::first_tile(op, position);
    keys.last = position / TILE;
    head_block block(op, blockIdx.y);

    if constexpr (KIND == AFTER_SPLIT) {
        dependency_wait();
        if (__ldcg(batch.were_split)) {
            if (blockIdx.x + blockIdx.y + threadIdx.x == 0)
                *batch.taken = 0;
            for (int head = threadIdx.x / WARP; head < block.heads; head += WARPS)
                partials_merge<T>(op, batch, row, block.first + head, position);
            return;
        }
    }

    row_decoder own(op, block, row, position, keys);
    merged_sums<row_decoder::WARP_PACKS> merged;
    if (position >= 0) {
        own.start();
        if constexpr (WARPS == MANY_WARPS || D == 256)
            keys.prefetch<T>(op, block.kv_head, keys.first + row_decoder::TILES, keys.last, room);
        for (int tile = keys.first; tile <= keys.last; tile += row_decoder::TILES) {
            if (KIND != ONE_PARTITION && tile > keys.first && tile % PARTITION_TILES == 0)
                merged.take(own);
            own.round(tile);
        }
        merged.take(own);
    } else {
        dependency_wait();
        merged.weights.total = 1;
    }

    if (own.head >= block.heads)
        return;
    row_end end(merged.weights);
    int head = block.first + own.head;
    T *y = head_at<T>(op, op.y, op.heads, row, head);
#pragma unroll
    for (int n = 0; n < row_decoder::WARP_PACKS; n++)
        if (own.column(n) < op.head_size)
            *reinterpret_cast<uint32_t *>(y + own.column(n)) =
                pair_round<T>(end.output(merged.sums[n][0]), end.output(merged.sums[n][1]));
    if (op.log_sums && own.column(0) == 0)
        op.log_sums[by_head(op, head, row)] = end.log_sum;
}

// Shared memory that is reserved and not used. It bears on which blocks fit beside those of the
// products before and after: without it, an H100 decodes OPT-350m 2% more slowly.
template <int D, int WARPS> constexpr int SPARE_BYTES = D == 64 && WARPS == MANY_WARPS ? 1152 : 0;

template <typename T, int D, int WARPS>
void launch(cuda_context *context, const attention &op, const partials &batch) {
    dim3 grid(batch.rows, head_block::count(op));
    size_t bytes = sizeof(typename decoder<T, D, WARPS>::memory) + SPARE_BYTES<D, WARPS>;
    auto kernel = batch.were_split ? decode_kernel<T, D, WARPS, AFTER_SPLIT>
                  : op.cache.table_stride > PARTITION_TILES
                      ? decode_kernel<T, D, WARPS, ANY_PARTITIONS>
                      : decode_kernel<T, D, WARPS, ONE_PARTITION>;
    cuda_launch(context, kernel, {grid, WARPS * WARP, bytes, true}, op, batch,
                prefetch_room<T>(op, grid.x * grid.y));
}

// Blocks have many warps if the device holds them all at once. With long contexts they also do if
// smaller ones would leave much of their last wave empty, and so keep too few loads in flight.
bool suits_many_warps(const cuda_context *context, const attention &op, const partials &batch) {
    int64_t blocks = batch.rows * head_block::count(op);
    int64_t places = round_up(blocks, RESIDENT<128, FEW_WARPS> * context->processors);
    return op.head_size <= 128 && (blocks <= RESIDENT<128, MANY_WARPS> * context->processors ||
                                   (batch.were_split && blocks < places * 7 / 8));
}

void decode_rows(cuda_context *context, const attention &op, const partials &batch) {
    (suits_many_warps(context, op, batch)
         ? FOR_HEAD_SIZE_TO_128(context, op.head_size, launch, MANY_WARPS)
         : FOR_HEAD_SIZE(context, op.head_size, launch, FEW_WARPS))(context, op, batch);
}

// Whether a block for each row and head is enough to keep memory busy.
bool fills_device(const cuda_context *context, const attention &op, int64_t rows) {
    return rows * head_block::count(op) > context->processors * 3 / 4;
}

void decode(cuda_context *context, const attention &op) {
    int rows = static_cast<int>(op.rows);
    // Splitting costs a second kernel, which two partitions repay only on an idle device.
    int unsplit_tiles = (fills_device(context, op, rows) ? 2 : 1) * PARTITION_TILES;
    int at_once = op.cache.table_stride > unsplit_tiles ? split_rows(op) : 0;
    if (at_once == 0) {
        decode_rows(context, op, {0, rows});
        return;
    }
    for (int first = 0; first < rows; first += at_once) {
        int count = static_cast<int>(smaller(at_once, rows - first));
        // With fewer blocks than this, some multiprocessors would have twice the keys of others.
        bool optional = count * head_block::count(op) > context->processors * 3 / 2;
        partials batch = split_decode(context, op, first, count, optional);
        (optional ? decode_rows : split_merge)(context, op, batch);
    }
}

// A decoding block has only some of a row's heads. So for a norm across them, a kernel prepares
// them all first. Returns what is then left to do.
attention prepare_ahead(cuda_context *context, attention op) {
    attention uncached = op;
    uncached.cache = {};
    attention_prepare(context, uncached);
    op.q_norm = op.k_norm = op.unnormed = nullptr;
    op.rotations = nullptr;
    op.query_growth = 0;
    return op;
}

} // namespace

void cuda_attention_decode(backend *base, const attention *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows == 0)
        return;
    decode(context, op->norm_across_heads ? prepare_ahead(context, *op) : *op);
    if (op->gated)
        attention_gate(context, *op);
}
