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

#include "cuda/linear/output.cuh"

namespace {

constexpr int GROUP_ROWS = 64; // of a warpgroup; a block has one or two
constexpr int FEW_ROWS = 16;   // so few that x weighs little beside the weights
constexpr int MAX_STAGES = 16;
constexpr int LINE_BYTES = SLAB * 2;
constexpr int TILE_ALIGNMENT = 8 * LINE_BYTES; // the period of the swizzle

// A warpgroup always reads 64 rows of x. Past the tile's own it reads whatever follows, and those
// sums are never stored. The x tiles come first, and this much after them is in the block's memory.
constexpr int OVERRUN_BYTES = GROUP_ROWS * LINE_BYTES;

// How a product is divided among blocks, and how far ahead each block reads.
struct tile_plan {
    int rows, columns; // of a block's tile
    int depth;         // slabs in a stage
    int stages;
    unsigned cluster; // 1 or 2 blocks, side by side
};

struct arguments {
    CUtensorMap x, weights;
    linear op;
    tile_plan plan;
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

// The first lap runs beside earlier operations, whose every load would queue behind a whole ring
// that was asked for at once. So it keeps only two stages in flight.
DEVICE void fetch_weights(const arguments &in, ring at, int column) {
    const tile_plan &plan = in.plan;
    int slabs = in.op.inputs / SLAB, ring_slabs = plan.stages * plan.depth;
    uint64_t policy = cache_policy(gridDim.x == 1);
    ring oldest = at;
    for (int slab = 0; slab < slabs; slab += plan.depth, at.advance()) {
        if (slab >= ring_slabs) {
            barrier_wait(at.empty(), at.lap ^ 1);
        } else if (at.stage >= 2) {
            barrier_wait(oldest.weights_landed(), 0);
            oldest.advance();
        }
        barrier_expect(at.weights_landed(), at.weight_bytes);
        tile_copy(at.weights(), in.weights, column, slab, at.weights_landed(), policy);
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

template <typename T, int COLUMNS>
DEVICE void consume(const arguments &in, ring at, int row, int column, int warp) {
    const tile_plan &plan = in.plan;
    dependency_wait();
    warp_output<T, COLUMNS / 8> output(in.op, row + 16 * warp, column);
    float sums[COLUMNS / 8][4] = {};
    wgmma_pin(sums);

    uint32_t previous = 0;
    int slabs = in.op.inputs / SLAB;
    for (int slab = 0; slab < slabs; slab += plan.depth, at.advance()) {
        uint32_t x = at.x() + warp / 4 * GROUP_ROWS * LINE_BYTES, weights = at.weights();
        barrier_wait(at.weights_landed(), at.lap);
        barrier_wait(at.x_landed(), at.lap);
#pragma unroll 1
        for (int i = 0; i < plan.depth; i++) {
            wgmma_begin();
#pragma unroll
            for (int byte = 0; byte < LINE_BYTES; byte += 32)
                wgmma<T>(sums, tile_descriptor(x + byte), tile_descriptor(weights + byte));
            wgmma_commit();
            x += plan.rows * LINE_BYTES;
            weights += COLUMNS * LINE_BYTES;
        }
        wgmma_wait<1>();
        // Only a stage that will be filled again is awaited, and the other block may not outlive
        // an arrival that is not.
        if (slab > 0 && slab + (plan.stages - 1) * plan.depth < slabs)
            release(plan, previous);
        previous = at.empty();
    }
    wgmma_wait<0>();
    wgmma_pin(sums);
    output.store(sums, smaller(in.op.rows, row + plan.rows));
    if (plan.cluster > 1)
        cluster_meet(); // this block's copies have reached the other
}

#endif

// The cap on registers leaves room for the kernels before and after this one.
template <typename T, int COLUMNS>
__global__ void __maxnreg__(COLUMNS / 2 + 56) hopper_kernel(const __grid_constant__ arguments in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ char shared[];
    __shared__ stage_barriers barriers[MAX_STAGES];
    const tile_plan &plan = in.plan;
    ring start = {(shared_address(shared) + TILE_ALIGNMENT - 1) & ~(TILE_ALIGNMENT - 1U),
                  shared_address(barriers), plan.stages, plan.depth * plan.rows * LINE_BYTES,
                  plan.depth * COLUMNS * LINE_BYTES};
    // The shuffle tells the compiler that the whole warp agrees.
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), consumers = blockDim.x / WARP - 2;
    if (threadIdx.x < plan.stages) {
        barrier_init(shared_address(&barriers[threadIdx.x].weights_landed), 1);
        barrier_init(shared_address(&barriers[threadIdx.x].x_landed), 1);
        barrier_init(shared_address(&barriers[threadIdx.x].empty), consumers * plan.cluster);
    }
    if (plan.cluster > 1)
        cluster_meet();
    __syncthreads();

    int row = blockIdx.x * plan.rows, column = blockIdx.y * COLUMNS / linear_parts(in.op);
    if (warp < consumers)
        consume<T, COLUMNS>(in, start, row, column, warp);
    else if (threadIdx.x == consumers * WARP)
        fetch_weights(in, start, column);
    else if (threadIdx.x == (consumers + 1) * WARP)
        fetch_x(in, start, row);
#endif
}

struct variant {
    int columns;
    void (*for_bf16)(arguments), (*for_fp16)(arguments);
};
#define VARIANT(width) {width, hopper_kernel<bf16, width>, hopper_kernel<fp16, width>},
const variant VARIANTS[] = {EACH_TILE_WIDTH(VARIANT)};

// Views [rows, inputs] as [slab, part, row, input in the slab], so that one copy fills a stage.
// What a box holds beyond the matrix reads as zero.
bool map_matrix(cuda_context *context, CUtensorMap *map, const void *matrix, int64_t rows,
                int inputs, int parts, int tile_rows, int depth) {
    cuuint64_t part_rows = rows / parts, row_bytes = 2ULL * inputs;
    cuuint64_t sizes[] = {SLAB, part_rows, cuuint64_t(parts), cuuint64_t(inputs / SLAB)};
    cuuint64_t strides[] = {row_bytes, part_rows * row_bytes, LINE_BYTES};
    cuuint32_t box[] = {SLAB, cuuint32_t(tile_rows / parts), cuuint32_t(parts), cuuint32_t(depth)};
    cuuint32_t steps[] = {1, 1, 1, 1};
    return cuda_check(context,
                      context->driver.cuTensorMapEncodeTiled(
                          map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void *>(matrix), sizes,
                          strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                      "describing a matrix");
}

struct ring_size {
    int bytes, stage_bytes;
};
// More than half of shared memory, since two blocks on one multiprocessor lag behind the rest. It
// leaves room for a block of attention.
constexpr ring_size LARGE_RING = {152 * KIB, 32 * KIB};
constexpr ring_size SMALL_RING = {72 * KIB, 12 * KIB};  // for more blocks than multiprocessors
constexpr ring_size WHOLE_RING = {216 * KIB, 32 * KIB}; // for tall tiles

// An estimate of the cycles for each 16 inputs, fitted to an H100: those that a multiprocessor
// spends on its own tiles and, for a tall product, those that L2 spends on everyone's.
int64_t tile_cost(const cuda_context *context, const linear &op, int rows, int columns) {
    constexpr int PROCESSOR_BYTES_PER_CYCLE = 48, L2_BYTES_PER_CYCLE = 2400;
    int64_t blocks = divide_up(op.rows, rows) * divide_up(op.outputs, columns);
    int64_t bytes = (rows + columns) * 32;
    int64_t multiply =
        divide_up(rows, GROUP_ROWS) * larger((GROUP_ROWS + columns) / 4, columns / 2);
    return divide_up(blocks, context->processors) *
               larger(bytes / PROCESSOR_BYTES_PER_CYCLE, multiply) +
           (op.rows > GROUP_ROWS ? blocks * bytes / L2_BYTES_PER_CYCLE : 0);
}

tile_plan plan_tiles(const cuda_context *context, const linear &op) {
    tile_plan plan = {};
    int64_t best = INT64_MAX;
    for (int limit : {GROUP_ROWS, 2 * GROUP_ROWS}) {
        int rows = static_cast<int>(round_up(divide_up(op.rows, divide_up(op.rows, limit)), 8));
        for (const variant &candidate : VARIANTS) {
            int64_t cost = tile_cost(context, op, rows, candidate.columns);
            if (cost < best) {
                best = cost;
                plan.rows = rows;
                plan.columns = candidate.columns;
            }
        }
    }

    bool many_blocks = divide_up(op.outputs, plan.columns) > context->processors;
    ring_size size = op.rows > GROUP_ROWS                 ? WHOLE_RING
                     : op.rows <= FEW_ROWS && many_blocks ? SMALL_RING
                                                          : LARGE_RING;
    int slab_bytes = (plan.rows + plan.columns) * LINE_BYTES, slabs = op.inputs / SLAB;
    plan.depth = std::clamp(size.stage_bytes / slab_bytes, 1, slabs);
    plan.stages = std::min({size.bytes / (plan.depth * slab_bytes), MAX_STAGES,
                            (slabs + plan.depth - 1) / plan.depth});
    plan.cluster = op.rows > FEW_ROWS && op.rows <= GROUP_ROWS ? 2 : 1;
    return plan;
}

} // namespace

void linear_hopper(cuda_context *context, const linear &op) {
    tile_plan plan = plan_tiles(context, op);
    arguments in = {.op = op, .plan = plan};
    if (!map_matrix(context, &in.x, op.x, op.rows, op.inputs, 1, plan.rows, plan.depth) ||
        !map_matrix(context, &in.weights, op.weight, op.outputs, op.inputs, linear_parts(op),
                    plan.columns, plan.depth))
        return;

    int slabs = plan.stages * plan.depth;
    size_t shared_bytes = TILE_ALIGNMENT + slabs * plan.rows * LINE_BYTES +
                          std::max(slabs * plan.columns * LINE_BYTES, OVERRUN_BYTES);
    dim3 grid(blocks_for(op.rows, plan.rows),
              blocks_for(op.outputs, plan.cluster * plan.columns) * plan.cluster);
    unsigned threads = blocks_for(plan.rows, GROUP_ROWS) * WARPGROUP + 2 * WARP;
    for (const variant &chosen : VARIANTS)
        if (chosen.columns == plan.columns)
            cuda_launch(context, context->dtype == DTYPE_BF16 ? chosen.for_bf16 : chosen.for_fp16,
                        {grid, threads, shared_bytes, true, plan.cluster}, in);
}
