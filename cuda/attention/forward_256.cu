// The forward pass for heads wider than 128, with the arithmetic of forward.cu.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/merged_partitions.cuh"
#include "cuda/attention/query_stream.cuh"

namespace {

template <bool HOPPER> using forward_stream = tile_stream<HOPPER, 1>;
template <typename T, bool HOPPER>
using forward_source = key_source<T, forward_stream<HOPPER>, CACHED_KEYS>;

// Shared memory has no room for the merged sums either, so they are in local memory.
struct local_quads {
    float4 *quads;

    // The compiler cannot see through the pointer, and so does not move the array to registers.
    DEVICE explicit local_quads(float4 *local) : quads(local) {
        asm volatile("" : "+l"(quads));
    }

    DEVICE float4 &operator()(int quad) const {
        return quads[quad];
    }
};

template <typename T, bool HOPPER>
__global__ __launch_bounds__(forward_stream<HOPPER>::THREADS,
                             1) void forward_256_kernel(const __grid_constant__ attention op) {
    if constexpr (IS_COMPILED<HOPPER>) {
        using product = products<T, WIDEST, HOPPER>;
        forward_stream<HOPPER> stream;
        forward_source<T, HOPPER> source(op);
        if (source.at.empty())
            return;
        source.load_own(0);
        stream.start(source);
        scoring rules(op);
        int group = stream.group();
        query_tile own = source.top.below(group * TILE);
        char *queries = stream.own(group, 0);

        float4 local[WIDEST / 8];
        merged_partitions<WIDEST_PANELS, local_quads> merged = {local_quads(local)};
        tile_sums sums[WIDEST_PANELS] = {};
        row_weights running[2];
        for (int tile = source.first;;) {
            tile_sums scores;
            tile_operand weights;
            float factors[2];
            product::start_dots(scores, shared_address(queries), stream.next(source));
            stream.refill(source);
            product::finish(scores);
            rules.adjust(scores, own.head, own.position - tile * TILE);
            weigh_tile(rules, scores, running, factors);
            tile_round<T>(weights, scores);
            rescale(sums, factors);
            product::start_mix(sums, weights, stream.next(source));
            stream.refill(source);
            product::finish(sums);
            if (++tile > source.last)
                break;
            if (tile % PARTITION_TILES == 0)
                merged.take(sums, running);
        }
        merged.merge(sums, running);
        own.store<T>(op, sums, merged.weights, queries);
    }
}

template <typename T, bool HOPPER> void launch(cuda_context *context, const attention &op) {
    cuda_launch(context, forward_256_kernel<T, HOPPER>, forward_source<T, HOPPER>::shape(op), op);
}

} // namespace

void forward_256(cuda_context *context, const attention &op) {
    FOR_GENERATION(context, launch)(context, op);
}
