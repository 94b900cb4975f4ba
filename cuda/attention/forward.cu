// Attention over segments, whose keys are packed beside them or in the cache.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/prepare.cuh"
#include "cuda/attention/queries.cuh"

namespace {

// Two warpgroups share their keys where the products would otherwise outrun the L2 cache.
template <int D, bool HOPPER> constexpr int GROUPS = HOPPER &&D == 128 ? 2 : 1;
// Blocks on a multiprocessor, which hide each other's softmax.
template <int D, bool HOPPER> constexpr int RESIDENT = D == 128 ? 2 : 4 + HOPPER;

// Turns one of the thread's two rows of scores into weights, and rescales what it has summed.
template <int PANELS>
DEVICE void weigh_row(const scoring &rules, int half, tile_sums &scores, float &offset,
                      float &total, tile_sums (&sums)[PANELS]) {
    const int i = 2 * half;
    float highest = -INFINITY;
#pragma unroll
    for (auto &four : scores)
        highest = fmaxf(highest, fmaxf(four[i], four[i + 1]));
    float factor = rules.raise(offset, warp_max<4>(highest));
#pragma unroll
    for (auto &four : scores) {
        four[i] = rules.weight(four[i], offset);
        four[i + 1] = rules.weight(four[i + 1], offset);
    }
    total *= factor;
#pragma unroll
    for (int n = 0; n < TILE / 8; n += 2)
        total += step_total(scores[n][i], scores[n][i + 1], scores[n + 1][i], scores[n + 1][i + 1]);
#pragma unroll
    for (int n = 0; n < PANELS * 8; n++) {
        sums[n / 8][n % 8][i] *= factor;
        sums[n / 8][n % 8][i + 1] *= factor;
    }
}

template <typename T, int D, bool HOPPER>
__global__
__launch_bounds__(GROUPS<D, HOPPER> *WARPGROUP,
                  RESIDENT<D, HOPPER>) void forward_kernel(const __grid_constant__ attention op) {
    using product = products<T, D, HOPPER>;
    query_block<T, D, HOPPER, GROUPS<D, HOPPER>> block(op);
    if (block.at.empty())
        return;
    char *queries = block.load(0, op.qkv, op.heads + 2 * op.kv_heads);
    block.start_keys();

    tile_sums sums[D / TILE] = {};
    float offsets[2] = {FIRST_OFFSET, FIRST_OFFSET}, totals[2] = {};
    block.each_tile([&](uint32_t keys, uint32_t values, int distance) {
        tile_sums scores;
        product::start_dots(scores, shared_address(queries), keys);
        product::finish(scores);
        block.rules.adjust(scores, block.head, distance);
#pragma unroll
        for (int half = 0; half < 2; half++)
            weigh_row(block.rules, half, scores, offsets[half], totals[half], sums);
        tile_operand weights;
        tile_round<T>(weights, scores);
        product::start_mix(sums, weights, values);
        product::finish(sums);
    });

    row_end ends[2] = {{totals[0], offsets[0]}, {totals[1], offsets[1]}};
    tile_store(head_at<T>(op, op.y, op.heads, block.row(), block.head), op.heads * op.head_size,
               block.rows(), op.head_size, sums, queries,
               [&](float sum, int i) { return ends[i / 2].output(sum); });
#pragma unroll
    for (int i = 0; i < 4; i += 2)
        if (op.log_sums && lane_index() % 4 == 0 && sums_row(i) < block.rows())
            op.log_sums[by_head(op, block.head, block.row() + sums_row(i))] = ends[i / 2].log_sum;
}

template <typename T, int D, bool HOPPER> void launch(cuda_context *context, const attention &op) {
    cuda_launch(context, forward_kernel<T, D, HOPPER>,
                query_block<T, D, HOPPER, GROUPS<D, HOPPER>>::shape(op, 1), op);
}

} // namespace

void cuda_attention(backend *base, const attention *op) {
    cuda_context *context = cuda_of(base);
    if (op->rows == 0)
        return;
    attention_prepare(context, *op);
    (context->hopper ? FOR_HEAD_SIZE(context, op->head_size, launch, true)
                     : FOR_HEAD_SIZE(context, op->head_size, launch, false))(context, *op);
}
