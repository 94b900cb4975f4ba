// The gradients of queries for wide heads on Hopper. backward.cu has the mathematics.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/query_pipeline.cuh"

namespace {

template <typename T> using backward_pipeline = query_pipeline<T, 2, 6, true>;

template <typename T> struct query_memory {
    char spare[backward_pipeline<T>::CONSUMERS][TILE_BYTES<WIDE>];
    typename backward_pipeline<T>::memory ring;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <typename T>
DEVICE void sum_query_gradients(const attention_backward &back, backward_pipeline<T> &ring,
                                int consumer, const query_tile &own, int first_streamed,
                                char *spare) {
    using product = products<T, WIDE, true>;
    const attention &op = back.forward;
    scoring rules(op);
    float log_sums[2], deltas[2];
    own.load_rows(log_sums, op, op.log_sums);
    own.load_rows(deltas, op, back.scratch);
    held_tile<WIDE> queries = ring.take_array(consumer), dy = ring.take_array(consumer);

    int first = rules.first_tile(own.position), last = own.last_key_tile();
    ring.skip(first - first_streamed);
    tile_sums dq[WIDE_PANELS] = {};
    for (int tile = first; tile <= last; tile++) {
        tile_sums p, dp;
        ring.wait_for_keys(own, tile);
        product::start_dots(p, queries, ring.tile(0));
        product::start_dots(dp, dy, ring.tile(1));
        product::template finish<1>(p);
        rules.adjust(p, own.head, own.position - tile * TILE);
        each_sum([&](int n, int i) { p[n][i] = rules.weight(p[n][i], log_sums[i / 2]); });
        product::pin(p);
        product::finish(dp);
        each_sum([&](int n, int i) { p[n][i] *= dp[n][i] - deltas[i / 2]; });
        tile_operand ds;
        tile_round<T>(ds, p);
        product::start_mix(dq, ds, ring.tile(0));
        product::finish(dq);
        ring.release();
    }
    own.store_gradient<T>(back, dq, spare);
}

#endif

template <typename T>
__global__ __launch_bounds__(backward_pipeline<T>::THREADS, 1) void query_hopper_kernel(
    const __grid_constant__ attention_backward back, const __grid_constant__ query_maps maps,
    unsigned *taken) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto &shared = *reinterpret_cast<query_memory<T> *>(tile_memory());
    backward_pipeline<T> ring = {{shared.ring}};
    ring.run([&] { ring.produce(back.forward, maps, taken); },
             [&](int consumer) {
                 ring.consume(back.forward, consumer,
                              [&](const query_tile &own, int first_streamed) {
                                  sum_query_gradients(back, ring, consumer, own, first_streamed,
                                                      shared.spare[consumer]);
                              });
             });
#endif
}

template <typename T> void launch(cuda_context *context, const attention_backward &back) {
    using ring = backward_pipeline<T>;
    query_maps maps = {};
    if (map_queries(context, &maps, back.forward, back.dy))
        cuda_launch(context, query_hopper_kernel<T>,
                    ring::shape(context, ring::items(back.forward), sizeof(query_memory<T>)), back,
                    maps, context->counters);
}

} // namespace

void backward_queries_hopper(cuda_context *context, const attention_backward &back) {
    FOR_DTYPE(context, launch)(context, back);
}
