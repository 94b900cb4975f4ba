// Products of many rows on Hopper, with the activation or its gradient applied on the way out.
//
// A block stays on its multiprocessor and takes one tile of the output after another. One thread
// streams the operands through a ring of stages. Two warpgroups multiply them, round the sums into
// shared memory and start on the next tile, while the remaining warps, the epilogue, take the
// rounded tile to memory. Two blocks, one above the other, form a cluster, and each fetches half of
// the weights for both.
//
// Adapters are a second product through the same ring: all of `low_rank`, times each half's b with
// zeros in the place of the other adapters' ranks.
#include "cuda/linear/persistent.cuh"

#include "cuda/linear/adapters.cuh"
#include "cuda/linear/persistent_epilogue.cuh"
#include "cuda/linear/persistent_instructions.cuh"
#include "cuda/tensor_map.cuh"

using namespace persistent;

namespace {

constexpr int STAGES = 3, LINE_BYTES = SLAB * 2;
constexpr int MULTIPLYING_WARPS = 8, EPILOGUE_WARPS = 3;
constexpr int THREADS = (MULTIPLYING_WARPS + EPILOGUE_WARPS + 1) * WARP;

// The widths of half a tile. The second is the most that registers hold, and may save a wave.
constexpr int USUAL_HALF = 128, WIDE_HALF = 136;

// Backward, a half of the weights is two panels, each of a slab of lines.
template <int HALF> struct stage {
    char left[ROWS * LINE_BYTES];
    char weights[2][HALF * LINE_BYTES];
};

template <int HALF> struct alignas(1024) block_memory {
    stage<HALF> stages[STAGES];
    staged_tile<HALF> tile;
    uint64_t landed[STAGES];
    uint64_t empty[STAGES]; // once the whole cluster has read the stage
    uint64_t tile_written, tile_read;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int PANEL_BYTES = SLAB * LINE_BYTES;

struct ring_place {
    int stage = 0, lap = 0;

    DEVICE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            lap ^= 1;
        }
    }
};

DEVICE void arrive_as_warp(uint64_t &barrier) {
    __syncwarp();
    if (threadIdx.x % WARP == 0)
        barrier_arrive(shared_address(&barrier));
}

template <typename T, int HALF, bool BACKWARD> struct block {
    // One instruction takes at most 256 columns.
    static constexpr int GROUPS = 2 * HALF / 8, PIECES = HALF > 128 ? 2 : 1;
    using sums_array = uint32_t[PIECES][GROUPS / PIECES][4];
    const arguments &in;
    block_memory<HALF> &memory;

    DEVICE bool halves_are_parts() const {
        return !BACKWARD && activation_is_gated(in.kind);
    }

    // From the first half's first output to the second's.
    DEVICE int half_distance() const {
        return halves_are_parts() ? in.width : HALF;
    }

    DEVICE int tile_count() const {
        return (in.row_tiles * in.column_tiles - blockIdx.x - 1) / gridDim.x + 1;
    }

    // Tiles are numbered down the columns of a band of rows, which stays in L2 meanwhile.
    DEVICE corner tile_at(int index) const {
        constexpr int BAND = 8; // clusters' tiles
        int number = blockIdx.x + index * gridDim.x, in_band = BAND * in.column_tiles;
        int top = number / in_band * BAND, rest = number % in_band;
        int height = min(BAND, in.row_tiles - top);
        return {((top + rest % height) * CLUSTER + int(blockIdx.y)) * ROWS,
                rest / height * (halves_are_parts() ? HALF : 2 * HALF)};
    }

    DEVICE void fetch_stage(stage<HALF> &to, uint32_t landed, corner tile, int slab) const {
        int half = blockIdx.y, output = tile.column + half * half_distance();
        uint32_t left = shared_address(to.left), weights = shared_address(to.weights[half]);
        uint64_t policy = cache_policy(in.row_tiles == 1);
        if (BACKWARD) {
            for (int panel = 0; panel < HALF / SLAB; panel++)
                box_copy_to_pair(weights + panel * PANEL_BYTES, in.weights, slab * SLAB,
                                 output + panel * SLAB, landed, policy);
            box_copy(left, in.left, tile.row, slab * SLAB, landed);
        } else if (slab < in.slabs) {
            box_copy_to_pair(weights, in.weights, output, slab * SLAB, landed, policy);
            box_copy(left, in.left, tile.row, slab * SLAB, landed);
        } else {
            int rank = (slab - in.slabs) * SLAB;
            box_copy_to_pair(weights, in.b[half], halves_are_parts() ? tile.column : output,
                             rank - in.first_ranks[half], landed, policy);
            box_copy(left, in.low_rank, tile.row, rank, landed);
        }
    }

    // By one thread.
    DEVICE void fetch() const {
        map_prefetch(in.left);
        dependency_wait();
        ring_place at;
        for (int index = 0, count = tile_count(); index < count; index++) {
            corner tile = tile_at(index);
            for (int slab = 0; slab < in.slabs + in.update_slabs; slab++, at.advance()) {
                uint32_t landed = shared_address(&memory.landed[at.stage]);
                barrier_wait(shared_address(&memory.empty[at.stage]), at.lap ^ 1);
                barrier_expect(landed, sizeof(stage<HALF>));
                fetch_stage(memory.stages[at.stage], landed, tile, slab);
            }
        }
    }

    // Makes the sums of the next `slabs` stages. While one warpgroup waits, the other multiplies.
    DEVICE void multiply(sums_array &sums, ring_place &at, int slabs, int warp) const {
        // A descriptor counts in 16 bytes, and must not have the block's place in its cluster.
        constexpr int LEFT_STEP = 2, WEIGHTS_STEP = BACKWARD ? LINE_BYTES : 2;
        constexpr uint64_t NEXT_PANEL = BACKWARD ? PANEL_BYTES / 16 << 16 : 0;
        auto describe = [](const char *lines) {
            return tile_descriptor(shared_address(lines) % (256 * KIB));
        };
        unsigned lane = threadIdx.x % WARP;
        for (auto &piece : sums)
            wgmma_pin(piece);
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, at.advance()) {
            const stage<HALF> &from = memory.stages[at.stage];
            uint64_t left = describe(from.left + warp / 4 * 64 * LINE_BYTES);
            barrier_wait(shared_address(&memory.landed[at.stage]), at.lap);
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < SLAB / 16; step++)
#pragma unroll
                for (int piece = 0; piece < PIECES; piece++)
                    wgmma_step<T, BACKWARD>(sums[piece], left + step * LEFT_STEP,
                                            describe(from.weights[piece]) + NEXT_PANEL +
                                                step * WEIGHTS_STEP,
                                            slab + step > 0);
            wgmma_commit();
            wgmma_wait<0>();
            if (lane < CLUSTER)
                barrier_arrive_in(shared_address(&memory.empty[at.stage]), lane);
        }
        for (auto &piece : sums)
            wgmma_pin(piece);
    }

    // Rounds a warp's sums into the tile, 16 columns at a time. Before that, addends(pairs, first,
    // address) may put something to add in `pairs`, for the groups from `first` on, and say so.
    template <typename Addends>
    DEVICE void write_tile(const sums_array &sums, Addends addends) const {
        int lane = threadIdx.x % WARP, row = threadIdx.x / WARP * 16 + lane % 16;
        uint32_t start = shared_address(&memory.tile[row][lane / 16]);
#pragma unroll
        for (int first = 0; first < GROUPS; first += 2) {
            uint32_t pairs[4], address = start + first * sizeof(uint4);
            bool added = addends(pairs, first, address);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int group = first + i / 2, each = GROUPS / PIECES;
                const uint32_t *bits = sums[group / each][group % each] + i % 2 * 2;
                float2 y = {__uint_as_float(bits[0]), __uint_as_float(bits[1])};
                if (added) {
                    float2 addend = pair_widen<T>(pairs[i]);
                    y = {y.x + addend.x, y.y + addend.y};
                }
                pairs[i] = pair_round<T>(y.x, y.y);
            }
            store_matrices(address, pairs);
        }
    }

    DEVICE void write_biased_tile(const sums_array &sums, corner tile) const {
        int start = tile.column + threadIdx.x % 4 * 2;
        int last = (halves_are_parts() ? 2 : 1) * in.width - 2;
        write_tile(sums, [&](uint32_t(&pairs)[4], int first, uint32_t) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int group = first + i, each = GROUPS / 2;
                int output = min(start + group % each * 8 + group / each * half_distance(), last);
                pairs[2 * i] = pairs[2 * i + 1] =
                    static_cast<const uint32_t *>(in.bias)[output / 2];
            }
            return true;
        });
    }

    DEVICE void make_tiles(int warp) const {
        sums_array sums = {};
        ring_place at;
        for (int index = 0, count = tile_count(); index < count; index++) {
            multiply(sums, at, in.slabs, warp);
            barrier_wait(shared_address(&memory.tile_read), (index & 1) ^ 1);
            if (!BACKWARD && in.bias)
                write_biased_tile(sums, tile_at(index));
            else
                write_tile(sums, [](uint32_t(&)[4], int, uint32_t) { return false; });
            if (!BACKWARD && in.update_slabs) {
                multiply(sums, at, in.update_slabs, warp);
                write_tile(sums, [](uint32_t(&pairs)[4], int, uint32_t address) {
                    load_matrices(pairs, address);
                    return true;
                });
            }
            arrive_as_warp(memory.tile_written);
        }
    }

    // The epilogue of the tiles from `first` to `end`.
    DEVICE void finish_tiles(int first, int end, int thread, int threads) const {
        for (int index = first; index < end; index++) {
            corner tile = tile_at(index);
            barrier_wait(shared_address(&memory.tile_written), index & 1);
            if constexpr (BACKWARD)
                activate_tile_backward<T, HALF>(in, memory.tile, tile, thread, threads);
            else if (halves_are_parts())
                activate_tile<T, HALF, true>(in, memory.tile, tile, thread, threads);
            else
                activate_tile<T, HALF, false>(in, memory.tile, tile, thread, threads);
            arrive_as_warp(memory.tile_read);
        }
    }
};

#endif

template <typename T, int HALF, bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 1)
    persistent_kernel(const __grid_constant__ arguments in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char shared[];
    auto &memory = *reinterpret_cast<block_memory<HALF> *>(shared);
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++) {
            barrier_init(shared_address(&memory.landed[i]), 1);
            barrier_init(shared_address(&memory.empty[i]), CLUSTER * MULTIPLYING_WARPS);
        }
        barrier_init(shared_address(&memory.tile_written), MULTIPLYING_WARPS);
        barrier_init(shared_address(&memory.tile_read), EPILOGUE_WARPS);
    }
    cluster_meet();
    __syncthreads();
    dependency_trigger();

    block<T, HALF, BACKWARD> self = {in, memory};
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), last = self.tile_count() - 1;
    if (warp == MULTIPLYING_WARPS + EPILOGUE_WARPS) {
        if (threadIdx.x % WARP == 0)
            self.fetch();
        return;
    }
    dependency_wait();
    if (warp < MULTIPLYING_WARPS)
        self.make_tiles(warp);
    else
        self.finish_tiles(0, last, threadIdx.x - MULTIPLYING_WARPS * WARP, EPILOGUE_WARPS * WARP);
    // With nothing left to multiply, all warps share the last epilogue.
    self.finish_tiles(last, last + 1, threadIdx.x, (MULTIPLYING_WARPS + EPILOGUE_WARPS) * WARP);
    cluster_meet(); // a block may not end while the other can still arrive at its barriers
#endif
}

struct matrix {
    const void *data;
    int64_t rows, columns, stride;
};

// A box is a slab of each of its rows.
bool map_matrix(cuda_context *context, CUtensorMap *map, matrix m, int box_rows) {
    return map_tensor(context, map, m.data,
                      {.dimensions = 2,
                       .sizes = {cuuint64_t(m.columns), cuuint64_t(m.rows)},
                       .stride_bytes = {cuuint64_t(2 * m.stride)},
                       .box = {SLAB, cuuint32_t(box_rows)}});
}

// A half that has no adapter is given the first's b, at ranks that `low_rank` does not reach.
bool map_adapters(cuda_context *context, const linear &op, int half_columns, arguments *in) {
    const linear_adapters &adapters = *op.adapters;
    int rank = adapters.rank, stacked = stacked_rank(adapters);
    in->update_slabs = blocks_for(stacked, SLAB);
    for (int half = 0; half < 2; half++) {
        int output = half % linear_parts(op) * in->width;
        const void *b = adapters.items[0].b;
        in->first_ranks[half] = in->update_slabs * SLAB;
        for (int i = 0; i < adapters.count; i++)
            if (const linear_adapter &adapter = adapters.items[i]; covers(adapter, output)) {
                b = skip_columns(adapter.b, int64_t{output - adapter.first} * rank);
                in->first_ranks[half] = i * rank;
            }
        if (!map_matrix(context, &in->b[half], {b, in->width, rank, rank}, half_columns))
            return false;
    }
    return map_matrix(context, &in->low_rank, {adapters.low_rank, op.rows, stacked, stacked}, ROWS);
}

// The share of the device's time that would go to the product's own rows and columns.
double utilization(const cuda_context *context, int64_t rows, int columns, int half_columns) {
    int64_t clusters = context->processors / CLUSTER;
    int64_t tiles = divide_up(rows, CLUSTER * ROWS) * divide_up(columns, 2 * half_columns);
    return double(rows * columns) /
           double(round_up(tiles, clusters) * CLUSTER * ROWS * 2 * half_columns);
}

// Below this, cuBLASLt's choice of tiles gains more than a pass over the result costs.
constexpr double MIN_UTILIZATION = 0.85;

int half_for(const cuda_context *context, const linear &op) {
    constexpr double WIDE_COST = 1.05; // its two instructions each read x
    return utilization(context, op.rows, op.outputs, WIDE_HALF) >
                   WIDE_COST * utilization(context, op.rows, op.outputs, USUAL_HALF)
               ? WIDE_HALF
               : USUAL_HALF;
}

// A half must have one adapter at most, whose steps of the rank are those of a separate product.
bool takes_adapters(const linear &op) {
    int width = op.outputs / linear_parts(op);
    for (int i = 0; i < op.adapters->count; i++)
        if (op.adapters->items[i].first % width || op.adapters->items[i].outputs % width)
            return false;
    return op.adapters->rank % RANK_STEP == 0;
}

template <int HALF, bool BACKWARD> void launch(cuda_context *context, arguments in, int parts) {
    in.row_tiles = blocks_for(in.rows, CLUSTER * ROWS);
    in.column_tiles = blocks_for(in.width, 2 * HALF / parts);
    unsigned clusters = smaller(context->processors / CLUSTER, in.row_tiles * in.column_tiles);
    cuda_launch(context, FOR_DTYPE(context, persistent_kernel, HALF, BACKWARD),
                {dim3(clusters, CLUSTER), THREADS, sizeof(block_memory<HALF>), true, CLUSTER}, in);
}

} // namespace

bool suits_persistent(const cuda_context *context, const linear &op) {
    if (!context->hopper || op.inputs == 0 || op.scale != 1 || op.accumulate || op.wide ||
        op.y_stride != op.outputs || (op.adapters && !takes_adapters(op)))
        return false;
    // cuBLASLt applies a ReLU itself.
    bool saves_pass =
        op.adapters || (op.activation != ACTIVATION_NONE && op.activation != ACTIVATION_RELU);
    return saves_pass &&
           utilization(context, op.rows, op.outputs, half_for(context, op)) >= MIN_UTILIZATION;
}

void linear_persistent(cuda_context *context, const linear &op) {
    bool activated = op.activation != ACTIVATION_NONE;
    bool both = activated && !op.y_is_scratch && op.y != op.activated;
    int half = half_for(context, op), parts = linear_parts(op);
    arguments in = {.slabs = int(blocks_for(op.inputs, SLAB)),
                    .rows = int(op.rows),
                    .width = op.outputs / parts,
                    .kind = op.activation,
                    .bias = op.bias,
                    .unactivated = both ? op.y : nullptr,
                    .result = activated ? op.activated : op.y};
    if (map_matrix(context, &in.left, {op.x, op.rows, op.inputs, op.inputs}, ROWS) &&
        map_matrix(context, &in.weights, {op.weight, op.outputs, op.inputs, op.inputs}, half) &&
        (!op.adapters || map_adapters(context, op, half, &in)))
        (half == WIDE_HALF ? launch<WIDE_HALF, false> : launch<USUAL_HALF, false>)(context, in,
                                                                                   parts);
}

bool suits_persistent(const cuda_context *context, const linear_backward &op) {
    return context->hopper && op.activation != ACTIVATION_NONE && op.scale == 1 && !op.adapters &&
           utilization(context, op.rows, op.inputs, USUAL_HALF) >= MIN_UTILIZATION;
}

void linear_persistent_backward(cuda_context *context, const linear_backward &op) {
    arguments in = {.slabs = int(blocks_for(op.outputs, SLAB)),
                    .rows = int(op.rows),
                    .width = op.inputs,
                    .kind = op.activation,
                    .unactivated = const_cast<void *>(op.unactivated),
                    .result = op.d_unactivated};
    if (map_matrix(context, &in.left, {op.dy, op.rows, op.outputs, op.dy_stride}, ROWS) &&
        map_matrix(context, &in.weights, {op.weight, op.outputs, op.inputs, op.inputs}, SLAB))
        launch<USUAL_HALF, true>(context, in, 1);
}
