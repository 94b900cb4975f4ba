// The first step of the backward pass: each row's delta, which is dY . Y, and the gates' gradients.
//
// Gates g make the output Y sigmoid(g). In terms of that output their gradient is dY Y sigmoid(-g)
// and the delta is still dY . Y, so the output from before them is not kept.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/queries.cuh"
#include "cuda/ops/activation.cuh"

namespace {

template <typename T>
DEVICE void gate_backward(const attention_backward &back, int64_t row, int head, int column,
                          const pack &y, pack dy) {
    const attention &op = back.forward;
    pack gates = pack_load<T>(qkv_at<T>(op, op.qkv, row, head), op.head_size + column), d_gates;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        d_gates[i] = dy[i] * y[i] * sigmoid(-gates[i]);
        dy[i] *= sigmoid(gates[i]);
    }
    pack_store<T>(qkv_at<T>(op, back.d_qkv, row, head), op.head_size + column, d_gates);
    pack_store<T>(head_at<T>(op, back.dy, op.heads, row, head), column, dy);
}

// A lane's share of the deltas of its two rows. All its loads are in flight together.
template <typename T, int D>
DEVICE void dot_outputs(const attention_backward &back, const query_tile &own, float (&deltas)[2]) {
    constexpr int PACKS = D / PACK / 4;
    const attention &op = back.forward;
    auto each_pack = [&](auto visit) {
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
            for (int n = 0; n < PACKS; n++) {
                int row = sums_row(2 * half), column = (4 * n + lane_index() % 4) * PACK;
                if (row < own.rows && column < op.head_size)
                    visit(half, n, own.row + row, column);
            }
    };
    uint4 y_bits[2][PACKS], dy_bits[2][PACKS];
    each_pack([&](int half, int n, int row, int column) {
        y_bits[half][n] =
            *reinterpret_cast<uint4 *>(head_at<T>(op, op.y, op.heads, row, own.head) + column);
        dy_bits[half][n] =
            *reinterpret_cast<uint4 *>(head_at<T>(op, back.dy, op.heads, row, own.head) + column);
    });
    each_pack([&](int half, int n, int row, int column) {
        pack y = pack_widen<T>(y_bits[half][n]), dy = pack_widen<T>(dy_bits[half][n]);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            deltas[half] = fmaf(y[i], dy[i], deltas[half]);
        if (op.gated)
            gate_backward<T>(back, row, own.head, column, y, dy);
    });
}

// dP - delta cancels most in rows with few keys, where the rounding of Y would show. For those that
// see just one tile this gives a lane's share of the sum of P dP, the same delta without it.
template <typename T, int D>
DEVICE void dot_weights(const attention_backward &back, const segment &in, const query_tile &own,
                        float (&deltas)[2]) {
    using product = products<T, D, false>;
    const attention &op = back.forward;
    scoring rules(op);
    key_tile<T> keys(op, in, own.head / (op.heads / op.kv_heads), 0);
    uint32_t left = shared_address(tile_memory()), right = left + TILE_BYTES<D>;
    tile_sums p, dp;
    float log_sums[2];

    own.load<T, D>(left, op);
    keys.template load<D>(right, op, CACHED_KEYS);
    own.load_rows(log_sums, op, op.log_sums);
    tiles_wait<false>();
    product::start_dots(p, left, right);
    __syncthreads();
    own.load<T, D>(left, op, back.dy);
    keys.template load<D>(right, op, CACHED_VALUES);
    rules.adjust(p, own.head, 0);
    tiles_wait<false>();
    product::start_dots(dp, left, right);
    deltas[0] = deltas[1] = 0;
    each_sum([&](int n, int i) {
        deltas[i / 2] = fmaf(rules.weight(p[n][i], log_sums[i / 2]), dp[n][i], deltas[i / 2]);
    });
}

// A block for each tile of queries.
template <typename T, int D>
__global__ __launch_bounds__(WARPGROUP, D == 256 ? 2 : 4) void delta_kernel(
    const __grid_constant__ attention_backward back) {
    const attention &op = back.forward;
    slot<TILE> at(op, blockIdx.x / op.heads);
    if (at.empty())
        return;
    query_tile own = first_queries(at, blockIdx.x % op.heads);
    float deltas[2] = {};
    if (own.position > 0 || op.gated)
        dot_outputs<T, D>(back, own, deltas);
    if (own.position == 0)
        dot_weights<T, D>(back, at.own, own, deltas);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float delta = warp_sum<4>(deltas[half]);
        if (lane_index() % 4 == 0 && sums_row(2 * half) < own.rows)
            back.scratch[by_head(op, own.head, own.row + sums_row(2 * half))] = delta;
    }
}

template <typename T, int D> void launch(cuda_context *context, const attention_backward &back) {
    const attention &op = back.forward;
    cuda_launch(context, delta_kernel<T, D>,
                {slot<TILE>::count(op) * op.heads, WARPGROUP, 2 * TILE_BYTES<D>}, back);
}

} // namespace

void backward_deltas(cuda_context *context, const attention_backward &back) {
    FOR_HEAD_SIZE(context, back.forward.head_size, launch)(context, back);
}
