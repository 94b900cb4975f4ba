// The forward pass for wide heads on Hopper, with the arithmetic of forward.cu.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/merged_partitions.cuh"
#include "cuda/attention/query_pipeline.cuh"

namespace {

template <typename T> using forward_pipeline = query_pipeline<T, 3, 4, false>;

template <typename T> struct forward_memory {
    char merged_sums[forward_pipeline<T>::CONSUMERS][2 * TILE_BYTES<WIDE>];
    typename forward_pipeline<T>::memory ring;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A warp keeps its merged sums in the bytes that its rows would have in a tile, so the outputs can
// leave through them.
struct shared_quads {
    char *memory;

    DEVICE float4 &operator()(int quad) const {
        constexpr int PANEL_QUADS = STEP * PANEL_ROW_BYTES / (WARP * sizeof(float4));
        char *rows = memory + quad / PANEL_QUADS * PANEL_BYTES + warp_row() * PANEL_ROW_BYTES;
        return reinterpret_cast<float4 *>(rows)[quad % PANEL_QUADS * WARP + lane_index()];
    }
};

template <typename T>
DEVICE void attend(const attention &op, forward_pipeline<T> &ring, int consumer,
                   const query_tile &own, int first_streamed, char *memory) {
    using product = products<T, WIDE, true>;
    scoring rules(op);
    held_tile<WIDE> queries = ring.take_array(consumer);
    int tile = rules.first_tile(own.position), last = own.last_key_tile();
    ring.skip(tile - first_streamed);

    merged_partitions<WIDE_PANELS, shared_quads> merged = {{memory}};
    tile_sums sums[WIDE_PANELS] = {};
    row_weights running[2];
    for (;;) {
        tile_sums scores;
        tile_operand weights;
        float factors[2];
        ring.wait_for_keys(own, tile);
        product::start_dots(scores, queries, ring.tile(0));
        product::finish(scores);
        rules.adjust(scores, own.head, own.position - tile * TILE);
        weigh_tile(rules, scores, running, factors);
        tile_round<T>(weights, scores);
        rescale(sums, factors);
        product::start_mix(sums, weights, ring.tile(1));
        product::finish(sums);
        ring.release();
        if (++tile > last)
            break;
        if (tile % PARTITION_TILES == 0)
            merged.take(sums, running);
    }
    merged.merge(sums, running);
    __syncwarp();
    own.store<T>(op, sums, merged.weights, memory);
}

#endif

template <typename T>
__global__ __launch_bounds__(forward_pipeline<T>::THREADS,
                             1) void forward_hopper_kernel(const __grid_constant__ attention op,
                                                           const __grid_constant__ query_maps maps,
                                                           unsigned *taken) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto &shared = *reinterpret_cast<forward_memory<T> *>(tile_memory());
    forward_pipeline<T> ring = {{shared.ring}};
    ring.run([&] { ring.produce(op, maps, taken); },
             [&](int consumer) {
                 ring.consume(op, consumer, [&](const query_tile &own, int first_streamed) {
                     attend(op, ring, consumer, own, first_streamed, shared.merged_sums[consumer]);
                 });
             });
#endif
}

template <typename T> void launch(cuda_context *context, const attention &op) {
    using ring = forward_pipeline<T>;
    query_maps maps = {};
    if (map_queries(context, &maps, op, nullptr))
        cuda_launch(context, forward_hopper_kernel<T>,
                    ring::shape(context, ring::items(op), sizeof(forward_memory<T>)), op, maps,
                    context->counters);
}

} // namespace

void forward_hopper(cuda_context *context, const attention &op) {
    FOR_DTYPE(context, launch)(context, op);
}
