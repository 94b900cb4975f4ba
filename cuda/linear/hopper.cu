// `linear` for decoding on Hopper, where the time goes in reading the weights once.
//
// A block owns a tile of the output. Its last two warps stream the weights and x through a ring of
// stages in shared memory, and a warpgroup for each 64 rows multiplies them. The weights start to
// arrive while earlier operations still run, so memory stays busy through norms and attention.
//
// Every block reads all of its rows of x, which for dozens of rows is more than L2 can deliver. Two
// blocks then form a cluster, and take turns to fetch a stage of x for both.
#include "cuda/linear/hopper.cuh"

#include <algorithm>
#include <cstddef>
#include <iterator>

#include "cuda/linear/hopper_adapters.cuh"
#include "cuda/linear/hopper_plan.cuh"
#include "cuda/tensor_map.cuh"

namespace {

constexpr int TILE_ALIGNMENT = 8 * LINE_BYTES; // the period of the swizzle

// A warpgroup always reads 64 rows of x. Past the tile's own it reads whatever follows, and those
// sums are never stored. The x tiles come first, and this much after them is in the block's memory.
constexpr int OVERRUN_BYTES = GROUP_ROWS * LINE_BYTES;

struct arguments {
    CUtensorMap x, weights;
    linear op;
    tile_plan plan;
};

struct adapter_arguments {
    CUtensorMap a[MAX_LINEAR_ADAPTERS];
    linear_adapters adapters;
    unsigned low_rank_blocks;    // along y, before the others
    low_rank_progress *progress; // for each tile of rows
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A stage is `empty` once the whole cluster has read it.
struct stage_barriers {
    uint64_t weights_landed, x_landed, empty;
};

// A place in the ring.
struct ring {
    uint32_t tiles, barriers;
    int stages, x_bytes, weight_bytes;
    int stage = 0, lap = 0;

    DEVICE uint32_t x() const {
        return tiles + stage * x_bytes;
    }
    DEVICE uint32_t weights() const {
        return tiles + stages * x_bytes + stage * weight_bytes;
    }
    DEVICE uint32_t end() const {
        return tiles + stages * (x_bytes + weight_bytes);
    }
    DEVICE uint32_t weights_landed() const {
        return barriers + stage * sizeof(stage_barriers);
    }
    DEVICE uint32_t x_landed() const {
        return weights_landed() + offsetof(stage_barriers, x_landed);
    }
    DEVICE uint32_t empty() const {
        return weights_landed() + offsetof(stage_barriers, empty);
    }
    DEVICE void advance() {
        if (++stage == stages) {
            stage = 0;
            lap ^= 1;
        }
    }
};

// A block's weights are `lines` rows of the matrix, from `first` on.
struct weight_tile {
    const CUtensorMap &map;
    int first, lines;
    int lead; // stages in flight during the first lap
};

// The first lap runs beside earlier operations, whose every load would queue behind a whole ring
// that was asked for at once.
constexpr int LEAD_STAGES = 2;

DEVICE void fetch_weights(const arguments &in, ring at, weight_tile tile) {
    const tile_plan &plan = in.plan;
    int slabs = in.op.inputs / SLAB, ring_slabs = plan.stages * plan.depth;
    uint64_t policy = cache_policy(gridDim.x == 1);
    ring oldest = at;
    for (int slab = 0; slab < slabs; slab += plan.depth, at.advance()) {
        if (slab >= ring_slabs) {
            barrier_wait(at.empty(), at.lap ^ 1);
        } else if (at.stage >= tile.lead) {
            barrier_wait(oldest.weights_landed(), 0);
            oldest.advance();
        }
        barrier_expect(at.weights_landed(), plan.depth * tile.lines * LINE_BYTES);
        tile_copy(at.weights(), tile.map, tile.first, slab, at.weights_landed(), policy);
        // Blocks end at different times. The next operation is let in a lap early, so that it takes
        // over each multiprocessor as that comes free.
        if (slab >= ring_slabs && slab + ring_slabs >= slabs)
            dependency_trigger();
    }
    dependency_trigger();
}

DEVICE void fetch_x(const arguments &in, ring at, int row) {
    const tile_plan &plan = in.plan;
    int slabs = in.op.inputs / SLAB, ring_slabs = plan.stages * plan.depth;
    map_prefetch(in.x);
    dependency_wait();
    bool my_turn = blockIdx.y % 2;
    for (int slab = 0; slab < slabs; slab += plan.depth, at.advance(), my_turn = !my_turn) {
        if (slab >= ring_slabs)
            barrier_wait(at.empty(), at.lap ^ 1);
        barrier_expect(at.x_landed(), at.x_bytes);
        if (plan.cluster == 1)
            tile_copy(at.x(), in.x, row, slab, at.x_landed(), cache_policy(false));
        else if (my_turn)
            tile_copy_to_pair(at.x(), in.x, row, slab, at.x_landed());
    }
}

// Each warp tells every block of the cluster that it has read a stage.
DEVICE void release(const tile_plan &plan, uint32_t empty) {
    unsigned lane = threadIdx.x % WARP;
    if (plan.cluster == 1 && lane == 0)
        barrier_arrive(empty);
    else if (lane < plan.cluster)
        barrier_arrive_in(empty, lane);
}

// Makes a warp's rows of a tile of `op`. Sums past the `lines` of weights are garbage, and must be
// past the outputs too. finish(sums, output) is called before they are stored.
template <typename T, int COLUMNS, typename Finish>
DEVICE void consume(const tile_plan &plan, const linear &op, ring at, int row, int column,
                    int lines, int warp, Finish finish) {
    dependency_wait();
    warp_output<T, COLUMNS / 8> output(op, row + 16 * warp, column);
    uint32_t bits[COLUMNS / 8][4] = {};
    wgmma_pin(bits);

    uint32_t previous = 0;
    int slabs = op.inputs / SLAB;
    for (int slab = 0; slab < slabs; slab += plan.depth, at.advance()) {
        uint32_t x = at.x() + warp / 4 * GROUP_ROWS * LINE_BYTES, weights = at.weights();
        barrier_wait(at.weights_landed(), at.lap);
        barrier_wait(at.x_landed(), at.lap);
#pragma unroll 1
        for (int i = 0; i < plan.depth; i++) {
            wgmma_begin();
#pragma unroll
            for (int byte = 0; byte < LINE_BYTES; byte += 32)
                wgmma<T>(bits, tile_descriptor(x + byte), tile_descriptor(weights + byte));
            wgmma_commit();
            x += plan.rows * LINE_BYTES;
            weights += lines * LINE_BYTES;
        }
        wgmma_wait<1>();
        // Only a stage that will be filled again is awaited, and the other block may not outlive
        // an arrival that is not.
        if (slab > 0 && slab + (plan.stages - 1) * plan.depth < slabs)
            release(plan, previous);
        previous = at.empty();
    }
    wgmma_wait<0>();
    wgmma_pin(bits);
    float sums[COLUMNS / 8][4];
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++)
        sums[i / 4][i % 4] = __uint_as_float(bits[i / 4][i % 4]);
    finish(sums, output);
    output.store(sums, smaller(op.rows, row + plan.rows));
}

// A block may not end before its copies have reached the other.
DEVICE void leave_cluster(const tile_plan &plan) {
    if (plan.cluster > 1)
        cluster_meet();
}

// Every thread calls this first. The block, and the rest of its cluster, meet in it.
template <int COLUMNS> DEVICE ring open_ring(const tile_plan &plan, int consumers) {
    extern __shared__ char shared[];
    __shared__ stage_barriers barriers[MAX_STAGES];
    if (threadIdx.x < plan.stages) {
        barrier_init(shared_address(&barriers[threadIdx.x].weights_landed), 1);
        barrier_init(shared_address(&barriers[threadIdx.x].x_landed), 1);
        barrier_init(shared_address(&barriers[threadIdx.x].empty), consumers * plan.cluster);
    }
    if (plan.cluster > 1)
        cluster_meet();
    __syncthreads();
    return {(shared_address(shared) + TILE_ALIGNMENT - 1) & ~(TILE_ALIGNMENT - 1U),
            shared_address(barriers), plan.stages, plan.depth * plan.rows * LINE_BYTES,
            plan.depth * COLUMNS * LINE_BYTES};
}

// The shuffle tells the compiler that the whole warp agrees.
DEVICE int uniform_warp() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

// A block that only completes a cluster lies past the last adapter's rank.
template <typename T, int COLUMNS>
DEVICE void make_low_rank(const arguments &in, const adapter_arguments &extra, ring start) {
    int warp = uniform_warp(), consumers = blockDim.x / WARP - 2, rank = extra.adapters.rank;
    int each = (rank + COLUMNS - 1) / COLUMNS, lines = min(rank, COLUMNS);
    int index = min(blockIdx.y / each, extra.adapters.count - 1);
    int row = blockIdx.x * in.plan.rows, column = (blockIdx.y - index * each) * COLUMNS;
    if (warp < consumers) {
        linear op = low_rank_product(in.op, extra.adapters, index);
        consume<T, COLUMNS>(in.plan, op, start, row, column, lines, warp, [](auto &, auto &) {});
        if (gridDim.y > extra.low_rank_blocks)
            announce_written(extra.progress + blockIdx.x);
        leave_cluster(in.plan);
    } else if (threadIdx.x == consumers * WARP) {
        fetch_weights(in, start, {extra.a[index], column, lines, MAX_STAGES});
    } else if (threadIdx.x == (consumers + 1) * WARP) {
        fetch_x(in, start, row);
    }
}

// The thread that fetches x goes on to fetch `low_rank`, while the last lap is multiplied.
template <typename T, int COLUMNS>
DEVICE void make_adapted(const arguments &in, const adapter_arguments &extra, ring start,
                         uint32_t landed) {
    const tile_plan &plan = in.plan;
    int warp = uniform_warp(), consumers = blockDim.x / WARP - 2, row = blockIdx.x * plan.rows;
    int column = (blockIdx.y - extra.low_rank_blocks) * COLUMNS / linear_parts(in.op);
    update_operands<T, COLUMNS> operands = {in.op, extra.adapters, start.end(), landed, column};
    if (warp < consumers) {
        // Copies from one warp start one after another, so the first four share them.
        if (warp < MAX_LINEAR_ADAPTERS && threadIdx.x % WARP < 2)
            operands.fetch_b(2 * warp + threadIdx.x % WARP);
        __syncwarp();
        int found = operands.find_adapters();
        consume<T, COLUMNS>(plan, in.op, start, row, column, COLUMNS, warp,
                            [&](auto &sums, auto &output) {
                                output.add_bias_and_round(sums);
                                barrier_wait(landed, 0);
                                if (16 * warp < plan.rows)
                                    operands.add_to(sums, 16 * warp, found);
                            });
        leave_cluster(plan);
    } else if (threadIdx.x == consumers * WARP) {
        fetch_weights(in, start, {in.weights, column, COLUMNS, LEAD_STAGES});
    } else if (threadIdx.x == (consumers + 1) * WARP) {
        fetch_x(in, start, row);
        await_written(extra.progress + blockIdx.x, extra.low_rank_blocks * consumers);
        operands.fetch_low_rank(row, plan.rows);
        announce_seen(extra.progress + blockIdx.x, gridDim.y - extra.low_rank_blocks);
    }
}

#endif

// The cap on registers leaves room for the kernels before and after this one.
template <typename T, int COLUMNS>
__global__ void __maxnreg__(COLUMNS / 2 + 56) hopper_kernel(const __grid_constant__ arguments in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const tile_plan &plan = in.plan;
    int warp = uniform_warp(), consumers = blockDim.x / WARP - 2;
    ring start = open_ring<COLUMNS>(plan, consumers);
    int row = blockIdx.x * plan.rows, column = blockIdx.y * COLUMNS / linear_parts(in.op);
    if (warp < consumers) {
        consume<T, COLUMNS>(plan, in.op, start, row, column, COLUMNS, warp, [](auto &, auto &) {});
        leave_cluster(plan);
    } else if (threadIdx.x == consumers * WARP) {
        fetch_weights(in, start, {in.weights, column, COLUMNS, LEAD_STAGES});
    } else if (threadIdx.x == (consumers + 1) * WARP) {
        fetch_x(in, start, row);
    }
#endif
}

template <typename T, int COLUMNS>
__global__ void __maxnreg__(COLUMNS / 2 + (COLUMNS > 96 ? 72 : 56))
    adapted_kernel(const __grid_constant__ arguments in,
                   const __grid_constant__ adapter_arguments extra) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ uint64_t landed;
    if (threadIdx.x == 0)
        barrier_init(shared_address(&landed), update_operands<T, COLUMNS>::ARRIVALS);
    ring start = open_ring<COLUMNS>(in.plan, blockDim.x / WARP - 2);
    if (blockIdx.y < extra.low_rank_blocks)
        make_low_rank<T, low_rank_columns(COLUMNS)>(in, extra, start);
    else
        make_adapted<T, COLUMNS>(in, extra, start, shared_address(&landed));
#endif
}

// Each kernel is there for bf16 and for fp16.
struct variant {
    int columns;
    void (*plain[2])(arguments);
    void (*adapted[2])(arguments, adapter_arguments);
};
#define VARIANT(width)                                         \
    {width,                                                    \
     {hopper_kernel<bf16, width>, hopper_kernel<fp16, width>}, \
     {adapted_kernel<bf16, width>, adapted_kernel<fp16, width>}},
const variant VARIANTS[] = {EACH_TILE_WIDTH(VARIANT)};

const variant &variant_of(const tile_plan &plan) {
    return *std::find_if(std::begin(VARIANTS), std::end(VARIANTS),
                         [&](const variant &each) { return each.columns == plan.columns; });
}

// Views [rows, inputs] as [slab, part, row, input in the slab], so that one copy fills a stage.
bool map_matrix(cuda_context *context, CUtensorMap *map, const void *matrix, int64_t rows,
                int inputs, int parts, int tile_rows, int depth) {
    cuuint64_t part_rows = rows / parts, row_bytes = 2ULL * inputs;
    return map_tensor(
        context, map, matrix,
        {.dimensions = 4,
         .sizes = {SLAB, part_rows, cuuint64_t(parts), cuuint64_t(inputs / SLAB)},
         .stride_bytes = {row_bytes, part_rows * row_bytes, LINE_BYTES},
         .box = {SLAB, cuuint32_t(tile_rows / parts), cuuint32_t(parts), cuuint32_t(depth)}});
}

bool describe_adapters(cuda_context *context, const linear &op, const tile_plan &plan,
                       adapter_arguments *extra) {
    const linear_adapters &adapters = *op.adapters;
    *extra = {.adapters = adapters,
              .low_rank_blocks = low_rank_blocks(op, plan),
              .progress = reinterpret_cast<low_rank_progress *>(context->counters)};
    int lines = std::min(adapters.rank, low_rank_columns(plan.columns));
    for (int i = 0; i < adapters.count; i++)
        if (!map_matrix(context, &extra->a[i], adapters.items[i].a, adapters.rank, op.inputs, 1,
                        lines, plan.depth))
            return false;
    return true;
}

void launch(cuda_context *context, const linear &op, const tile_plan &plan) {
    arguments in = {.op = op, .plan = plan};
    if (!map_matrix(context, &in.x, op.x, op.rows, op.inputs, 1, plan.rows, plan.depth) ||
        (op.outputs && !map_matrix(context, &in.weights, op.weight, op.outputs, op.inputs,
                                   linear_parts(op), plan.columns, plan.depth)))
        return;

    int slabs = plan.stages * plan.depth, dtype = context->dtype == DTYPE_FP16;
    int after_x = slabs * plan.columns * LINE_BYTES + update_bytes(op, plan);
    launch_shape shape = {.grid = grid_of(op, plan),
                          .block = blocks_for(plan.rows, GROUP_ROWS) * WARPGROUP + 2 * WARP,
                          .shared_bytes = size_t(TILE_ALIGNMENT + slabs * plan.rows * LINE_BYTES +
                                                 std::max(after_x, OVERRUN_BYTES)),
                          .dependent = true,
                          .cluster = plan.cluster};
    adapter_arguments extra;
    if (!op.adapters)
        cuda_launch(context, variant_of(plan).plain[dtype], shape, in);
    else if (describe_adapters(context, op, plan, &extra))
        cuda_launch(context, variant_of(plan).adapted[dtype], shape, in, extra);
}

} // namespace

void linear_hopper(cuda_context *context, const linear &op) {
    launch(context, op, plan_hopper(context, op));
}
