// Chooses the tile and the ring of a Hopper product. No choice changes a bit of the result.
#include "cuda/linear/hopper_plan.cuh"

#include <algorithm>

#include "cuda/linear/adapters.cuh"
#include "cuda/linear/hopper.cuh"

namespace {

constexpr int FEW_ROWS = 16; // so few that x weighs little beside the weights

#define LISTED(width) width,
constexpr int WIDTHS[] = {EACH_TILE_WIDTH(LISTED)};

struct ring_size {
    int bytes, stage_bytes;
};
// More than half of shared memory, since two blocks on one multiprocessor lag behind the rest. It
// leaves room for a block of attention.
constexpr ring_size LARGE_RING = {152 * KIB, 32 * KIB};
constexpr ring_size SMALL_RING = {72 * KIB, 12 * KIB};  // for more blocks than multiprocessors
constexpr ring_size HALF_RING = {108 * KIB, 32 * KIB};  // for two waves that then run as one
constexpr ring_size WHOLE_RING = {218 * KIB, 44 * KIB}; // for tall tiles

// Beyond these, the adapters' operands would leave too little of a ring: of any, and of those that
// share a multiprocessor.
constexpr int MAX_UPDATE_BYTES = 80 * KIB, MAX_SHARING_UPDATE_BYTES = 28 * KIB;

// A warp reads 16 rows of `low_rank`, and a whole step of the rank, even where there are fewer.
int operand_bytes(const linear_adapters &adapters, int rows, int columns) {
    return 2 * ((rows + 8) * stacked_rank(adapters) + columns * adapters.rank + PACK);
}

int64_t waves_of(const cuda_context *context, const linear &op, const tile_plan &plan) {
    dim3 grid = grid_of(op, plan);
    return divide_up(int64_t{grid.x} * grid.y, context->processors);
}

// An estimate of a multiprocessor's cycles for each 16 inputs, fitted to an H100.
int64_t tile_cost(const cuda_context *context, const linear &op, const tile_plan &plan) {
    constexpr int BYTES_PER_CYCLE = 48;
    int64_t read = (plan.rows + plan.columns) * 32 / BYTES_PER_CYCLE;
    int64_t multiply = divide_up(plan.rows, GROUP_ROWS) *
                       larger((GROUP_ROWS + plan.columns) / 4, plan.columns / 2);
    return waves_of(context, op, plan) * larger(read, multiply);
}

// The rows of the fewest equal tiles.
int tile_rows(const linear &op, int64_t limit) {
    return static_cast<int>(round_up(divide_up(op.rows, divide_up(op.rows, limit)), 8));
}

tile_plan product_tile(const cuda_context *context, const linear &op) {
    tile_plan plan = {};
    int64_t best = INT64_MAX;
    for (int limit : {GROUP_ROWS, 3 * GROUP_ROWS / 2, 2 * GROUP_ROWS})
        for (int columns : WIDTHS) {
            tile_plan candidate = {.rows = tile_rows(op, limit),
                                   .columns = columns,
                                   .cluster = op.rows > FEW_ROWS ? 2U : 1U};
            int64_t cost = tile_cost(context, op, candidate);
            if (cost < best && update_bytes(op, candidate) <= MAX_UPDATE_BYTES) {
                best = cost;
                plan = candidate;
            }
        }
    return plan;
}

ring_size product_ring(const cuda_context *context, const linear &op, const tile_plan &plan) {
    if (op.rows > GROUP_ROWS)
        return WHOLE_RING;
    int64_t waves = waves_of(context, op, plan);
    if (waves == 1 || update_bytes(op, plan) > MAX_SHARING_UPDATE_BYTES)
        return LARGE_RING;
    if (op.rows <= FEW_ROWS)
        return SMALL_RING;
    return waves == 2 ? HALF_RING : LARGE_RING;
}

// For `low_rank` alone, many rows are spread over the device. Few rows keep to a few
// multiprocessors, and leave the rest to the base's product beside them.
tile_plan low_rank_tile(const cuda_context *context, const linear &op) {
    tile_plan plan = {.columns = op.adapters->rank <= 16 ? 16 : 32, .cluster = 1};
    int64_t across = low_rank_blocks(op, plan);
    int64_t even = divide_up(op.rows * across, context->processors);
    int64_t rows = larger(round_up(even, 8), 16 * larger(across, 2));
    plan.rows = tile_rows(op, smaller(rows, 2 * GROUP_ROWS));
    return plan;
}

// Blocks that have the same rows must run at the same time, for x to be read from memory once.
ring_size low_rank_ring(const cuda_context *context, const linear &op, const tile_plan &plan) {
    return waves_of(context, op, plan) > 1 ? SMALL_RING : LARGE_RING;
}

} // namespace

unsigned low_rank_blocks(const linear &op, const tile_plan &plan) {
    if (!op.adapters)
        return 0;
    int64_t each = divide_up(op.adapters->rank, low_rank_columns(plan.columns));
    return static_cast<unsigned>(round_up(op.adapters->count * each, plan.cluster));
}

dim3 grid_of(const linear &op, const tile_plan &plan) {
    unsigned output_blocks = blocks_for(op.outputs, plan.cluster * plan.columns) * plan.cluster;
    return {blocks_for(op.rows, plan.rows), low_rank_blocks(op, plan) + output_blocks};
}

int update_bytes(const linear &op, const tile_plan &plan) {
    return op.adapters && op.outputs ? operand_bytes(*op.adapters, plan.rows, plan.columns) : 0;
}

bool hopper_takes_adapters(const linear_adapters &adapters) {
    return operand_bytes(adapters, GROUP_ROWS, WIDTHS[0]) <= MAX_UPDATE_BYTES;
}

tile_plan plan_hopper(const cuda_context *context, const linear &op) {
    tile_plan plan = op.outputs ? product_tile(context, op) : low_rank_tile(context, op);
    ring_size size =
        op.outputs ? product_ring(context, op, plan) : low_rank_ring(context, op, plan);
    int slab_bytes = (plan.rows + plan.columns) * LINE_BYTES, slabs = op.inputs / SLAB;
    plan.depth = std::clamp(size.stage_bytes / slab_bytes, 1, slabs);
    int room = (size.bytes - update_bytes(op, plan)) / (plan.depth * slab_bytes);
    plan.stages = std::min({std::max(room, 2), MAX_STAGES, (slabs + plan.depth - 1) / plan.depth});
    return plan;
}
