// The gradients of keys and values for wide heads on Hopper. backward.cu has the mathematics.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/keys.cuh"
#include "cuda/attention/pipeline.cuh"

namespace {

constexpr int CONSUMERS = 2; // of an upper tile of keys and a lower one

using key_slot = slot<CONSUMERS * TILE>;

// The note of an item's first stages.
struct key_item {
    int row, rows; // no rows means that no item follows
    int kv_head, term;
};

// The note of each of its others.
struct query_stage {
    int head, distance; // from the upper tile of keys
    int consumers;      // that take it: the lower tile may be past these queries or their prefix
    int last;           // of the item
};

struct alignas(16) key_note {
    float log_sums[TILE], deltas[TILE];
    union {
        key_item item;
        query_stage queries;
    };
};

using key_pipeline = pipeline<CONSUMERS, 5, key_note>;

struct key_memory {
    char own[CONSUMERS][2][TILE_BYTES<WIDE>]; // keys and values
    key_pipeline::memory ring;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// An item fills a stage with the keys and values of each consumer, and then one with each tile of
// queries and of `dy`. With `prefixes`, the items cover the slots in two layers, of which the first
// takes only the shared prefixes: see `in_shared_prefix`.
template <typename T>
DEVICE void produce_keys(const attention_backward &back, int terms, int layer_items, bool prefixes,
                         key_pipeline &ring, unsigned *taken) {
    const attention &op = back.forward;
    ring.each_item(layer_items * (1 + prefixes), taken, [&](int number) {
        int term = number % terms, kv_head = number / terms % op.kv_heads;
        key_slot at(op, number % layer_items / terms / op.kv_heads);
        if (at.empty() || (prefixes && in_shared_prefix(op, at) != (number < layer_items)))
            return;
        key_item item = {at.own.start + at.first, at.own.length - at.first, kv_head, term};
#pragma unroll 1
        for (int down = 0; down < CONSUMERS * TILE; down += TILE)
            ring.fill([&] {
#pragma unroll 1
                for (int half = 0; half < 2; half++)
                    tile_load<WIDE, WARPGROUP>(ring.tile(half),
                                               qkv_at<T>(op, op.qkv, item.row + down,
                                                         op.heads + half * op.kv_heads + kv_head),
                                               opaque(qkv_stride(op)), item.rows - down,
                                               op.head_size);
                if (threadIdx.x == 0)
                    ring.note().item = item;
            });

        int group = op.heads / op.kv_heads;
        query_walk walk(op, at, scoring(op).window, kv_head * group + group * term / terms,
                        kv_head * group + group * (term + 1) / terms);
        for (bool more = true; more;)
            ring.fill([&] {
                key_note &note = ring.note();
                load_queries<T, WIDE>(back, walk, ring.tile(0), ring.tile(1), note.log_sums,
                                      note.deltas);
                bool sees_lower = walk.index == at.index ? walk.distance() > 0
                                                         : walk.in.past > walk.key_position + TILE;
                query_stage queries = {walk.head, walk.distance(), 1 + sees_lower};
                more = walk.advance();
                queries.last = !more;
                if (threadIdx.x == 0)
                    note.queries = queries;
            });
    });
    ring.fill([&] {
        if (threadIdx.x == 0)
            ring.note().item = {};
    });
}

// Moves a consumer's keys and values out of the ring, where they would hold up the producer. Each
// warp copies its own rows, which are all that it has read or written of `own` so far.
DEVICE void take_keys(key_pipeline &ring, int consumer, char *own) {
    ring.skip(consumer);
    ring.wait();
    const char *from = ring.shared.tiles[ring.stage][0];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < 2 * WIDE_PANELS; panel++)
#pragma unroll
        for (int byte = 0; byte < STEP * PANEL_ROW_BYTES; byte += WARP * sizeof(uint4)) {
            int at = panel * PANEL_BYTES + warp_row() * PANEL_ROW_BYTES + byte +
                     lane_index() * sizeof(uint4);
            *reinterpret_cast<uint4 *>(own + at) = *reinterpret_cast<const uint4 *>(from + at);
        }
    ring.release();
    async_proxy_fence();
    ring.meet();
    ring.skip(CONSUMERS - 1 - consumer);
}

// Scores are transposed here, with a row for each key.
template <typename T>
DEVICE void sum_key_gradients(const attention_backward &back, key_terms terms, key_item item,
                              int consumer, key_pipeline &ring, char *own) {
    using product = products<T, WIDE, true>;
    const attention &op = back.forward;
    scoring rules(op);
    take_keys(ring, consumer, own);
    uint32_t keys = shared_address(own), values = keys + TILE_BYTES<WIDE>;

    tile_sums dk[WIDE_PANELS] = {}, dv[WIDE_PANELS] = {};
    for (bool more = true; more; ring.release()) {
        ring.wait();
        const key_note &note = ring.note();
        query_stage queries = note.queries;
        // The shuffles tell the compiler that the whole warp agrees.
        more = !__shfl_sync(ALL_LANES, queries.last, 0);
        if (consumer >= __shfl_sync(ALL_LANES, queries.consumers, 0))
            continue;

        tile_sums p, dp;
        async_proxy_fence();
        product::start_dots(p, keys, ring.tile(0));
        product::start_dots(dp, values, ring.tile(1));
        product::template finish<1>(p);
        rules.adjust<true>(p, queries.head, queries.distance - consumer * TILE);
        each_sum([&](int n, int i) {
            p[n][i] = rules.weight(p[n][i], note.log_sums[sums_column(n, i)]);
        });
        tile_operand weights, ds;
        tile_round<T>(weights, p);
        product::start_mix(dv, weights, ring.tile(1));
        product::template finish<1>(dp);
        each_sum([&](int n, int i) {
            dp[n][i] = p[n][i] * (dp[n][i] - note.deltas[sums_column(n, i)]);
        });
        tile_round<T>(ds, dp);
        product::start_mix(dk, ds, ring.tile(0));
        product::finish(dv);
        product::finish(dk);
    }
    ring.meet();

    int row = item.row + consumer * TILE, rows = item.rows - consumer * TILE;
    int head = op.heads + item.kv_head;
    store_key_sums<T>(back, terms, item.term, row, rows, head, dk, 1 / rules.root, own);
    store_key_sums<T>(back, terms, item.term, row, rows, head + op.kv_heads, dv, 1,
                      own + TILE_BYTES<WIDE>);
}

#endif

template <typename T>
__global__ __launch_bounds__(key_pipeline::THREADS, 1) void key_hopper_kernel(
    const __grid_constant__ attention_backward back, key_terms terms, int layer_items,
    bool prefixes, unsigned *taken) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto &shared = *reinterpret_cast<key_memory *>(tile_memory());
    key_pipeline ring = {shared.ring};
    ring.run([&] { produce_keys<T>(back, terms.count, layer_items, prefixes, ring, taken); },
             [&](int consumer) {
                 for (;;) {
                     ring.wait();
                     key_item item = ring.note().item;
                     if (item.rows == 0)
                         return;
                     sum_key_gradients<T>(back, terms, item, consumer, ring,
                                          shared.own[consumer][0]);
                 }
             });
#endif
}

} // namespace

void backward_keys_hopper(cuda_context *context, const attention_backward &back, key_terms terms,
                          bool prefixes) {
    int layer_items = key_slot::count(back.forward) * back.forward.kv_heads * terms.count;
    cuda_launch(context, FOR_DTYPE(context, key_hopper_kernel),
                key_pipeline::shape(context, layer_items * (1 + prefixes), sizeof(key_memory)),
                back, terms, layer_items, prefixes, context->counters);
}
