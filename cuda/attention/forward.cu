// Attention over segments, whose keys are packed beside them or in the cache.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/prepare.cuh"
#include "cuda/attention/queries.cuh"

namespace {

// Blocks on a multiprocessor, which hide each other's softmax.
template <int D, bool HOPPER> constexpr int RESIDENT = D == 128 ? 2 : HOPPER ? 4 : 3;

template <typename T, int D, bool HOPPER>
__global__
__launch_bounds__(WARPGROUP,
                  RESIDENT<D, HOPPER>) void forward_kernel(const __grid_constant__ attention op) {
    using product = products<T, D, HOPPER>;
    query_block<T, D, HOPPER> block(op);
    const query_tile &own = block.queries;
    if (block.at.empty())
        return;
    char *queries = block.load(0);
    block.start_keys();

    tile_sums sums[D / TILE] = {}, merged_sums[D / TILE] = {};
    row_weights running[2], merged[2];
    block.each_tile([&](uint32_t keys, uint32_t values, int tile) {
        tile_sums scores;
        tile_operand weights;
        float factors[2];
        product::start_dots(scores, shared_address(queries), keys);
        product::finish(scores);
        block.rules.adjust(scores, own.head, own.position - tile * TILE);
        weigh_tile(block.rules, scores, running, factors);
        rescale(sums, factors);
        tile_round<T>(weights, scores);
        product::start_mix(sums, weights, values);
        product::finish(sums);

        if ((tile + 1) % PARTITION_TILES > 0 && tile < own.last_key_tile())
            return;
        partition_merge merges[2] = {{merged[0], running[0].of_all_lanes()},
                                     {merged[1], running[1].of_all_lanes()}};
        running[0] = running[1] = {};
        each_sum<D / TILE>([&](int panel, int n, int i) {
            merged_sums[panel][n][i] =
                merges[i / 2].sum(merged_sums[panel][n][i], sums[panel][n][i]);
            sums[panel][n][i] = 0;
        });
    });
    own.store<T>(op, merged_sums, merged, queries);
}

template <typename T, int D, bool HOPPER> void launch(cuda_context *context, const attention &op) {
    cuda_launch(context, forward_kernel<T, D, HOPPER>, query_block<T, D, HOPPER>::shape(op, 1), op);
}

} // namespace

void cuda_attention(backend *base, const attention *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows == 0)
        return;
    attention_prepare(context, *op);
    if (op->head_size > 128)
        forward_256(context, *op);
    else if (!context->hopper)
        FOR_HEAD_SIZE_TO_128(context, op->head_size, launch, false)(context, *op);
    else if (op->head_size <= TILE)
        FOR_DTYPE(context, launch, TILE, true)(context, *op);
    else
        forward_hopper(context, *op);
    if (op->gated)
        attention_gate(context, *op);
}
