// The forward pass for wide heads on Hopper, with the arithmetic of forward.cu.
#include "cuda/attention/hopper.cuh"
#include "cuda/attention/query_pipeline.cuh"

namespace {

template <typename T> using forward_pipeline = query_pipeline<T, 3, 4, false>;

template <typename T> struct forward_memory {
    char merged_sums[forward_pipeline<T>::CONSUMERS][2 * TILE_BYTES<WIDE>];
    typename forward_pipeline<T>::memory ring;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The partitions that a consumer has finished. Registers have no room for their sums. A warp keeps
// its own in the bytes that its rows would have in a tile, so the outputs can leave through them.
struct merged_partitions {
    char *memory;
    row_weights weights[2];
    bool any = false;

    DEVICE float4 &sums_at(int panel, int n) const {
        constexpr int PANEL_QUADS = STEP * PANEL_ROW_BYTES / (WARP * sizeof(float4));
        int quad = panel * TILE / 8 + n;
        char *rows = memory + quad / PANEL_QUADS * PANEL_BYTES + warp_row() * PANEL_ROW_BYTES;
        return reinterpret_cast<float4 *>(rows)[quad % PANEL_QUADS * WARP + lane_index()];
    }

    // Leaves in `sums` those of all the partitions so far.
    DEVICE void merge(tile_sums (&sums)[WIDE_PANELS], const row_weights (&next)[2]) {
        partition_merge upper(weights[0], next[0].of_all_lanes());
        partition_merge lower(weights[1], next[1].of_all_lanes());
        if (!any)
            return;
#pragma unroll
        for (int quad = 0; quad < WIDE / 8; quad++) {
            float4 earlier = sums_at(quad / 8, quad % 8);
            float *four = sums[quad / 8][quad % 8];
            four[0] = upper.sum(earlier.x, four[0]);
            four[1] = upper.sum(earlier.y, four[1]);
            four[2] = lower.sum(earlier.z, four[2]);
            four[3] = lower.sum(earlier.w, four[3]);
        }
    }

    // Leaves zeros in `sums`.
    DEVICE void keep(tile_sums (&sums)[WIDE_PANELS]) {
        any = true;
#pragma unroll
        for (int quad = 0; quad < WIDE / 8; quad++) {
            float *four = sums[quad / 8][quad % 8];
            sums_at(quad / 8, quad % 8) = {four[0], four[1], four[2], four[3]};
            four[0] = four[1] = four[2] = four[3] = 0;
        }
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

    merged_partitions merged = {memory};
    tile_sums sums[WIDE_PANELS] = {};
    row_weights running[2];
    for (;;) {
        tile_sums scores;
        tile_operand weights;
        float factors[2];
        ring.wait();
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
        if (tile % PARTITION_TILES == 0) {
            merged.merge(sums, running);
            merged.keep(sums);
            running[0] = running[1] = {};
        }
    }
    merged.merge(sums, running);
    __syncwarp();
    own.store<T>(op, sums, merged.weights, memory);
}

#endif

template <typename T>
__global__ __launch_bounds__(forward_pipeline<T>::THREADS,
                             1) void forward_hopper_kernel(const __grid_constant__ attention op,
                                                           unsigned *taken) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto &shared = *reinterpret_cast<forward_memory<T> *>(tile_memory());
    forward_pipeline<T> ring = {{shared.ring}};
    ring.run([&] { ring.produce(op, nullptr, taken); },
             [&](int consumer) {
                 ring.consume(op, consumer, [&](const query_tile &own, int first_streamed) {
                     attend(op, ring, consumer, own, first_streamed, shared.merged_sums[consumer]);
                 });
             });
#endif
}

template <typename T> void launch(cuda_context *context, const attention &op) {
    using ring = forward_pipeline<T>;
    cuda_launch(context, forward_hopper_kernel<T>,
                ring::shape(context, ring::items(op), sizeof(forward_memory<T>)), op,
                context->counters);
}

} // namespace

void forward_hopper(cuda_context *context, const attention &op) {
    FOR_DTYPE(context, launch)(context, op);
}
