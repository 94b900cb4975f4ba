// Adds low_rank * b^T to a y that is already in memory, and applies the activation, in one pass.
#include "cuda/linear/adapters.cuh"
#include "cuda/linear/pack_tile.cuh"
#include "cuda/ops/activation.cuh"

namespace {

constexpr int TILES = 2; // of a warp, one above the other
constexpr int WARPS_ACROSS = 4, WARPS_DOWN = 2, THREADS = WARPS_ACROSS * WARPS_DOWN * WARP;
constexpr int BLOCK_COLUMNS = WARPS_ACROSS * TILE_COLUMNS;
constexpr int BLOCK_ROWS = WARPS_DOWN * TILES * TILE_ROWS;
constexpr int CHUNK = 32; // of the rank, in a stage

// The operands for BLOCK_COLUMNS of y. The lines of b are in the order that `pack_tile` takes them.
struct stage {
    uint4 b[CHUNK / PACK][BLOCK_COLUMNS];
    uint4 low_rank[MAX_LINEAR_ADAPTERS][CHUNK / PACK][BLOCK_ROWS];
};

DEVICE bool overlaps(const linear_adapter &adapter, int first, int count) {
    return first < adapter.first + adapter.outputs && first + count > adapter.first;
}

// Two neighbouring threads fetch a step of one line.
DEVICE void fetch(stage &to, const linear_adapters &adapters, int64_t rows, int first_output,
                  int first_rank) {
    int line = threadIdx.x / 2, rank = adapters.rank;
    int output = first_output + line / TILE_COLUMNS * TILE_COLUMNS +
                 interleaved_column(line % TILE_COLUMNS / 8, line % 8);
    int64_t row = int64_t{blockIdx.y} * BLOCK_ROWS + line;
#pragma unroll
    for (int i = 0; i < MAX_LINEAR_ADAPTERS; i++) {
        const linear_adapter &adapter = adapters.items[i];
        if (i >= adapters.count || !overlaps(adapter, first_output, BLOCK_COLUMNS))
            continue;
#pragma unroll
        for (int step = 0; step < CHUNK / RANK_STEP; step++) {
            int pack = 2 * step + threadIdx.x % 2, k = first_rank + pack * PACK;
            if (first_rank + step * RANK_STEP >= rank)
                break;
            if (covers(adapter, output))
                fetch_pack(shared_address(&to.b[pack][line]), adapter.b,
                           (output - adapter.first) * rank + k, k < rank);
            if (line < BLOCK_ROWS)
                fetch_pack(shared_address(&to.low_rank[i][pack][line]), adapters.low_rank,
                           row * stacked_rank(adapters) + i * rank + k, row < rows && k < rank);
        }
    }
}

// Where a tile spans two adapters, each adds zeros to the other's columns, which changes no bit.
template <typename T>
DEVICE void multiply(pack_tile (&sums)[TILES], const stage &from, const linear_adapters &adapters,
                     int first_output, int first_rank) {
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int column = warp % WARPS_ACROSS * TILE_COLUMNS, row = warp / WARPS_ACROSS * TILES * TILE_ROWS;
    int packs = min(CHUNK, adapters.rank - first_rank) / PACK;
#pragma unroll
    for (int i = 0; i < MAX_LINEAR_ADAPTERS; i++) {
        const linear_adapter &adapter = adapters.items[i];
        if (i >= adapters.count || !overlaps(adapter, first_output + column, TILE_COLUMNS))
            continue;
        bool mine = covers(adapter, first_output + column + operand_column(0));
#pragma unroll 1
        for (int pack = 0; pack < packs; pack += 2) {
            uint32_t b[TILE_GROUPS][2], loaded[4];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                load_matrices(loaded, shared_address(&from.b[pack + half][column + lane]));
#pragma unroll
                for (int group = 0; group < TILE_GROUPS; group++)
                    b[group][half] = mine ? loaded[group] : 0;
            }
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                int line = row + tile * TILE_ROWS + lane % 16;
                load_matrices(loaded, shared_address(&from.low_rank[i][pack + lane / 16][line]));
                sums[tile].add_product<T>(loaded, b);
            }
        }
    }
}

// A thread has one pack of every eighth row: in a gated product, of the gates and of their ups.
constexpr int HELD_ROWS = 2 * TILES;
using held_packs = uint4[HELD_ROWS][THREADS];

template <typename T>
__global__ void __launch_bounds__(THREADS, 3)
    updates_kernel(const __grid_constant__ linear op,
                   const __grid_constant__ linear_adapters adapters) {
    extern __shared__ stage stages[]; // two, and then each part of y
    held_packs *y = reinterpret_cast<held_packs *>(stages + 2);
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int parts = linear_parts(op), width = op.outputs >> (parts - 1);
    int first_column = blockIdx.x * BLOCK_COLUMNS;
    int column = first_column + warp % WARPS_ACROSS * TILE_COLUMNS + lane % 4 * PACK;
    int64_t row =
        int64_t{blockIdx.y} * BLOCK_ROWS + warp / WARPS_ACROSS * TILES * TILE_ROWS + lane / 4;
    auto has = [&](int n) { return row + 8 * n < op.rows && column < width; };
    auto y_offset = [&](int part, int n) {
        return (row + 8 * n) * op.y_stride + part * width + column;
    };
    bool wanted = op.activation != ACTIVATION_NONE;
    for (int i = 0; i < adapters.count; i++)
        wanted |= overlaps(adapters.items[i], first_column, BLOCK_COLUMNS);
    dependency_trigger();
    dependency_wait();
    if (!wanted)
        return;

    for (int part = 0; part < parts; part++)
#pragma unroll
        for (int n = 0; n < HELD_ROWS; n++)
            fetch_pack(shared_address(&y[part][n][threadIdx.x]), op.y, y_offset(part, n), has(n));

    // The chunks of one part and then of the other are fetched one ahead of their use.
    int chunks = (adapters.rank + CHUNK - 1) / CHUNK;
    pack_tile sums[TILES] = {};
#pragma unroll 1
    for (int number = -1; number < parts * chunks; number++) {
        int next = number + 1, next_part = next >= chunks;
        if (next > 1)
            __syncthreads();
        if (next < parts * chunks)
            fetch(stages[next % 2], adapters, op.rows, next_part * width + first_column,
                  (next - next_part * chunks) * CHUNK);
        async_commit();
        if (number < 0)
            continue;
        async_wait<1>();
        __syncthreads();
        int part = number >= chunks, chunk = number - part * chunks;
        multiply<T>(sums, stages[number % 2], adapters, part * width + first_column, chunk * CHUNK);
        if (chunk + 1 < chunks)
            continue;
#pragma unroll
        for (int n = 0; n < HELD_ROWS; n++) {
            pack values = pack_widen<T>(y[part][n][threadIdx.x]), addends = sums[n / 2].row(n % 2);
            for (int i = 0; i < PACK; i++)
                values[i] += addends[i];
            uint4 bits = y[part][n][threadIdx.x] = pack_round<T>(values);
            if (has(n) && (op.activation == ACTIVATION_NONE || !op.y_is_scratch))
                *static_cast<uint4 *>(skip_columns(op.y, y_offset(part, n))) = bits;
        }
        for (pack_tile &tile : sums)
            tile = {};
    }

#pragma unroll 2
    for (int n = 0; n < HELD_ROWS; n++)
        if (op.activation != ACTIVATION_NONE && has(n))
            pack_store<T>(op.activated, (row + 8 * n) * width + column,
                          pack_activate(op.activation, pack_widen<T>(y[0][n][threadIdx.x]),
                                        pack_widen<T>(y[parts - 1][n][threadIdx.x])));
}

} // namespace

void add_updates(cuda_context *context, const linear &op) {
    int parts = linear_parts(op);
    dim3 grid(blocks_for(op.outputs / parts, BLOCK_COLUMNS), blocks_for(op.rows, BLOCK_ROWS));
    cuda_launch(context, FOR_DTYPE(context, updates_kernel),
                {grid, THREADS, 2 * sizeof(stage) + parts * sizeof(held_packs), true}, op,
                *op.adapters);
}
