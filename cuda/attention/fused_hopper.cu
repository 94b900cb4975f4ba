// The whole backward pass in five products, for long sequences with heads of 128 on Hopper.
//
// A block owns 128 keys, as in keys_hopper.cu, and also multiplies them by each dS that it makes.
// That gives one term of the queries' gradients, which blocks add up in memory in the order of
// fused_plan.cuh. backward.cu has the mathematics.
#include "cuda/attention/fused_memory.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/softmax.cuh"

namespace {

constexpr int THREADS = 3 * WARPGROUP;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int PANELS = FUSED_WIDTH / TILE;

// A warpgroup with one tile of the item's keys, and one panel of each term of the queries. Scores
// are transposed here, with a row for each key.
template <typename T> struct consumer {
    using product = products<T, FUSED_WIDTH, true>;

    const attention &op;
    fused_memory &shared;
    int own;
    unsigned stages = 0, terms = 0; // so far

    // A warp arrives once.
    template <typename Arrive> static DEVICE void as_warp(Arrive arrive) {
        __syncwarp();
        if (lane_index() == 0)
            arrive();
    }

    // Both consumers take part in every term, and `fill(memory)` writes their share, if any.
    template <typename Fill> DEVICE void give_term(Fill fill) {
        const handover &slot = shared.of_terms[terms % WRITERS];
        slot.wait_empty(terms / WRITERS);
        fill(shared.terms[terms % WRITERS]);
        async_proxy_fence();
        as_warp([&] { slot.filled(); });
        terms++;
    }

    // `row` is where the term starts in `qkv`.
    static DEVICE void store_panel(float *term, int row, int panel, const tile_sums &sums) {
        float *upper = term + sums_row(0) * FUSED_WIDTH + panel * TILE;
        int first = gradient_sums::place(row + sums_row(0), sums_column(0, 0));
#pragma unroll
        for (int n = 0; n < TILE / 8; n++)
#pragma unroll
            for (int i = 0; i < 4; i += 2)
                *reinterpret_cast<float2 *>(upper + (first ^ n % 4 * 8) + n / 4 * 32 +
                                            4 * i * FUSED_WIDTH) = {sums[n][i], sums[n][i + 1]};
    }

    // The term of the queries needs both consumers' dS.
    DEVICE void share(const tile_operand &ds, int stage) const {
        tile_place place = matrices_down(warp_row());
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             shared_address(shared.ds[stage][own]) + place.moved(0, 2 * step)),
                         FOUR_OPERANDS("r", ds[step])
                         : "memory");
        async_proxy_fence();
        as_warp([&] { shared.of_ds[stage].filled(); });
    }

    DEVICE void start_query_term(tile_sums &dq, unsigned use) const {
        shared.of_ds[use % 2].wait_full(use / 2);
        product::start_columns(dq, shared_address(shared.ds[use % 2]), PANEL_BYTES,
                               shared_address(shared.keys) + own * PANEL_BYTES, FUSED_TILE_BYTES);
    }

    DEVICE void give_query_term(const tile_sums &dq, unsigned use, int row) {
        as_warp([&] { shared.of_ds[use % 2].emptied(); });
        give_term([&](float *term) { store_panel(term, row, own, dq); });
    }

    // Each product runs beside the scalar work that follows its start. The queries' term is that of
    // the stage before, so that the consumers need not keep in step.
    template <bool FIRST>
    DEVICE void take_stage(const scoring &rules, int head, int distance, int query_row,
                           tile_sums (&dk)[PANELS], tile_sums (&dv)[PANELS]) {
        int stage = stages % 2;
        const handover &slot = shared.of_stages[stage];
        slot.wait_full(stages++ / 2);
        uint32_t queries = shared_address(shared.queries[stage]);
        uint32_t dy = shared_address(shared.dy[stage]);

        tile_sums p, dp, dq;
        product::start_dots(p, shared_address(shared.keys[own]), queries);
        product::start_dots(dp, shared_address(shared.values[own]), dy);
        product::template finish<1>(p);
        rules.adjust<true>(p, head, distance);
        each_sum([&](int n, int i) {
            p[n][i] = rules.weight(p[n][i], shared.log_sums[stage][sums_column(n, i)]);
        });
        tile_operand weights, ds;
        tile_round<T>(weights, p);
        product::start_mix(dv, weights, dy);
        product::template finish<1>(dp);
        each_sum([&](int n, int i) {
            dp[n][i] = p[n][i] * (dp[n][i] - shared.deltas[stage][sums_column(n, i)]);
        });
        tile_round<T>(ds, dp);
        if constexpr (!FIRST)
            start_query_term(dq, stages - 2);
        product::start_mix(dk, ds, queries);
        shared.of_ds[stage].wait_empty((stages - 1) / 2);
        share(ds, stage);
        if constexpr (!FIRST) {
            product::template finish<1>(dq);
            give_query_term(dq, stages - 2, query_row);
        }
        product::finish(dv);
        product::finish(dk);
        as_warp([&] { slot.emptied(); });
    }

    DEVICE void give_key_terms(int row, const tile_sums (&sums)[PANELS]) {
#pragma unroll 1
        for (int tile = 0; tile < 2; tile++)
            give_term([&](float *term) {
#pragma unroll
                for (int panel = 0; panel < PANELS && tile == own; panel++)
                    store_panel(term, row, panel, sums[panel]);
            });
    }

    DEVICE void run() {
        scoring rules(op);
        // The shuffle tells the compiler that the whole warp agrees.
        auto uniform = [](int value) { return __shfl_sync(ALL_LANES, value, 0); };
        for (unsigned items = 0;; items++) {
            shared.of_item.wait_full(items);
            const fused_item &item = shared.item;
            int steps = uniform(item.steps());
            if (steps == 0)
                return;
            int distance = item.keys > own * TILE ? item.distance - own * TILE : OUT_OF_SIGHT;
            distance = uniform(distance + item.tile(0) * TILE);
            int stride = uniform(item.in_tail ? -TILE : TILE), head = uniform(item.head);
            int query_row = item.query_row, key_row = item.key_row;

            tile_sums dk[PANELS] = {}, dv[PANELS] = {};
            take_stage<true>(rules, head, distance, query_row, dk, dv);
            while (--steps > 0)
                take_stage<false>(rules, head, distance += stride, query_row, dk, dv);
            tile_sums dq;
            start_query_term(dq, stages - 1);
            product::finish(dq);
            give_query_term(dq, stages - 1, query_row);
            as_warp([&] { shared.of_item.emptied(); });
            give_key_terms(key_row, dk);
            give_key_terms(key_row, dv);
        }
    }
};

#endif

template <typename T>
__global__
__launch_bounds__(THREADS,
                  1) void fused_hopper_kernel(const __grid_constant__ fused_arguments all) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto &shared = *reinterpret_cast<fused_memory *>(tile_memory());
    if (threadIdx.x == 0)
        shared.init();
    __syncthreads();
    int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        if (warp == WRITERS)
            run_loader(all, shared);
        else if (warp < WRITERS && lane_index() == 0)
            run_writer(all, shared, warp);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consumer<T>{all.back.forward, shared, group - 1}.run();
    }
#endif
}

} // namespace

// Besides its steps, an item costs a few for its start and its end. Those of one prefix all begin
// with the same queries, and so also wait for each other.
bool suits_fused_hopper(const attention &op) {
    constexpr int LEAST_MEAN_STEPS = 6, WAITING_WEIGHT = 4;
    if (op.head_size != FUSED_WIDTH)
        return false;
    int64_t steps = 0, needed = 0;
    for (int i = 0; i < op.segment_count; i++) {
        const segment &own = op.host_segments[i];
        if (own.length == 0)
            continue;
        if (op.window && own.past + own.length > op.window)
            return false;
        int64_t shared = key_blocks(own.past), blocks = key_blocks(own.length);
        steps += (shared + blocks) * divide_up(own.length, TILE) - blocks * (blocks - 1);
        needed += (shared + blocks) * LEAST_MEAN_STEPS + shared * shared * WAITING_WEIGHT;
    }
    return steps >= needed;
}

// After the deltas, `scratch` has the turns and the count of items, and it ends with the sums.
gradient_sums backward_fused_hopper(cuda_context *context, const attention_backward &back) {
    constexpr int LINE = 32; // floats
    const attention &op = back.forward;
    int64_t head_rows = op.rows * (op.heads + 2 * op.kv_heads);
    int *turns = reinterpret_cast<int *>(back.scratch + op.rows * op.heads);
    int last_blocks = key_blocks(op.host_segments[op.segment_count - 1]);
    fused_arguments all = {
        .back = back,
        .sums = {back.scratch + head_rows * ATTENTION_SCRATCH_EXTRA / LINE * LINE},
        .turns = turns,
        .taken = reinterpret_cast<unsigned *>(turns + head_rows),
        // About two items for each multiprocessor.
        .tail_heads = static_cast<int>(
            smaller(op.heads, divide_up(2 * context->processors, last_blocks + 4)))};
    context->zero(context, turns, (head_rows + 1) * sizeof(int));
    if (map_heads(context, &all.qkv, op, op.qkv, qkv_heads(op)) &&
        map_heads(context, &all.dy, op, back.dy, op.heads))
        cuda_launch(context, FOR_DTYPE(context, fused_hopper_kernel),
                    {dim3(context->processors), THREADS, sizeof(fused_memory)}, all);
    return all.sums;
}
